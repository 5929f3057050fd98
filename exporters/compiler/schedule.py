"""Chooses the tile size, and each stage's vector axis and register block, from a model of their cost in cycles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod

from exporters.compiler.layout import Axis, divide_up
from exporters.compiler.stages import Stage
from exporters.compiler.targets import Target
from exporters.compiler.winograd_stages import OUTPUT_COUNT, POINT_COUNT, list_stage_variants
from exporters.graph.shapes import Shape
from exporters.rewrites.graph import NodeKind

CACHE_ELEMENTS = 100_000  # float32 values that stay in a small L2 cache
UNCACHED_ELEMENT_CYCLES = 0.3
FMA_LATENCY_CYCLES = 4
BLOCK_OVERHEAD_CYCLES = 8
WINOGRAD_TRANSFORM_CYCLES = 6
SPLIT_STAGE_MIN_CYCLES = 150_000  # a shorter stage ends before a sleeping thread can help


@dataclass(frozen=True)
class StageSchedule:
    stage: Stage
    axis: Axis  # the vector axis, which is also contiguous in the stage's outputs
    width: int  # lanes used
    block: Shape  # by Axis, the vectors or elements that one iteration computes
    cycles: float  # estimated, per tile


@dataclass(frozen=True)
class Schedule:
    tile: int  # images that pass through the network together
    stages: tuple[StageSchedule, ...]
    cycles: float  # estimated, per tile


def choose_schedule(stages: Sequence[Stage], target: Target, batch: int, core_count: int) -> Schedule:
    """Return the schedule with the lowest estimated time for `batch` images."""
    tiles = [tile for tile in (1, target.lane_count) if tile <= batch]
    return min(
        (schedule_tile(variant, target, tile) for variant in list_stage_variants(stages) for tile in tiles),
        key=lambda schedule: schedule.cycles * divide_up(batch, schedule.tile * core_count),
    )


def schedule_tile(stages: Sequence[Stage], target: Target, tile: int, axes: Sequence[Axis] = ()) -> Schedule:
    """Return the best schedule for `tile`. `axes` fixes the vector axis of each stage."""
    producers = {name: index for index, stage in enumerate(stages) for name in stage.outputs}
    sources = [[producers.get(name) for name in stage.inputs] for stage in stages]
    are_weights_cached = sum(stage.weight.size for stage in stages if stage.is_conv) < CACHE_ELEMENTS

    def apply_axes(choice: Sequence[Axis]) -> Schedule:
        results = []
        for index, axis in enumerate(choice):
            matches = tuple(axis is (Axis.COLUMNS if source is None else choice[source]) for source in sources[index])
            results.append(_schedule_stage(stages[index], target, tile, axis, matches, are_weights_cached))
        return Schedule(tile, tuple(results), sum(result.cycles for result in results))

    if axes:
        return apply_axes(axes)
    # Networks get deeper and smaller, so start from the best single change to channels, then improve stage by stage.
    options = [Axis.COLUMNS, Axis.CHANNELS, *([Axis.IMAGES] if tile > 1 else [])]
    count = len(stages)
    starts = ([first] * split + [Axis.CHANNELS] * (count - split) for first in options for split in range(count + 1))
    best = min(map(apply_axes, starts), key=lambda schedule: schedule.cycles)
    for index, axis in product([*range(count), *reversed(range(count))], options):
        choice = [stage.axis for stage in best.stages]
        choice[index] = axis
        best = min(best, apply_axes(choice), key=lambda schedule: schedule.cycles)
    return best


@lru_cache(maxsize=4096)
def _schedule_stage(
    stage: Stage, target: Target, tile: int, axis: Axis, matches: tuple[bool, ...], are_weights_cached: bool
) -> StageSchedule:
    return _StageCostModel(stage, target, tile, axis, matches, are_weights_cached).choose_block()


class _StageCostModel:
    """Estimates the cycles of one stage. `matches` tells, per input, whether `axis` is contiguous in it."""

    def __init__(
        self, stage: Stage, target: Target, tile: int, axis: Axis, matches: Sequence[bool], are_weights_cached: bool
    ) -> None:
        self._stage, self._target, self._axis = stage, target, axis
        self._extents = [tile, *stage.loop_shape]
        self._width = min(target.lane_count, 1 << (self._extents[axis].bit_length() - 1))
        self._extents[axis] = divide_up(self._extents[axis], self._width)
        self._group_count = stage.shape[0] // stage.group_size
        self._gather_loads = 2.0 * self._width
        loads = [1.0 if is_match else self._gather_loads for is_match in matches]
        core_input_count = len(matches) - len(stage.operands)
        self._core_loads = max(loads[:core_input_count], default=0.0)
        self._epilogue_cycles = sum(loads[core_input_count:]) / 2 + len(stage.epilogue) / 2 + len(stage.outputs)
        element_count = tile * prod(stage.shape) * len(stage.outputs)
        uncached_count = 2 * element_count if 3 * element_count > CACHE_ELEMENTS else 0
        if stage.is_conv and not are_weights_cached:
            uncached_count += stage.weight.size
        self._memory_cycles = uncached_count * UNCACHED_ELEMENT_CYCLES

    def choose_block(self) -> StageSchedule:
        stage = self._stage
        if stage.is_conv:
            cycles, block = min((self._estimate_conv(block), block) for block in self._list_blocks())
        elif stage.transform_axis:
            block = (1, 1, 1, 1)
            loads = self._count_strided_loads(OUTPUT_COUNT if stage.transform_axis is Axis.COLUMNS else stage.pool[1])
            run_count = prod(stage.pool) // stage.pool[stage.transform_axis - Axis.ROWS]
            transform_cycles = run_count * (POINT_COUNT * loads / 2 + WINOGRAD_TRANSFORM_CYCLES)
            cycles = prod(self._extents) * (transform_cycles + stage.phase_count * self._epilogue_cycles)
        else:
            unrolled = max(count for count in (1, 2, 3, 4) if self._extents[self._axis] % count == 0)
            block = tuple(unrolled if axis is self._axis else 1 for axis in Axis)
            cycles = prod(self._extents) * (self._count_copy_loads() / 2 + self._epilogue_cycles)
        return StageSchedule(stage, self._axis, self._width, block, cycles + self._memory_cycles)

    def _count_strided_loads(self, column_stride: int) -> float:
        if self._axis is not Axis.COLUMNS or column_stride == 1:
            return self._core_loads
        return max(self._core_loads, 4.0 if column_stride == 2 else self._gather_loads)

    def _count_copy_loads(self) -> float:
        core = self._stage.core
        if not core or core.kind is not NodeKind.MAX_POOL:
            return self._core_loads
        is_clamped = self._axis is Axis.COLUMNS and any(core.get_attribute("pads"))
        loads = self._gather_loads if is_clamped else self._count_strided_loads(core.get_attribute("strides")[1])
        return loads * int(prod(core.get_attribute("kernel_shape")))

    def _count_weight_vectors(self, channels: int) -> int:
        """NEON multiplies by one element of a vector, so a single load serves several channels."""
        is_packed = self._target.is_arm and self._axis is not Axis.CHANNELS
        return divide_up(channels, self._target.lane_count) if is_packed else channels

    def _list_blocks(self) -> Iterator[Shape]:
        register_count = self._target.register_count
        limits = zip(self._extents, (8, 12, 4, 8), strict=True)
        for block in product(*(range(1, min(limit) + 1) for limit in limits)):
            channels, sum_count = block[Axis.CHANNELS], prod(block) * prod(self._stage.pool)
            pixels, weights = sum_count // channels, self._count_weight_vectors(channels)
            if self._stage.is_depthwise:
                operand_count = 3
            else:
                operand_count = pixels + weights if self._target.is_arm else min(pixels, weights) + 1
            if prod(block) == 1 or sum_count + operand_count <= register_count:
                yield block

    def _estimate_conv(self, block: Shape) -> float:
        images, channels, rows, columns = self._extents
        whole_blocks, remainder = divmod(channels, block[Axis.CHANNELS])
        if not has_remainder_loop(self._stage, self._axis):
            whole_blocks, remainder = whole_blocks + bool(remainder), 0
        pixels = prod(block) // block[Axis.CHANNELS] * prod(self._stage.pool)
        cycles = whole_blocks * self._estimate_block(block[Axis.CHANNELS], pixels)
        cycles += self._estimate_block(remainder, pixels) if remainder else 0
        block_count = divide_up(images, block[0]) * divide_up(rows, block[2]) * divide_up(columns, block[3])
        # Among equal blocks, prefer the one whose pixels are adjacent.
        return cycles * block_count * self._group_count * (1 + 0.002 * block[0] + 0.001 * block[2])

    def _estimate_block(self, channels: int, pixels: int) -> float:
        stage, sum_count = self._stage, channels * pixels
        assert stage.core
        input_loads = self._count_strided_loads(stage.core.filter.strides[1] * stage.pool[1])
        if stage.is_depthwise:
            input_loads *= channels
        elif self._axis is Axis.CHANNELS:
            input_loads = 1  # a broadcast, from any layout
        loads = pixels * input_loads + self._count_weight_vectors(channels)
        if self._target.is_arm:  # an in-order core issues loads and multiplications one after the other
            tap_cycles = max(sum_count + loads + 2, FMA_LATENCY_CYCLES) / 2
        else:
            tap_cycles = max(sum_count / 2, loads / 2, FMA_LATENCY_CYCLES + 0.5) + 0.15 * loads
        epilogue_cycles = self._epilogue_cycles * sum_count / prod(stage.pool)
        return float(tap_cycles * prod(stage.weight.shape[2:]) + epilogue_cycles + BLOCK_OVERHEAD_CYCLES)


def has_remainder_loop(stage: Stage, axis: Axis) -> bool:
    """Return True if the channels after the last whole block get a loop of their own, not an overlapping block."""
    return stage.is_conv and axis is not Axis.CHANNELS and stage.group_size == stage.shape[0]
