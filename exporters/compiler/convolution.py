"""Computes a register block of a convolution."""

from math import prod
from typing import Any

import halide as hl
import numpy as np

from exporters.compiler.expressions import Expr, create_table, look_up_value, to_constant
from exporters.compiler.layout import Axis, divide_up
from exporters.compiler.loops import TILE_INDEX, LoopIndices, LoopNest, StoredTensor
from exporters.compiler.stages import Stage
from exporters.compiler.targets import Target
from exporters.rewrites.filters import Array


def define_convolution(
    stage: Stage, source: StoredTensor, nest: LoopNest, output_indices: LoopIndices, target: Target
) -> tuple[Any, Expr]:
    """Return the Func that holds a block's sums, and the stage's value at `output_indices`."""
    assert stage.core
    conv_filter = stage.core.filter
    _, group_outputs, group_inputs, kernel_rows, kernel_columns = stage.weight.shape
    indices, window = LoopIndices(*(hl.Var() for _ in LoopIndices._fields)), hl.Var()
    if nest.axis is Axis.COLUMNS and _is_pair_average(stage):
        return _define_pair_average(stage, source, nest, indices, output_indices)
    image, channel, row, column = nest.compute_position(indices)
    taps = hl.RDom([(0, kernel_columns), (0, kernel_rows), (0, group_inputs)])
    first_input = (
        channel // group_outputs if stage.is_depthwise else nest.compute_group(indices.channels) * group_inputs
    )
    pooled = row * stage.pool[0] + window // stage.pool[1], column * stage.pool[1] + window % stage.pool[1]
    pixel = [
        pooled[axis] * conv_filter.strides[axis] + tap * conv_filter.dilations[axis] - conv_filter.pads[axis]
        for axis, tap in enumerate((taps.y, taps.x))
    ]
    value = source.load_element(source.layout.compute_address([image, first_input + taps.z, *pixel]))
    weight, weight_registers = _load_weight(stage, nest, indices, taps, target)

    sums, arguments = hl.Func(), (indices.lane, indices.element, window, *indices[2:], TILE_INDEX)
    sums[arguments] = look_up_value(conv_filter.bias, channel)
    sums[arguments] = sums[arguments] + value * weight
    sums.store_in(hl.MemoryType.Register)
    sums.bound(indices.lane, 0, nest.width).bound(indices.element, 0, prod(nest.block))
    # The operand with fewer vectors stays in registers while the other is loaded one vector at a time.
    channel_index, pixel_index, channel_count = hl.Var(), hl.Var(), nest.block[Axis.CHANNELS]
    update = sums.update().split(indices.element, pixel_index, channel_index, channel_count)
    block_loops = [window, pixel_index]
    block_loops.insert(0 if channel_count**2 <= prod(nest.block) * prod(stage.pool) else 2, channel_index)
    update.reorder(indices.lane, *block_loops, taps.x, taps.y, taps.z)
    for loop in block_loops:
        update.unroll(loop)
    sums.unroll(indices.element).unroll(window)
    if nest.width > 1:
        sums.vectorize(indices.lane)
        update.vectorize(indices.lane)
    _unroll_taps(update, taps, stage, nest, target)
    if weight_registers is not None:
        weight_registers.compute_at(sums, taps.x)
    results = [sums[*output_indices[:2], index, *output_indices[2:], TILE_INDEX] for index in range(prod(stage.pool))]
    return sums, hl.max(*results) if len(results) > 1 else results[0]


def _unroll_taps(update: Any, taps: Any, stage: Stage, nest: LoopNest, target: Target) -> None:
    group_inputs, kernel_rows, kernel_columns = stage.weight.shape[2:]
    product_count = prod(nest.block) * prod(stage.pool)
    for loop, extent, axis in ((taps.x, kernel_columns, Axis.COLUMNS), (taps.y, kernel_rows, Axis.ROWS)):
        # Unrolled taps would share the loads of neighboring pixels, and LLVM would spill sums to keep those values.
        has_neighbors = nest.axis is not axis and nest.block[axis] * stage.pool[axis - Axis.ROWS] > 1
        product_count *= extent
        if extent > 1 and has_neighbors and not stage.is_depthwise and not target.is_arm:
            return
        if product_count > target.max_unrolled_products:
            return
        update.unroll(loop)
    if product_count * group_inputs <= target.max_unrolled_products:
        update.unroll(taps.z)
    elif kernel_rows == kernel_columns == 1:
        update.unroll(taps.z, max(count for count in (1, 2, 3, 4) if group_inputs % count == 0))


