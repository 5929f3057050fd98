"""Validation, hashing and signature lookup of a user's ONNX file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from exporters import cache, child_process
from exporters.errors import ExportError, ModelError
from exporters.graph.signature import ModelSignature
from exporters.model import HashedFile

MODEL_FILENAME = "model.onnx"
MAX_FILE_BYTES = 2**31  # protobuf's limit; larger models keep their weights in other files
_LFS_POINTER_PREFIX = b"version https://git-lfs"
_ZIP_MAGIC = b"PK\x03\x04"
_IR_VERSION_TAG = b"\x08"  # every writer serializes ir_version first


@dataclass(frozen=True)
class OnnxFile:
    files: dict[str, HashedFile]  # the graph file and its external weights, keyed as in Model.files
    signature: ModelSignature

    @property
    def path(self) -> Path:
        return self.files[MODEL_FILENAME].path

    @property
    def sha256(self) -> str:
        """The hash of the graph file or, with external weights, the hash of all the files' hashes."""
        if len(self.files) == 1:
            return self.files[MODEL_FILENAME].sha256
        return hashlib.sha256("".join(self.files[key].sha256 for key in sorted(self.files)).encode()).hexdigest()


def read_onnx_file(path: Path, display_name: str) -> OnnxFile:
    """Validate and hash the file at `path` and its external weights. Error messages use `display_name`."""
    _check_header(path, display_name)
    graph_file = HashedFile.from_path(path)
    signature = _get_signature(graph_file, display_name)
    weight_files = {
        PurePosixPath(location).as_posix(): _resolve_external_file(graph_file.path, location, size, display_name)
        for location, size in signature.external_file_sizes.items()
    }
    if MODEL_FILENAME in weight_files:
        raise ModelError(
            f"{display_name} stores its weights in a file named {MODEL_FILENAME}; save them under another name"
        )
    return OnnxFile({MODEL_FILENAME: graph_file, **weight_files}, signature)


def reject_lfs_pointer(path: Path, display_name: str) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
            raise ModelError(f"{display_name} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _check_header(path: Path, display_name: str) -> None:
    reject_lfs_pointer(path, display_name)
    with path.open("rb") as file:
        header = file.read(len(_ZIP_MAGIC))
    if not header:
        raise ModelError(f"{display_name} is empty; copy or export it again")
    if header == _ZIP_MAGIC:
        raise ModelError(
            f"{display_name} is a zip archive, not an ONNX file; "
            f"for PyTorch weights use FILE.py:FUNCTION --weights {display_name}"
        )
    if not header.startswith(_IR_VERSION_TAG):
        raise ModelError(f"{display_name} is not an ONNX file; specify a zoo name, an .onnx file or FILE.py:FUNCTION")
    if path.stat().st_size >= MAX_FILE_BYTES:
        raise ModelError(f"{display_name} exceeds ONNX's limit of 2 GiB; save it with external weights")


def _get_signature(graph_file: HashedFile, display_name: str) -> ModelSignature:
    entry_directory = cache.get_entry_directory("signatures", graph_file.sha256)
    signature = cache.read_record(entry_directory, ModelSignature)
    if signature is None:
        try:
            signature = child_process.call_function(
                "exporters.graph.inspection:read_signature", graph_file.path, display_name
            )
        except ExportError as error:
            raise ModelError(f"{display_name} could not be read: {error}") from error
        with cache.create_temp_directory() as staging_directory:
            cache.write_record(staging_directory, signature)
            cache.publish_entry(staging_directory, entry_directory)
    return signature


def _is_hugging_face_blob(path: Path, graph_path: Path) -> bool:
    """Return True if both paths are links from a snapshot in Hugging Face's cache to that repository's blobs."""
    blob_directory = graph_path.resolve().parent
    return (
        blob_directory.name == "blobs"
        and blob_directory.parent.name.startswith("models--")
        and graph_path.parent.resolve().is_relative_to(blob_directory.parent / "snapshots")
        and path.resolve().parent == blob_directory
    )


def _resolve_external_file(graph_path: Path, location: str, min_size: int, display_name: str) -> HashedFile:
    """Validate and hash an external weights file.

    The file is uploaded to devices, so `location` must not resolve to a path outside the model's directory.
    """
    model_directory = graph_path.parent
    parsed_location = PureWindowsPath(location)  # parses both / and \ as separators
    path = model_directory / location
    if (
        "\0" in location
        or parsed_location.anchor
        or ".." in parsed_location.parts
        or not (path.resolve().is_relative_to(model_directory.resolve()) or _is_hugging_face_blob(path, graph_path))
    ):
        raise ModelError(
            f"{display_name} stores its weights in {location!r}, which is outside the model's directory; "
            "put a copy of the weights beside the model, not a link"
        )
    if not path.is_file():
        raise ModelError(
            f"{display_name} stores its weights in {location!r}, which is missing; put that file in {model_directory}"
        )
    reject_lfs_pointer(path, str(path))
    if path.stat().st_size < min_size:
        raise ModelError(f"{path} is truncated: {display_name} needs {min_size} bytes of it; copy it again")
    return HashedFile.from_path(path)
