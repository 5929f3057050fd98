"""MAC, FLOP and parameter counts of ONNX graphs."""
