"""The keys that edge-bench writes to an ONNX file's `metadata_props`."""

ZOO_KEY = "edge_bench.zoo"  # the zoo name
TRAINED_KEY = "edge_bench.trained"  # "true" or "false"
CLASSES_KEY = "edge_bench.classes"  # a JSON list of class names
PARAMS_KEY = "edge_bench.params"  # see parameter_record
DATASET_KEY = "edge_bench.dataset"  # the display name of the dataset
# The dataset key, the holdout seed and fingerprints of a sample of training images, as KEY:SEED:A,B,...
TRAINED_ON_KEY = "edge_bench.trained_on"
