"""Fuse two consecutive linear layers if the estimated cost decreases."""

import numpy as np

from exporters.rewrites.cost import estimate_conv_cost, estimate_dense_cost
from exporters.rewrites.filters import Filter, Pair
from exporters.rewrites.graph import Graph, NodeKind, create_conv


def fuse_linear(graph: Graph, block_size: int, affine_only: bool = False) -> bool:
    changed = False
    use_counts = graph.count_uses()
    for second in graph.list_nodes(NodeKind.CONV):
        while (first := graph.get_producer(second.input, NodeKind.CONV)) and use_counts[first.output] == 1:
            sizes = graph.shapes[first.output][2:], graph.shapes[second.output][2:]
            has_affine_layer = first.filter.is_affine or second.filter.is_affine
            if not _can_compose(first.filter, second.filter):
                break
            if not has_affine_layer and (
                affine_only or not _is_fusion_cheaper(first.filter, second.filter, *sizes, block_size)
            ):
                break
            graph.define(create_conv(first.input, _compose_filters(first.filter, second.filter)), second.output)
            second, changed = graph.producers[second.output], True
    return changed


def _can_compose(first: Filter, second: Filter) -> bool:
    """Return True if the filters compose exactly. If `second` pads, `first` must map a zero border to zeros."""
    padded_axes = [axis for axis in (0, 1) if any(second.pads[axis::2])]
    if padded_axes and (first.bias.any() or not all(map(first.preserves_axis, padded_axes))):
        return False
    return first.is_affine or second.is_affine or first.dilations == second.dilations == (1, 1)


def _compute_fused_kernel(first: Filter, second: Filter) -> Pair:
    return tuple(first.kernel[axis] + (second.kernel[axis] - 1) * first.strides[axis] for axis in (0, 1))


def _is_fusion_cheaper(
    first: Filter, second: Filter, intermediate_size: Pair, output_size: Pair, block_size: int
) -> bool:
    if first.depthwise and second.depthwise:
        fused_cost = estimate_conv_cost(_compose_filters(first, second), output_size, block_size)
    else:
        padded = any(first.pads[1::2] + second.pads[1::2])
        fused_cost = estimate_dense_cost(
            first.inputs, second.outputs, _compute_fused_kernel(first, second), output_size, block_size, padded
        )
    return fused_cost < estimate_conv_cost(first, intermediate_size, block_size) + estimate_conv_cost(
        second, output_size, block_size
    )


def _compose_filters(first: Filter, second: Filter) -> Filter:
    depthwise = first.depthwise and second.depthwise
    weight = np.zeros((second.outputs, 1 if depthwise else first.inputs, *_compute_fused_kernel(first, second)))
    for row, column in np.ndindex(*second.kernel):
        tap = second.weight[:, :, row, column]
        top, left = row * first.strides[0], column * first.strides[1]
        window = weight[:, :, top : top + first.kernel[0], left : left + first.kernel[1]]
        if second.depthwise:
            window += tap[:, :, None, None] * first.weight
        elif first.depthwise:
            window += tap[:, :, None, None] * first.weight[:, 0]
        else:
            window += np.tensordot(tap, first.weight, 1)
    gains = second.weight.sum((2, 3))
    bias = second.bias + (gains[:, 0] * first.bias if second.depthwise else gains @ first.bias)
    strides = tuple(a * b for a, b in zip(first.strides, second.strides, strict=True))
    pads = tuple(a + b for a, b in zip(first.pads, second.pads, strict=True))
    return Filter(weight, bias, depthwise, strides, pads, second.dilations if first.is_affine else first.dilations)