def _has_equal_weights(stage: Stage) -> bool:
    return bool((stage.weight == stage.weight.flat[0]).all())


def _is_pair_average(stage: Stage) -> bool:
    """Return True for an average pool whose windows are disjoint pairs of columns."""
    assert stage.core
    conv_filter = stage.core.filter
    has_pairs = conv_filter.kernel[1] == conv_filter.strides[1] == 2 and conv_filter.dilations == stage.pool == (1, 1)
    return conv_filter.depthwise and has_pairs and not conv_filter.bias.any() and _has_equal_weights(stage)


def _define_pair_average(
    stage: Stage, source: StoredTensor, nest: LoopNest, indices: LoopIndices, output_indices: LoopIndices
) -> tuple[Any, Expr]:
    """Add the rows with contiguous loads first, so that even and odd columns are separated only once."""
    assert stage.core
    conv_filter = stage.core.filter
    image, channel, row, column = nest.compute_position(indices._replace(lane=0))
    top, left = row * conv_filter.strides[0] - conv_filter.pads[0], 2 * column - conv_filter.pads[1]
    rows = [
        source.load_element(source.layout.compute_address([image, channel, top + tap, left + indices.lane]))
        for tap in range(conv_filter.kernel[0])
    ]
    sums = hl.Func()
    sums[*indices, TILE_INDEX] = sum(rows[1:], rows[0])
    sums.store_in(hl.MemoryType.Register).bound(indices.lane, 0, 2 * nest.width).vectorize(indices.lane)
    sums.bound(indices.element, 0, prod(nest.block)).unroll(indices.element)
    even, odd = (sums[2 * output_indices.lane + parity, *output_indices[1:], TILE_INDEX] for parity in (0, 1))
    return sums, (even + odd) * to_constant(stage.weight.flat[0])


def _pack_weights(stage: Stage, nest: LoopNest) -> Array:
    """Return the weights in the order in which they are read: (channel blocks, taps, channels of a block)."""
    lane_count = nest.width if nest.axis is Axis.CHANNELS else 1
    blocks, offsets, lanes = np.indices((nest.block_counts[Axis.CHANNELS], nest.block[Axis.CHANNELS], lane_count))
    channels = nest.compute_coordinate(Axis.CHANNELS, blocks, offsets, lanes, np.minimum)
    packed: Array = stage.weight.reshape(stage.shape[0], -1)[channels.reshape(len(channels), -1)].transpose(0, 2, 1)
    return packed


def _load_weight(stage: Stage, nest: LoopNest, indices: LoopIndices, taps: Any, target: Target) -> tuple[Expr, Any]:
    """Return the weight for `indices` and `taps`, and the Func that stages it in registers, if there is one."""
    if _has_equal_weights(stage):  # an average pool
        return to_constant(stage.weight.flat[0]), None
    packed = _pack_weights(stage, nest)
    _, tap_count, block_channels = packed.shape
    kernel_rows, kernel_columns = stage.weight.shape[3:]
    start = (indices.channels * tap_count + (taps.z * kernel_rows + taps.y) * kernel_columns + taps.x) * block_channels
    offset = nest.get_block_offset(indices.element, Axis.CHANNELS)
    if nest.axis is Axis.CHANNELS:
        return create_table(packed)[start + offset * nest.width + indices.lane], None
    if not target.is_arm or block_channels == 1:
        return create_table(packed)[start + offset], None
    # Loading whole vectors lets NEON multiply by one of their elements. The table is padded for the last load.
    table = create_table(np.append(packed, np.zeros(target.lane_count)))
    registers, element, address = hl.Func(), hl.Var(), hl.Var()
    registers[element, address] = table[address + element]
    registers.store_in(hl.MemoryType.Register)
    registers.bound(element, 0, divide_up(block_channels, target.lane_count) * target.lane_count)
    registers.vectorize(element, target.lane_count).unroll(element)
    return registers[offset, start], registers
