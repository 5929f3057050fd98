"""Add a classifier's feature vector, the input of its last linear layer, to the graph outputs."""

import dataclasses
from pathlib import Path

from exporters import cache, child_process
from exporters.errors import ModelError
from exporters.model import HashedFile, Model

MAX_SEARCH_DEPTH = 4  # in nodes; a bias, a softmax or similar nodes may follow the last linear layer


def add_feature_output(model: Model) -> Model:
    """Return `model` with the feature vector as an additional, last output. `sha256` stays that of the classifier."""
    path = cache.ensure_file(
        cache.get_entry_directory("features", model.sha256),
        "model.onnx",
        lambda output_path: child_process.call_function(
            f"{__name__}:_write_feature_model", model.name, model.path, output_path
        ),
    )
    input_files = {spec.file: model.files[spec.file] for spec in model.inputs if spec.file}
    return dataclasses.replace(model, files={model.entry: HashedFile.from_path(path), **input_files})


def _write_feature_model(model_name: str, model_path: Path, output_path: Path) -> None:
    import onnx

    model = onnx.load(model_path)
    producers = {output: node for node in model.graph.node for output in node.output}
    tensor_name = model.graph.output[0].name
    for _ in range(MAX_SEARCH_DEPTH):
        node = producers.get(tensor_name)
        if node is None or not node.input:
            break
        if node.op_type in ("Gemm", "MatMul"):
            model.graph.output.append(onnx.ValueInfoProto(name=node.input[0]))
            onnx.save(model, output_path)
            return
        tensor_name = next((name for name in node.input if name in producers), "")
    raise ModelError(
        f"{model_name} does not end in a linear layer, so it has no feature vector; use a classifier like gapcnn"
    )
