"""Fold neighboring pixels into channels, to fill the channel blocks that a narrow layer underuses.

A tensor with the fold (r, c) stores every r x c patch as one pixel with r * c times the channels. A convolution between
two such tensors is still a convolution, so the fold can change between stages without moving data.
"""

from dataclasses import dataclass, replace
from itertools import product
from math import prod

import numpy as np

from exporters.graph.shapes import Shape
from exporters.rewrites.cost import estimate_dense_cost, estimate_depthwise_cost, round_up_to_block
from exporters.rewrites.filters import Filter, Pair
from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv
from exporters.rewrites.padding import find_coupled_tensors, find_fixed_layout_tensors

UNFOLDED = (1, 1)
BEAM_WIDTH = 24  # partial plans kept while choosing folds
FoldPlan = dict[Shape, Pair]  # tensors of one shape share a fold, so that they can still be added


@dataclass(frozen=True)
class FoldedAxis:
    """The geometry of a convolution along one axis, in units of patches."""

    stride: int
    kernel: int
    start_padding: int
    end_padding: int


def fold_pixels(graph: Graph, block_size: int, fold_columns: bool) -> bool:
    """Fold rows, and also columns if `fold_columns` is True. Rows are preferred: kernels are fastest on long rows."""
    if not graph.has_static_shape:
        return False
    broadcasts = [
        node for node in graph.list_nodes(NodeKind.BINARY) if len({graph.shapes[name] for name in node.inputs}) > 1
    ]
    fixed_layout = find_fixed_layout_tensors(graph) | find_coupled_tensors(
        graph, (node.input for node in graph.list_nodes(NodeKind.MAX_POOL) + broadcasts)
    )
    nodes = graph.list_nodes(NodeKind.CONV, NodeKind.UNARY, NodeKind.BINARY, NodeKind.MEAN)
    foldable = {node.output: graph.shapes[node.output] for node in nodes if node.output not in fixed_layout}
    plan = _search_folds(graph, foldable, block_size, fold_columns)
    folds = {name: plan[shape] for name, shape in foldable.items() if plan[shape] != UNFOLDED}
    shapes = dict(graph.shapes)
    for node in nodes:
        input_fold, output_fold = folds.get(node.input, UNFOLDED), folds.get(node.output, UNFOLDED)
        if input_fold == output_fold == UNFOLDED:
            continue
        if node.kind is NodeKind.MEAN:
            patch_mean = np.tile(np.eye(shapes[node.input][1]), prod(input_fold)) / prod(input_fold)
            graph.define(create_conv(graph.define(node), Filter.from_matrix(patch_mean)), node.output)
        elif node.kind is NodeKind.CONV:
            axes = _compute_folded_axes(node.filter, shapes[node.input][2:], input_fold, output_fold)
            graph.define(create_conv(node.input, _fold_filter(node.filter, axes, input_fold, output_fold)), node.output)
        else:
            graph.define(node, node.output)
    return bool(folds)


def _search_folds(graph: Graph, foldable: dict[str, Shape], block_size: int, fold_columns: bool) -> FoldPlan:
    """Select a fold per shape by beam search. A convolution's cost is added once both of its folds are selected."""
    order = {shape: index for index, shape in enumerate(dict.fromkeys(foldable.values()))}
    nodes_by_shape: dict[Shape, list[Node]] = {shape: [] for shape in order}
    for node in graph.list_nodes(NodeKind.CONV):
        if endpoint_shapes := [foldable[name] for name in (node.input, node.output) if name in foldable]:
            nodes_by_shape[max(endpoint_shapes, key=order.__getitem__)].append(node)

    def estimate_node_cost(node: Node, plan: FoldPlan) -> float:
        input_fold, output_fold = (
            plan[foldable[name]] if name in foldable else UNFOLDED for name in (node.input, node.output)
        )
        return _estimate_folded_cost(
            node.filter, graph.shapes[node.input][2:], input_fold, output_fold, block_size, node.input in foldable
        )

    beam: list[tuple[float, FoldPlan]] = [(0, {})]
    for shape, nodes in nodes_by_shape.items():
        plans = [
            (total_cost, plan | {shape: fold})
            for total_cost, plan in beam
            for fold in _list_folds(shape, block_size, fold_columns)
        ]
        unfolded, *alternatives = [
            (total_cost + sum(estimate_node_cost(node, plan) for node in nodes), plan) for total_cost, plan in plans
        ]
        # The unfolded plan is always valid.
        beam = [unfolded, *sorted(alternatives, key=lambda entry: entry[0])[:BEAM_WIDTH]]
    return min(beam, key=lambda entry: entry[0])[1]


