"""Lowers scheduled stages to one Halide pipeline.

A stage's outputs are one-dimensional, and update definitions write them at the addresses that their Layout gives. The
padding is therefore part of the stored tensor, and needs neither a copy nor a bounds check.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import halide as hl
import numpy as np

from exporters.compiler.convolution import define_convolution
from exporters.compiler.expressions import Expr, apply_elementwise, create_table, look_up_value
from exporters.compiler.layout import Axis, Layout, divide_up
from exporters.compiler.loops import TILE_INDEX, LoopIndices, LoopNest, StoredTensor
from exporters.compiler.network import Network
from exporters.compiler.operators import CHANNEL_MAX, get_primitive_name
from exporters.compiler.schedule import SPLIT_STAGE_MIN_CYCLES, Schedule, StageSchedule, has_remainder_loop
from exporters.compiler.stages import Stage
from exporters.compiler.targets import Target
from exporters.compiler.winograd_stages import OUTPUT_COUNT, POINT_COUNT, transform_inputs, transform_outputs
from exporters.graph.shapes import Shape
from exporters.rewrites.graph import Node, NodeKind

_ADDRESS = hl.Var("address")
# Halide shares stack slots between allocations of one type, and LLVM keeps no sum in a register if its slot is ever
# indexed by a variable. Tensors are therefore stored as the bits of their values.
_STORAGE_TYPE = hl.UInt(32)


class PipelineBuilder:
    """Builds `output` from `input`. Each has one row per tile; an output row holds all outputs of each image."""

    def __init__(self, network: Network, schedule: Schedule, target: Target, split_stages: bool) -> None:
        """With `split_stages`, threads also share the work within each long stage."""
        self._graph, self._target, self._tile, self._split_stages = network.graph, target, schedule.tile, split_stages
        self._pads: dict[str, Shape] = {}
        for core in (part.stage.core for part in schedule.stages if part.stage.core):
            self._pads[core.input] = tuple(map(max, core.filter.pads, self._pads.get(core.input, (0,) * 4)))
        self.input, self.output = hl.ImageParam(hl.Float(32), 2, "images"), hl.Func("outputs")
        shape = self._graph.shapes[network.input_name][1:]
        self.input.dim(0).set_min(0)
        self.input.dim(1).set_min(0).set_stride(self._tile * prod(shape))
        images = StoredTensor(shape, Layout.from_dense_shape(shape), lambda address: self.input[address, TILE_INDEX])
        self._tensors = {network.input_name: images}
        self._funcs: list[Any] = []
        for stage_schedule in schedule.stages:
            self._define_stage(stage_schedule.stage, stage_schedule)
        self._define_output()
        for func in self._funcs:
            func.compute_at(self.output, TILE_INDEX)

    def _create_func(self, value_count: int) -> Any:
        func = hl.Func()
        func[_ADDRESS, TILE_INDEX] = hl.Tuple([hl.undef(_STORAGE_TYPE)] * value_count)
        self._funcs.append(func)
        return func

    def _define_output(self) -> None:
        packed, start = self._create_func(1), 0
        tensors = [self._tensors[name] for name in self._graph.outputs]
        image_size = sum(prod(tensor.shape) for tensor in tensors)
        for tensor in tensors:
            domain = hl.RDom([(0, extent) for extent in (*reversed(tensor.shape), self._tile)])
            position = [domain.w, domain.z, domain.y, domain.x]
            layout = Layout((image_size, *Layout.from_dense_shape(tensor.shape).strides[1:]), start)
            packed[layout.compute_address(position), TILE_INDEX] = _to_bits(tensor.load_position(position))
            packed.update(packed.num_update_definitions() - 1).unscheduled()
            start += prod(tensor.shape)
        self.output[_ADDRESS, TILE_INDEX] = _from_bits(packed[_ADDRESS, TILE_INDEX])
        self.output.bound(_ADDRESS, 0, self._tile * image_size).parallel(TILE_INDEX)

    def _define_stage(self, stage: Stage, schedule: StageSchedule) -> None:
        pads = tuple(max(self._pads.get(name, (0,) * 4)[side] for name in stage.outputs) for side in range(4))
        layout = Layout.from_vector_axis(schedule.axis, stage.shape, pads, self._tile, self._target.lane_count)
        func = self._create_func(len(stage.outputs))
        self._write_padding(func, stage, layout, 1 if schedule.axis is Axis.IMAGES else self._tile)
        order = self._choose_loop_order(stage, schedule)
        for part_index, nest in enumerate(self._list_loop_nests(stage, schedule)):
            indices = nest.create_indices(order)
            position = nest.compute_position(indices)
            values, sums = {}, None
            if stage.core and stage.is_conv:
                source = self._tensors[stage.core.input]
                sums, values[stage.core.output] = define_convolution(stage, source, nest, indices, self._target)
            elif stage.core and stage.transform_axis:
                phase, source = indices.element // prod(nest.block), self._tensors[stage.core.input]
                position, values[stage.core.output] = _apply_winograd_transform(stage, source, position, phase)
            elif stage.core and stage.core.kind is NodeKind.CONCAT:
                source_position = [position[0], position[1] - nest.first_channel, *position[2:]]
                values[stage.core.output] = self._tensors[stage.core.inputs[part_index]].load_position(source_position)
            elif stage.core:
                values[stage.core.output] = self._compute_core(stage.core, stage.shape, position)
            for node in stage.epilogue:
                operands = [values[name] if name in values else self._load(name, position) for name in node.inputs]
                values[node.output] = apply_elementwise(self._graph, node, operands, position[Axis.CHANNELS])
            func[layout.compute_address(position), TILE_INDEX] = hl.Tuple(
                [_to_bits(values[name]) for name in stage.outputs]
            )
            self._schedule_loops(_get_last_update(func), schedule, nest, indices, order)
            if sums is not None:
                sums.compute_at(func, indices[2 + order[0]])
        for index, name in enumerate(stage.outputs):

            def load_element(address: Expr, index: int = index) -> Expr:
                values = func[address, TILE_INDEX]
                return _from_bits(values[index] if len(stage.outputs) > 1 else values)

            self._tensors[name] = StoredTensor(stage.shape, layout, load_element)

    def _write_padding(self, func: Any, stage: Stage, layout: Layout, image_count: int) -> None:
        """Write the zeros in whole vectors. This precedes the stage's values, which replace any excess."""
        lane_count = self._target.lane_count
        zeros = [hl.u32(0) if any(self._pads.get(name, ())) else hl.undef(_STORAGE_TYPE) for name in stage.outputs]
        for runs in layout.zero_runs:
            extents = lane_count, divide_up(runs.length, lane_count), runs.run_count, image_count
            domain = hl.RDom([(0, extent) for extent in extents])
            address = runs.start + domain.x + domain.y * lane_count + domain.z * runs.step
            func[address + domain.w * layout.strides[Axis.IMAGES], TILE_INDEX] = hl.Tuple(zeros)
            update = _get_last_update(func).vectorize(domain.x)
            loop, extent = (domain.y, extents[1]) if extents[1] > 1 else (domain.z, extents[2])
            update.unroll(loop, max(count for count in range(1, 9) if extent % count == 0))

    def _list_loop_nests(self, stage: Stage, schedule: StageSchedule) -> list[LoopNest]:
        channels = stage.shape[0]
        extents, group_count = (self._tile, *stage.loop_shape), channels // stage.group_size
        whole = LoopNest(schedule.axis, schedule.width, schedule.block, extents, 0, group_count, stage.phase_count)
        if stage.core and stage.core.kind is NodeKind.CONCAT:
            lengths = [self._tensors[name].shape[0] for name in stage.core.inputs]
        elif has_remainder_loop(stage, schedule.axis):
            remainder = channels % schedule.block[Axis.CHANNELS]
            lengths = [channels - remainder, remainder]
        else:
            return [whole]
        nests, start = [], 0
        for length in filter(None, lengths):
            is_vector_axis = schedule.axis is Axis.CHANNELS
            width = min(schedule.width, 1 << (length.bit_length() - 1)) if is_vector_axis else schedule.width
            count = min(schedule.block[Axis.CHANNELS], divide_up(length, width if is_vector_axis else 1))
            block, extents = (whole.block[0], count, *whole.block[2:]), (self._tile, length, *stage.shape[1:])
            nests.append(replace(whole, width=width, block=block, extents=extents, first_channel=start))
            start += length
        return nests

    def _choose_loop_order(self, stage: Stage, schedule: StageSchedule) -> list[Axis]:
        """Return the axes, innermost first, such that the larger of the weights and the input is read only once."""
        if stage.core and stage.is_conv and not stage.is_depthwise:
            if stage.weight.size > self._tile * prod(self._tensors[stage.core.input].shape):
                return [Axis.COLUMNS, Axis.ROWS, Axis.IMAGES, Axis.CHANNELS]
        elif schedule.axis is not Axis.COLUMNS:
            return [Axis.CHANNELS, Axis.COLUMNS, Axis.ROWS, Axis.IMAGES]
        return [Axis.COLUMNS, Axis.CHANNELS, Axis.ROWS, Axis.IMAGES]

    def _schedule_loops(
        self, update: Any, schedule: StageSchedule, nest: LoopNest, indices: LoopIndices, order: Sequence[Axis]
    ) -> None:
        update.unroll(indices.element)
        if nest.width > 1:
            update.vectorize(indices.lane)
        divisible_axes = [axis for axis in order if nest.block_counts[axis] > 1]
        if self._split_stages and schedule.cycles >= SPLIT_STAGE_MIN_CYCLES and divisible_axes:
            update.parallel(indices[2 + divisible_axes[-1]])

    def _load(self, name: str, position: Sequence[Expr]) -> Expr:
        if (value := self._graph.get_constant(name)) is None:
            return self._tensors[name].load_position(position)
        shape = value.shape[1:]
        constant = StoredTensor(shape, Layout.from_dense_shape(shape), lambda address: look_up_value(value, address))
        return constant.load_position([hl.i32(0), *position[1:]])

    def _compute_core(self, node: Node, shape: Shape, position: Sequence[Expr]) -> Expr:
        source = self._tensors[node.input]
        if node.kind is NodeKind.MAX_POOL:
            return _compute_max_pool(node, source, shape, position)
        if get_primitive_name(node) == CHANNEL_MAX:
            channels = hl.RDom([(0, source.shape[0])])
            return hl.maximum(channels, source.load_position([position[0], channels.x, *position[2:]]))
        return _rearrange_elements(node, source, shape, position)


