"""Convert image files from `--input` to cached .npy files, so that all later steps handle only arrays."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from exporters import cache
from exporters.errors import ModelError
from exporters.inputs import values
from exporters.inputs.sizing import InputPlan, format_shape, get_file_key
from exporters.model import HashedFile, ModelInput

# Takes a file's bytes and (height, width). Returns uint8 RGB of shape 3 x height x width, or raises ValueError.
ImageDecoder = Callable[[bytes, tuple[int, int]], np.ndarray]

MAX_IMAGE_BYTES = 500_000_000
_CHANNEL_COUNTS = (1, 3)
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601
_ARRAY_NAME = "image.npy"


def convert_images(plan: InputPlan, decode_image: ImageDecoder | None) -> InputPlan:
    """Return `plan` with a .npy file in place of each image file."""
    inputs, files = [], {}
    for spec in plan.inputs:
        if spec.file:
            file = plan.files[spec.file]
            if values.is_image(file.path.name):
                assert decode_image is not None, "prepare_models() needs decode_image for an image input"
                file = _store_array(_load_image(file.path, spec, decode_image))
            files[key := get_file_key(file)] = file
            spec = replace(spec, file=key)
        inputs.append(spec)
    return replace(plan, inputs=tuple(inputs), files=files)


def _load_image(path: Path, spec: ModelInput, decode_image: ImageDecoder) -> np.ndarray:
    """Stretch the image to the size of `spec`, in its layout and dtype, repeated along the leading axes."""
    dims, dtype = spec.shape[-3:], np.dtype(spec.dtype)
    if len(dims) < 3 or not {dims[0], dims[2]}.intersection(_CHANNEL_COUNTS) or dtype.kind not in "fiu":
        raise ModelError(
            f"input {spec.name!r} is {spec.dtype} {format_shape(spec.shape)}, not an image with 1 or 3 channels; "
            f"use {values.format_option('--input', spec.name, 'FILE.npy')}"
        )
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise ModelError(f"{path} exceeds the limit of {MAX_IMAGE_BYTES // 10**6} MB for an image; use a smaller file")
    is_channels_first = dims[0] in _CHANNEL_COUNTS
    channel_count, height, width = dims if is_channels_first else (dims[2], *dims[:2])
    try:
        pixels: np.ndarray = decode_image(path.read_bytes(), (height, width)).astype(np.float32)
    except ValueError as error:
        raise ModelError(f"cannot read {path} for input {spec.name!r}: {error}; use another image") from error
    if channel_count == 1:
        pixels = np.tensordot(_LUMA_WEIGHTS, pixels, 1).round()[np.newaxis]
    pixels = pixels / 255 if dtype.kind == "f" else pixels - 128 if dtype == np.int8 else pixels
    pixels = pixels if is_channels_first else pixels.transpose(1, 2, 0)
    return np.broadcast_to(pixels.astype(dtype), spec.shape)


def _store_array(array: np.ndarray) -> HashedFile:
    with cache.create_temp_directory() as staging_directory:
        np.save(staging_directory / _ARRAY_NAME, np.ascontiguousarray(array))
        directory = cache.get_cache_root() / "inputs" / cache.hash_file(staging_directory / _ARRAY_NAME)
        cache.publish_entry(staging_directory, directory)
    return HashedFile.from_path(directory / _ARRAY_NAME)
