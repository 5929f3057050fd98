"""Input values, parsed from `--input` or derived from the input's dtype."""

import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exporters.errors import ModelError
from exporters.graph.signature import InputSignature

_BOOLEANS = {"false": 0.0, "true": 1.0}
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".pgm", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
_PIXEL_DTYPES = ("uint8", "int8")  # quantized images, which use the full range of the dtype


@dataclass(frozen=True)
class InputValues:
    low: float = 0.0
    high: float = 1.0
    file: Path | None = None
    shape: tuple[int, ...] | None = None  # of a .npy file


def is_file(text: str) -> bool:
    return text.lower().endswith(".npy") or is_image(text)


def is_image(text: str) -> bool:
    return text.lower().endswith(_IMAGE_SUFFIXES)


def parse_range(text: str) -> tuple[float, float]:
    """Return the bounds (low, high) of `text`, which is a number or LOW..HIGH."""
    parts = [part.strip().lower() for part in text.split("..")]
    try:
        bounds = [_BOOLEANS[part] if part in _BOOLEANS else float(part) for part in parts]
    except ValueError:
        bounds = []
    if "..." in text or len(bounds) not in (1, 2) or not all(map(math.isfinite, bounds)) or bounds[0] > bounds[-1]:
        raise ModelError(
            f"input value {text!r} is not a number, a range LOW..HIGH such as 0..255, a .npy file or an image file"
        )
    return bounds[0], bounds[-1]


def format_option(flag: str, name: str, value: str) -> str:
    """Return the shell-quoted option `flag name=value`."""
    return f"{flag} {shlex.quote(f'{name}={value}')}"


def resolve_values(signature: InputSignature, text: str | None) -> InputValues | None:
    """Return the values that `text` specifies, or else the default for the dtype.

    Return None if there is no safe default: for inputs that control timing, and for integers and scalars, which are
    usually indices or configuration values.
    """
    if text is None and signature.controls_timing:
        return None
    if text is None and signature.dims != () and signature.dtype in _PIXEL_DTYPES:
        return InputValues(np.iinfo(signature.dtype).min, np.iinfo(signature.dtype).max)
    if text is None:
        return InputValues() if signature.dims != () and signature.dtype.startswith("float") else None
    if is_file(text):
        return _read_file_values(signature, Path(os.path.expanduser(text)))
    low, high = parse_range(text)
    if not (_is_representable(signature.dtype, low) and _is_representable(signature.dtype, high)):
        raise ModelError(
            f"input {signature.name!r} is {signature.dtype}, which cannot hold {text}; "
            f"use {format_input_option(signature)}"
        )
    return InputValues(low, high)


def format_input_option(signature: InputSignature) -> str:
    """Return an --input option for `signature`, with a placeholder for the value."""
    if signature.controls_timing and signature.dims and signature.dtype.startswith(("float", *_PIXEL_DTYPES)):
        return format_option("--input", signature.name, "FILE")
    return format_option(
        "--input",
        signature.name,
        "FILE.npy" if signature.dtype == "str" else "VALUE" if not signature.dims else "LOW..HIGH",
    )


def _is_representable(dtype: str, number: float) -> bool:
    kind = np.dtype(dtype).kind
    if kind == "f":
        return abs(number) <= float(np.finfo(dtype).max)
    if kind in "iu":
        return number == int(number) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return kind == "b" and number in (0, 1)


def _read_file_values(signature: InputSignature, path: Path) -> InputValues:
    if not path.is_file():
        raise ModelError(f"the file {path} for input {signature.name!r} does not exist")
    if is_image(path.name):
        return InputValues(file=path)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ModelError(
            f"{path} is not a complete .npy file of numbers or strings; write it with numpy.save"
        ) from error
    if not array.size:
        raise ModelError(f"{path} contains no values for input {signature.name!r}")
    target_kind = np.dtype(signature.dtype).kind
    if array.dtype.kind in "iu" and target_kind in "iub":
        is_compatible = _is_representable(signature.dtype, int(array.min())) and _is_representable(
            signature.dtype, int(array.max())
        )
    else:
        is_compatible = array.dtype.kind in {"f": "fiub", "U": "U"}.get(target_kind, "b")
    if not is_compatible:
        raise ModelError(
            f"{path} contains {array.dtype.name} values that do not fit input {signature.name!r}, "
            f"which is {signature.dtype}"
        )
    return InputValues(file=path, shape=array.shape)
