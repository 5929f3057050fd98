"""Conversion of zoo networks, PyTorch modules and user files to ONNX models that are ready to run."""

import os

# onnxruntime reads this at import, so it is set before any module here can run. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
