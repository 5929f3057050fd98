"""Model files in the own format of a runtime: LiteRT, ncnn and onnxruntime."""