def _to_bits(value: Expr) -> Expr:
    return hl.reinterpret(_STORAGE_TYPE, value)


def _from_bits(bits: Expr) -> Expr:
    return hl.reinterpret(hl.Float(32), bits)


def _get_last_update(func: Any) -> Any:
    """Return the schedule of the newest definition. Overlapping blocks write equal values, so no race can matter."""
    return func.update(func.num_update_definitions() - 1).allow_race_conditions().never_partition_all()


def _apply_winograd_transform(
    stage: Stage, source: StoredTensor, loop_position: Sequence[Expr], phase: Expr
) -> tuple[list[Expr], Expr]:
    """Return the position and the value of one of the results that the transform computes at `loop_position`."""
    assert stage.core and stage.transform_axis
    axis, channel_count = stage.transform_axis, stage.loop_shape[0]

    def move(position: Sequence[Expr], moved_axis: int, scale: int, offset: Expr) -> list[Expr]:
        return [index * scale + offset if other == moved_axis else index for other, index in enumerate(position)]

    def load(position: Sequence[Expr]) -> Expr:
        return source.load_element(source.layout.compute_address(position))

    if stage.phase_axis is Axis.CHANNELS:
        pad = stage.core.filter.pads[axis - Axis.ROWS]
        inputs = [load(move(loop_position, axis, OUTPUT_COUNT, point - pad)) for point in range(POINT_COUNT)]
        return move(loop_position, Axis.CHANNELS, 1, phase * channel_count), hl.mux(phase, transform_inputs(inputs))
    other_axis = Axis.ROWS + Axis.COLUMNS - axis
    window, other_window = stage.pool[axis - Axis.ROWS], stage.pool[other_axis - Axis.ROWS]
    runs = []
    for offset in range(other_window):
        start = move(loop_position, other_axis, other_window, offset)
        products = [load(move(start, Axis.CHANNELS, 1, point * channel_count)) for point in range(POINT_COUNT)]
        runs.append(transform_outputs(products))
    results = [
        reduce(hl.max, (value for run in runs for value in run[first : first + window]))
        for first in range(0, OUTPUT_COUNT, window)
    ]
    return move(loop_position, axis, stage.phase_count, phase), hl.mux(phase, results) if results[1:] else results[0]


