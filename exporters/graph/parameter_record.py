"""PyTorch's parameter count, stored in an export whose graph does not separate parameters from buffers and copies.

The record is a metadata entry at the end of the file. It holds the hash of the preceding bytes, so it is ignored once
another tool has changed the graph.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from exporters import metadata

_MAX_RECORD_BYTES = 128
# ModelProto.metadata_props (tag "r") with its key (tag 0x0a) and value (tag 0x12); each length takes one byte.
_RECORD_PATTERN = re.compile(
    rb"r.\n.%b\x12.(\d+):([0-9a-f]{64})\Z" % re.escape(metadata.PARAMS_KEY.encode()), re.DOTALL
)


@dataclass(frozen=True)
class ParameterRecord:
    parameter_count: int
    model_sha256: str  # of the file without the record


def append_record(serialized_model: bytes, parameter_count: int) -> bytes:
    """Return `serialized_model` with a record appended. Concatenated protobuf messages parse as one message."""
    import onnx

    trailer = onnx.ModelProto()
    value = f"{parameter_count}:{hashlib.sha256(serialized_model).hexdigest()}"
    trailer.metadata_props.add(key=metadata.PARAMS_KEY, value=value)
    return serialized_model + bytes(trailer.SerializeToString())


def read_record(path: Path) -> ParameterRecord | None:
    """Return None if the ONNX file has no record, or has changed since the record was written."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MAX_RECORD_BYTES))
        match = _RECORD_PATTERN.search(file.read())
    if match is None:
        return None
    digest = hashlib.sha256(memoryview(path.read_bytes())[: -len(match[0])]).hexdigest()
    return ParameterRecord(int(match[1]), digest) if digest == match[2].decode() else None