def _list_folds(shape: Shape, block_size: int, fold_columns: bool) -> list[Pair]:
    """Return the candidate folds for `shape`, starting with UNFOLDED."""
    _, channels, height, width = shape
    sizes = range(1, max(1, 2 * block_size // channels) + 1)
    folds = product((size for size in sizes if height % size == 0), (size for size in sizes if width % size == 0))
    return [fold for fold in folds if prod(fold) in sizes and (fold_columns or fold[1] == 1)]


def _estimate_folded_cost(
    conv_filter: Filter, size: Pair, input_fold: Pair, output_fold: Pair, block_size: int, blocked: bool
) -> float:
    axes = _compute_folded_axes(conv_filter, size, input_fold, output_fold)
    if not axes:
        return float("inf")
    kernel = conv_filter.kernel if input_fold == output_fold == UNFOLDED else tuple(axis.kernel for axis in axes)
    patches = tuple(
        pixel_count // fold
        for pixel_count, fold in zip(conv_filter.compute_output_size(size), output_fold, strict=True)
    )
    input_channels, output_channels = conv_filter.inputs * prod(input_fold), conv_filter.outputs * prod(output_fold)
    if _is_depthwise_after_fold(conv_filter, input_fold, output_fold):
        return estimate_depthwise_cost(output_channels, kernel, patches, block_size)
    input_channels = round_up_to_block(input_channels, block_size) if blocked else input_channels
    return estimate_dense_cost(
        input_channels, output_channels, kernel, patches, block_size, bool(axes[1].start_padding or axes[1].end_padding)
    )


def _is_depthwise_after_fold(conv_filter: Filter, input_fold: Pair, output_fold: Pair) -> bool:
    return (
        conv_filter.depthwise
        and input_fold == output_fold
        and all(input_fold[axis] == 1 or conv_filter.preserves_axis(axis) for axis in (0, 1))
    )


def _compute_input_offset(conv_filter: Filter, axis: int, index: int, tap: int) -> int:
    """Return the input pixel that kernel element `tap` reads for pixel `index` of the first output patch."""
    return index * conv_filter.strides[axis] + tap * conv_filter.dilations[axis] - conv_filter.pads[axis]


def _compute_folded_axes(conv_filter: Filter, size: Pair, input_fold: Pair, output_fold: Pair) -> list[FoldedAxis]:
    """Return the folded geometry per axis, or an empty list if the stride is not a whole number of input patches."""
    axes = []
    for axis, pixel_count in enumerate(conv_filter.compute_output_size(size)):
        stride, remainder = divmod(output_fold[axis] * conv_filter.strides[axis], input_fold[axis])
        if remainder:
            return []
        first = _compute_input_offset(conv_filter, axis, 0, 0) // input_fold[axis]
        last = (
            _compute_input_offset(conv_filter, axis, output_fold[axis] - 1, conv_filter.kernel[axis] - 1)
            // input_fold[axis]
        )
        end_padding = (pixel_count // output_fold[axis] - 1) * stride + last + 1 - size[axis] // input_fold[axis]
        if end_padding <= -stride:  # unread trailing input would add an output patch, so extend the kernel with zeros
            last -= end_padding
        axes.append(FoldedAxis(stride, last - first + 1, -first, max(end_padding, 0)))
    return axes


def _fold_filter(conv_filter: Filter, axes: list[FoldedAxis], input_fold: Pair, output_fold: Pair) -> Filter:
    rows, columns = axes
    bias = np.tile(conv_filter.bias, prod(output_fold))
    if _is_depthwise_after_fold(conv_filter, input_fold, output_fold):
        return replace(conv_filter, weight=np.tile(conv_filter.weight, (prod(output_fold), 1, 1, 1)), bias=bias)
    dense = conv_filter.to_dense().weight
    weight = np.zeros((*output_fold, conv_filter.outputs, *input_fold, conv_filter.inputs, rows.kernel, columns.kernel))
    for row, column, kernel_row, kernel_column in np.ndindex(*output_fold, *conv_filter.kernel):
        top, y = divmod(_compute_input_offset(conv_filter, 0, row, kernel_row), input_fold[0])
        left, x = divmod(_compute_input_offset(conv_filter, 1, column, kernel_column), input_fold[1])
        weight[row, column, :, y, x, :, top + rows.start_padding, left + columns.start_padding] = dense[
            :, :, kernel_row, kernel_column
        ]
    weight = weight.reshape(len(bias), -1, rows.kernel, columns.kernel)
    pads = rows.start_padding, columns.start_padding, rows.end_padding, columns.end_padding
    return Filter(weight, bias, False, (rows.stride, columns.stride), pads)