def _compute_max_pool(node: Node, source: StoredTensor, shape: Shape, position: Sequence[Expr]) -> Expr:
    """A coordinate in the padding is clamped, which repeats an element of the same window."""
    kernel, strides, pads = (node.get_attribute(name) for name in ("kernel_shape", "strides", "pads"))
    coordinates = []
    for axis, extent in enumerate(source.shape[1:]):
        indices = [position[2 + axis] * strides[axis] + tap - pads[axis] for tap in range(kernel[axis])]
        is_inside = not pads[axis] and (shape[1 + axis] - 1) * strides[axis] + kernel[axis] <= extent
        coordinates.append(indices if is_inside else [hl.clamp(index, 0, extent - 1) for index in indices])
    values = [source.load_position([*position[:2], row, column]) for row in coordinates[0] for column in coordinates[1]]
    return reduce(hl.max, values)


def _rearrange_elements(node: Node, source: StoredTensor, shape: Shape, position: Sequence[Expr]) -> Expr:
    """Compute the source address with a stride per axis where possible, and otherwise with tables."""
    addresses = source.layout.compute_address([0, *np.unravel_index(node.index, source.shape)]).reshape(shape)
    origin = int(addresses[0, 0, 0])
    offsets = [addresses[:, 0, 0] - origin, addresses[0, :, 0] - origin, addresses[0, 0, :] - origin]

    def look_up_offset(table: Any, index: Expr) -> Expr:
        return hl.unsafe_promise_clamped(create_table(table, np.int32)[index], int(table.min()), int(table.max()))

    address = position[0] * source.layout.strides[Axis.IMAGES]
    if not np.array_equal(sum(np.ix_(*offsets)) + origin, addresses):
        index = Layout.from_dense_shape(shape).compute_address([0, *position[1:]])
        return source.load_element(address + look_up_offset(addresses, index))
    for table, index in zip(offsets, position[1:], strict=True):
        stride = int(table[:2][-1])
        is_strided = np.array_equal(table, np.arange(len(table)) * stride)
        address += index * stride if is_strided else look_up_offset(table, index)
    return source.load_element(address + origin)
