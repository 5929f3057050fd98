"""The `classifier` section of a suite entry: a model's class names and the preprocessing that it was trained with."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from exporters import sources
from exporters.errors import ModelError

MAX_LABELS_BYTES = 5_000_000
MAX_RESIZE_PIXELS = 8192
STRETCH = "stretch"


@dataclass(frozen=True)
class ClassifierSpec:
    """Every field is a required key, since a wrong default would silently lower the accuracy."""

    labels: tuple[str, ...] = field(repr=False)  # in the order of the model's outputs
    resize: int | None  # the shorter side before a center crop; None stretches to the input size
    interpolation: str
    channels: str
    pixel_range: float  # the value of a white pixel, before `mean` and `std` apply
    mean: tuple[float, ...]  # in the order of `channels`
    std: tuple[float, ...]
    layout: str

    def compute_digest(self) -> str:
        return hashlib.sha256(ascii((self, self.labels)).encode()).hexdigest()[:8]


def load_labels(text: str, directory: Path) -> tuple[str, ...]:
    """Return the non-blank lines of the file that `text` names, relative to `directory`."""
    path = sources.require_file(directory / sources.expand_user(text))
    if path.stat().st_size > MAX_LABELS_BYTES:
        raise ModelError(f"{path} is over {MAX_LABELS_BYTES:,} bytes, so it is not a labels file")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not text in UTF-8; save it as UTF-8") from error
    return validate_labels([" ".join(line.split()) for line in lines if line.strip()])


def validate_labels(labels: Sequence[str]) -> tuple[str, ...]:
    if len(labels) < 2:
        raise ModelError("`labels` needs at least 2 class names, as a list or as a file with one name per line")
    return tuple(labels)


def _parse_choice(key: str, *choices: str) -> Callable[[str], str]:
    def parse_text(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower().replace(" ", ""):
                return choice
        raise ModelError(f"`{key}` must be {' or '.join(choices)}, not {text!r}")

    return parse_text


def _parse_resize(text: str) -> int | None:
    if text.lower() == STRETCH:
        return None
    if not (re.fullmatch("[0-9]{1,4}", text) and 0 < int(text) <= MAX_RESIZE_PIXELS):
        raise ModelError(
            f"`resize` must be {STRETCH}, or the shorter side before a center crop, "
            f"from 1 to {MAX_RESIZE_PIXELS} pixels, not {text!r}"
        )
    return int(text)


def _parse_pixel_range(text: str) -> float:
    return float(_parse_choice("pixel_range", "0..1", "0..255")(text).removeprefix("0.."))


def parse_channel_values(key: str, texts: Sequence[str]) -> tuple[float, ...]:
    """Return three values for `mean` or `std`, from one for all channels or one for each."""
    try:
        numbers = tuple(map(float, texts))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise ModelError(f"`{key}` must be one number, or a list of three such as [0.485, 0.456, 0.406]")
    if key == "std" and min(numbers) <= 0:
        raise ModelError("`std` must be above 0; write 1 for a model that needs no division")
    return numbers * (3 // len(numbers))


SCALAR_PARSERS: dict[str, Callable[[str], object]] = {
    "resize": _parse_resize,
    "interpolation": _parse_choice("interpolation", "nearest", "bilinear", "bicubic"),
    "channels": _parse_choice("channels", "RGB", "BGR"),
    "pixel_range": _parse_pixel_range,
    "layout": _parse_choice("layout", "NCHW", "NHWC"),
}
