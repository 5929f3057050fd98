"""Prepares a .tflite, .param or .ort file as a Model. Such a file is timed as it is, on its own runtime."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from exporters import cache, child_process, sources
from exporters.errors import ExportError, ModelError
from exporters.graph.onnx_file import reject_lfs_pointer
from exporters.graph.signature import InputSignature
from exporters.inputs import sizing
from exporters.inputs.image_files import ImageDecoder, convert_images
from exporters.model import Counts, HashedFile, Model, ModelMetadata, ModelRequest
from exporters.native import ncnn_param
from exporters.variants.conversion import ensure_litert_packages

UNKNOWN_COUNTS = Counts(None, None, None)


@dataclass(frozen=True)
class NativeSignature:
    inputs: tuple[InputSignature, ...]
    precision: str = "f32"


def find_native_file(request: ModelRequest) -> Path | None:
    """Return the native model file that `request` names, if any."""
    source = sources.locate_source(request.source)
    return sources.find_native_file(source) if isinstance(source, Path) else None


def prepare_native_model(
    request: ModelRequest, update_status: Callable[[str], None], decode_image: ImageDecoder | None
) -> Model | ExportError:
    path = find_native_file(request)
    assert path
    source = sources.locate_source(request.source)
    name, suffix = request.name or sources.get_default_name(source), path.suffix.lower()
    paths = {f"model{suffix}": path} | ({"model.bin": ncnn_param.find_weights(path)} if suffix == ".param" else {})
    for file_path in paths.values():
        reject_lfs_pointer(file_path, str(file_path))
    files = {key: HashedFile.from_path(file_path) for key, file_path in paths.items()}
    sha256 = hashlib.sha256("".join(file.sha256 for file in files.values()).encode()).hexdigest()
    try:
        signature = _read_signature(path, sha256, update_status)
        plan = convert_images(sizing.plan_inputs(request, signature.inputs), decode_image)
        counts = UNKNOWN_COUNTS
        if suffix == ".tflite":
            shapes = [tensor.shape for tensor in sizing.resize_batch(plan.inputs, plan.static_batch or 1)]
            counts = _call_cached(Counts, "tflite:count_model", path, sha256, update_status, shapes)
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from error
    except ExportError as error:
        return error
    # ncnn and LiteRT run a larger batch image by image. An .ort file must have a dynamic batch axis.
    is_resizable = plan.static_batch is None or (plan.static_batch == 1 and suffix != ".ort")
    batch = plan.batch or plan.static_batch or (sizing.DEFAULT_BATCH if suffix == ".ort" else 1)
    if not is_resizable and batch != plan.static_batch:
        raise ModelError(f"{name}: the file fixes its batch size at {plan.static_batch}; omit --batch")
    inputs = sizing.resize_batch(plan.inputs, batch)
    sizing.check_input_limits(inputs)
    return Model(
        name,
        sha256,
        f"model{suffix}",
        files | plan.files,
        inputs,
        batch,
        is_resizable,
        counts,
        ModelMetadata(),
        inexact=None if signature.precision == "f32" else "quantised",
        native_format=suffix,
        native_precision=signature.precision,
    )


def _read_signature(path: Path, sha256: str, update_status: Callable[[str], None]) -> NativeSignature:
    suffix = path.suffix.lower()
    if suffix == ".param":
        return NativeSignature(*ncnn_param.read_signature(path))
    return _call_cached(NativeSignature, f"{suffix[1:]}:read_signature", path, sha256, update_status)


def _call_cached(
    result_type: type[cache.T],
    function: str,
    path: Path,
    sha256: str,
    update_status: Callable[[str], None],
    *args: object,
) -> cache.T:
    """Return the result of a function of this package, which loads the file in a child process."""
    entry = cache.get_entry_directory("native", function, sha256, args)
    result = cache.read_record(entry, result_type)
    if result is None:
        packages = [ensure_litert_packages(update_status)] if path.suffix.lower() == ".tflite" else []
        result = child_process.call_function(f"exporters.native.{function}", path, *packages, *args)
        with cache.create_temp_directory() as directory:
            cache.write_record(directory, result)
            cache.publish_entry(directory, entry)
    return result
