"""Loading, inspection and numerical comparison of ONNX graphs."""
