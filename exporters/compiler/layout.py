"""The arrangement of a tile's tensors in memory."""

from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import Any, NamedTuple, Self

from exporters.graph.shapes import Shape


class Axis(IntEnum):
    """An axis of an NCHW tensor."""

    IMAGES = 0
    CHANNELS = 1
    ROWS = 2
    COLUMNS = 3


class ZeroRuns(NamedTuple):
    """`run_count` runs of `length` padding elements in each image, `step` elements apart."""

    start: int
    length: int
    run_count: int = 1
    step: int = 0


def divide_up(value: int, divisor: int) -> int:
    return -(-value // divisor)


@dataclass(frozen=True)
class Layout:
    strides: Shape  # by Axis, in elements
    origin: int = 0
    zero_runs: tuple[ZeroRuns, ...] = ()

    @classmethod
    def from_dense_shape(cls, shape: Shape) -> Self:
        """Return the NCHW layout for images of `shape`."""
        return cls((prod(shape), prod(shape[1:]), shape[2], 1))

    @classmethod
    def from_vector_axis(cls, axis: Axis, shape: Shape, pads: Shape, tile: int, lane_count: int) -> Self:
        """Return a layout in which `axis` is contiguous, with zeros around the rows and columns.

        One gap between two lines is both the right padding of the first and the left padding of the second.
        """
        channels, rows, columns = shape
        top, left, bottom, right = pads
        channel_stride = tile if axis is Axis.IMAGES else 1
        column_stride = 1 if axis is Axis.COLUMNS else channels * channel_stride
        line_length, gap = columns * column_stride, max(left, right) * column_stride
        pitch = divide_up(line_length + gap, lane_count) * lane_count if gap else line_length
        lines_per_row = channels if axis is Axis.COLUMNS else 1
        row_stride = pitch * lines_per_row
        origin = divide_up(gap + top * row_stride, lane_count) * lane_count
        end = origin + rows * row_stride
        runs = (
            ZeroRuns(0, origin),
            ZeroRuns(origin + line_length, pitch - line_length, rows * lines_per_row, pitch),
            ZeroRuns(end, bottom * row_stride),
        )
        image_stride = 1 if axis is Axis.IMAGES else end + bottom * row_stride
        strides = image_stride, pitch if axis is Axis.COLUMNS else channel_stride, row_stride, column_stride
        return cls(strides, origin, tuple(run for run in runs if run.length))

    def compute_address(self, position: Any) -> Any:
        """Return the offset of `position`, whose four coordinates are integers, arrays or Halide expressions."""
        return sum(index * stride for index, stride in zip(position, self.strides, strict=True)) + self.origin
