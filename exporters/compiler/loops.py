"""The loop nest of a stage, and the stored tensors that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import halide as hl

from exporters.compiler.expressions import Expr
from exporters.compiler.layout import Axis, Layout, divide_up
from exporters.graph.shapes import Shape

TILE_INDEX = hl.Var("tile")


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape  # channels, rows, columns
    layout: Layout
    load_element: Callable[[Expr], Expr]  # by address

    def load_position(self, position: Sequence[Expr]) -> Expr:
        """Return the element at `position`. An axis of length 1 is broadcast."""
        image, *rest = position
        indices = [index if extent > 1 else 0 for index, extent in zip(rest, self.shape, strict=True)]
        return self.load_element(self.layout.compute_address([image, *indices]))


class LoopIndices(NamedTuple):
    lane: Expr
    element: Expr  # the index of a vector within the register block
    images: Expr  # this and the following count blocks
    channels: Expr
    rows: Expr
    columns: Expr


@dataclass(frozen=True)
class LoopNest:
    """Covers a range of channels with register blocks. The last block of an axis overlaps its predecessor."""

    axis: Axis
    width: int
    block: Shape
    extents: Shape  # by Axis; for the channels, of one group
    first_channel: int = 0
    group_count: int = 1
    phase_count: int = 1  # the block is repeated this often; see Stage

    @property
    def spans(self) -> Shape:
        """By Axis, the elements in a block."""
        spans = (count * (self.width if axis is self.axis else 1) for axis, count in zip(Axis, self.block, strict=True))
        return tuple(map(min, spans, self.extents))

    @property
    def block_counts(self) -> Shape:
        counts = list(map(divide_up, self.extents, self.spans))
        counts[Axis.CHANNELS] *= self.group_count
        return tuple(counts)

    def create_indices(self, order: Sequence[Axis]) -> LoopIndices:
        """Return the variables of a new domain, whose loops over blocks are nested in `order`, innermost first."""
        extents = self.width, prod(self.block) * self.phase_count, *(self.block_counts[axis] for axis in order)
        domain = hl.RDom([(0, extent) for extent in extents])
        return LoopIndices(domain[0], domain[1], *(domain[2 + order.index(axis)] for axis in Axis))

    def get_block_offset(self, element: Expr, axis: Axis) -> Expr:
        """Return the index along `axis` of a block's `element`. The channel varies fastest, then the column."""
        order = (Axis.CHANNELS, Axis.COLUMNS, Axis.ROWS, Axis.IMAGES)
        return element // prod(self.block[inner] for inner in order[: order.index(axis)]) % self.block[axis]

    def compute_group(self, channel_block: Expr) -> Expr:
        return channel_block // (self.block_counts[Axis.CHANNELS] // self.group_count) if self.group_count > 1 else 0

    def compute_coordinate(self, axis: Axis, block_index: Expr, offset: Expr, lane: Expr, minimum: Any) -> Expr:
        """Return a coordinate along `axis`. `minimum` is Halide's or NumPy's, as the indices are."""
        extent, span, start = self.extents[axis], self.spans[axis], 0
        if axis is Axis.CHANNELS:
            start = self.first_channel + self.compute_group(block_index) * extent
            block_index = block_index % divide_up(extent, span) if self.group_count > 1 else block_index
        if axis is self.axis:
            offset = minimum(offset * self.width, span - self.width) + lane
        return start + (minimum(block_index * span, extent - span) if extent % span else block_index * span) + offset

    def compute_position(self, indices: LoopIndices) -> list[Expr]:
        return [
            self.compute_coordinate(axis, index, self.get_block_offset(indices.element, axis), indices.lane, hl.min)
            for axis, index in zip(Axis, indices[2:], strict=True)
        ]
