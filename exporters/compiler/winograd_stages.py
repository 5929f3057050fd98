"""Winograd's F(4, 3) along one axis: four outputs of a three-tap filter take six multiplications instead of twelve.

A convolution becomes three stages. The first transforms each run of six inputs into six groups of channels, the second
is a grouped convolution, and the third combines the groups into four outputs and applies the original epilogue.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from exporters.compiler.layout import Axis
from exporters.compiler.operators import create_primitive
from exporters.compiler.stages import Stage
from exporters.graph.shapes import Shape
from exporters.rewrites.filters import Filter

INPUT_TRANSFORM = "WinogradInput"
OUTPUT_TRANSFORM = "WinogradOutput"
OUTPUT_COUNT = 4
POINT_COUNT = 6  # the interpolation points are 0, 1, -1, 2, -2 and infinity
_WEIGHT_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_MIN_CHANNEL_OPTIONS = (8, 16, 32)


def transform_inputs(d: Sequence[Any]) -> list[Any]:
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    even_difference, odd_difference = d[4] - d[2], d[3] - d[1]
    return [
        4 * (d[0] - d[2]) + even_difference,
        even + odd,
        even - odd,
        even_difference + 2 * odd_difference,
        even_difference - 2 * odd_difference,
        d[5] - d[3] - 4 * odd_difference,
    ]


def transform_outputs(m: Sequence[Any]) -> list[Any]:
    sum1, difference1, sum2, difference2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + sum1 + sum2, difference1 + 2 * difference2, sum1 + 4 * sum2, difference1 + 8 * difference2 + m[5]]


def list_stage_variants(stages: Sequence[Stage]) -> Iterator[list[Stage]]:
    """Yield `stages`, then the distinct variants that transform all convolutions above some width."""
    choices: dict[tuple[Axis | None, ...], None] = {(None,) * len(stages): None}
    for min_channels, min_row_channels in product(_MIN_CHANNEL_OPTIONS, (*_MIN_CHANNEL_OPTIONS, np.inf)):
        if min_row_channels >= min_channels:
            limits = {Axis.ROWS: min_channels, Axis.COLUMNS: min_row_channels}
            axes = (
                next((axis for axis in limits if _can_transform(stage, axis, limits[axis])), None) for stage in stages
            )
            choices[tuple(axes)] = None
    transformed = {
        pair: _transform_stage(pair[0], pair[1]) for choice in choices for pair in zip(stages, choice, strict=True)
    }
    for choice in choices:
        yield [part for pair in zip(stages, choice, strict=True) for part in transformed[pair]]


def _can_transform(stage: Stage, axis: Axis, min_channels: float) -> bool:
    if not stage.core or not stage.is_conv or min(stage.weight.shape[1:3]) < min_channels:
        return False
    conv_filter, index = stage.core.filter, axis - Axis.ROWS
    geometry = conv_filter.kernel[index], conv_filter.strides[index], conv_filter.dilations[index]
    has_whole_runs = stage.shape[1 + index] * stage.pool[index] % OUTPUT_COUNT == 0
    return geometry == (3, 1, 1) and has_whole_runs and OUTPUT_COUNT % stage.pool[index] == 0


def _transform_stage(stage: Stage, axis: Axis | None) -> list[Stage]:
    if axis is None:
        return [stage]
    assert stage.core
    conv, index = stage.core, axis - Axis.ROWS
    run_count = stage.shape[1 + index] * stage.pool[index] // OUTPUT_COUNT

    def shorten_axis(channels: int, size: Shape) -> Shape:
        return (POINT_COUNT * channels, *(run_count if other == index else size[other] for other in (0, 1)))

    axis_pads = tuple(pad * (side % 2 == index) for side, pad in enumerate(conv.filter.pads))
    other_pads = tuple(pad * (side % 2 != index) for side, pad in enumerate(conv.filter.pads))
    points_name, products_name = (conv.output + "\0" + suffix for suffix in ("points", "products"))
    first_core = replace(
        create_primitive(INPUT_TRANSFORM, conv.input),
        outputs=(points_name,),
        filter=replace(conv.filter, pads=axis_pads),
    )
    first = Stage(shorten_axis(stage.source_shape[0], stage.source_shape[1:]), first_core, outputs=[points_name])
    first.phase_axis, first.phase_count, first.transform_axis = Axis.CHANNELS, POINT_COUNT, axis

    weight = np.expand_dims(np.tensordot(_WEIGHT_TRANSFORM, stage.weight, (1, 3 + index)), 4 + index)
    bias = np.outer(np.arange(POINT_COUNT) == 1, conv.filter.bias).ravel()  # every output includes point 1 once
    product_filter = Filter(
        weight.reshape(-1, *weight.shape[3:]), bias, False, conv.filter.strides, other_pads, conv.filter.dilations
    )
    second_core = replace(conv, inputs=(points_name,), outputs=(products_name,), filter=product_filter)
    unpooled_size = tuple(extent * window for extent, window in zip(stage.shape[1:], stage.pool, strict=True))
    second = Stage(shorten_axis(stage.shape[0], unpooled_size), second_core, outputs=[products_name])
    second.weight, second.source_shape = weight.reshape(-1, *weight.shape[2:]), first.shape

    third = replace(stage, core=replace(create_primitive(OUTPUT_TRANSFORM, products_name), outputs=conv.outputs))
    third.phase_axis, third.phase_count, third.transform_axis = axis, OUTPUT_COUNT // stage.pool[index], axis
    return [first, second, third]
