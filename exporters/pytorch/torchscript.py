"""Export a PyTorch model as TorchScript, which a device's torch runs without the model's source code."""

from pathlib import Path

from exporters import sources
from exporters.errors import ExportError
from exporters.model import HashedFile, ModelRequest
from exporters.pytorch.caching.store import ensure_export

TORCHSCRIPT_FILENAME = "model.pt"


def export_torchscript(request: ModelRequest) -> HashedFile:
    source = sources.locate_source(request.source)
    if isinstance(source, Path):
        raise ExportError("torch cannot run an ONNX file; name a zoo model or file.py:function")
    entry_directory, _ = ensure_export("exporters.pytorch.user_models:write_torchscript", source, request)
    return HashedFile.from_path(entry_directory / TORCHSCRIPT_FILENAME)
