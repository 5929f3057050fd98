"""Measures the error of a quantized model against its float32 original, per channel and over all outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import tensors

if TYPE_CHECKING:  # the NumPy of 32-bit bullseye lacks numpy.typing
    from numpy.typing import NDArray

MAX_CHANNEL_COUNT = 1024  # of two candidate axes, a longer one indexes positions, such as a detector's anchors


def _find_channel_axes(shape: Sequence[int]) -> list[int]:
    """Return the channel axes of `shape`. ONNX records no layout, so axis 1 and the last axis are both candidates."""
    axes = sorted({1, len(shape) - 1}, key=lambda axis: shape[axis])
    return axes[:1] + [axis for axis in axes[1:] if shape[axis] <= MAX_CHANNEL_COUNT]


def _convert_to_array(output: object) -> NDArray[Any]:
    is_numeric = isinstance(output, np.ndarray) and output.dtype.kind in "fiub"
    array = np.asarray(output if is_numeric else tensors.unpack_output(tensors.pack_output(output)), np.float32)
    return array if array.ndim > 1 else array.reshape(-1, 1)


class ErrorAccumulator:
    """Accumulates each channel's maximum absolute error and maximum magnitude, batch by batch."""

    def __init__(self) -> None:
        self._maxima: dict[tuple[int, ...], NDArray[Any]] = {}  # by output index, axis and channel count
        self._has_shape_mismatch = False

    def add_batch(self, actual_outputs: Sequence[object], expected_outputs: Sequence[object]) -> None:
        for output_index, pair in enumerate(zip(actual_outputs, expected_outputs)):
            actual, expected = map(_convert_to_array, pair)
            if actual.shape != expected.shape:
                self._has_shape_mismatch = True
                continue
            with np.errstate(invalid="ignore"):
                is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
                errors = np.where(is_equal, 0, np.abs(actual - expected))
            magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0)
            for axis in _find_channel_axes(expected.shape) if expected.size else []:
                other_axes = tuple(index for index in range(expected.ndim) if index != axis)
                maxima = np.stack([errors.max(other_axes), magnitudes.max(other_axes)])
                key = (output_index, axis, expected.shape[axis])
                self._maxima[key] = np.maximum(self._maxima.get(key, maxima), maxima)

    def compute_error(self) -> float | None:
        """Return the largest ratio of a channel's error to its magnitude, or None if output shapes differed.

        An all-zero channel uses the magnitude of its whole output. The result is not finite if an error is not.
        """
        ratios = [
            (errors / np.where(magnitudes > 0, magnitudes, magnitudes.max() or 1)).max()
            for errors, magnitudes in self._maxima.values()
        ]
        return None if self._has_shape_mismatch else float(np.max(ratios, initial=0))
