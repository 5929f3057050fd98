"""Export of PyTorch modules to ONNX. torch is imported only in child processes."""
