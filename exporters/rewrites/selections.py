"""Absorb channel shuffles, slices and repeats into the weights of the convolutions that read them."""

from dataclasses import replace

import numpy as np

from exporters.rewrites.cost import estimate_conv_cost
from exporters.rewrites.filters import Filter
from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv, create_node, create_selection

# Up to this width, a 1x1 convolution selects channels faster than leaving the blocked layout.
MAX_SELECTION_CONV_CHANNELS = 128


def resolve_selection(graph: Graph, name: str) -> tuple[str, tuple[int, ...]]:
    """Return the tensor that `name` is selected from, and the indices of the selected channels."""
    index = tuple(range(graph.shapes[name][1]))
    while node := graph.get_producer(name, NodeKind.SELECT):
        name, index = node.input, tuple(node.index[channel] for channel in index)
    return name, index


def define_selection(graph: Graph, source: str, index: tuple[int, ...]) -> str:
    return source if index == tuple(range(graph.shapes[source][1])) else graph.define(create_selection(source, index))


def widen_conv_to_source(graph: Graph, node: Node) -> Node:
    """Return a convolution equivalent to `node` that reads the whole tensor from which its input is selected."""
    source, index = resolve_selection(graph, node.input)
    weight = np.zeros((node.filter.outputs, graph.shapes[source][1], *node.filter.kernel))
    np.add.at(weight.swapaxes(0, 1), list(index), node.filter.weight.swapaxes(0, 1))
    return create_conv(source, replace(node.filter, weight=weight))


def join_selections(graph: Graph) -> bool:
    """Replace a concatenation of selections with one selection from the concatenation of their distinct sources."""
    changed = False
    for node in graph.list_nodes(NodeKind.CONCAT):
        selections = [resolve_selection(graph, name) for name in node.inputs]
        sources = tuple(dict.fromkeys(source for source, _ in selections))
        widths = [graph.shapes[source][1] for source in sources]
        if sources == node.inputs or (len(sources) > 1 and sum(widths) > graph.shapes[node.output][1]):
            continue
        channel_offsets = dict(zip(sources, np.cumsum([0, *widths]), strict=False))
        concatenated = sources[0] if len(sources) == 1 else graph.define(replace(node, inputs=sources))
        graph.define(
            create_selection(
                concatenated, [channel_offsets[source] + channel for source, index in selections for channel in index]
            ),
            node.output,
        )
        changed = True
    return changed


def absorb_selections(graph: Graph, block_size: int) -> bool:
    changed = join_selections(graph)
    for node in graph.list_nodes(NodeKind.CONV, NodeKind.UNARY, NodeKind.MAX_POOL, NodeKind.MEAN):
        if graph.get_producer(node.input, NodeKind.SELECT):
            changed |= (
                _defer_shuffle(graph, node) if node.is_per_channel else _absorb_into_conv(graph, node, block_size)
            )
    for node in graph.list_nodes(NodeKind.SELECT, NodeKind.CONCAT):
        changed |= _convert_to_convolutions(graph, node, block_size)
    return changed


def _defer_shuffle(graph: Graph, node: Node) -> bool:
    """Move a shuffle after the per-channel `node`, towards a convolution that can absorb it."""
    source, index = resolve_selection(graph, node.input)
    if sorted(index) != list(range(graph.shapes[source][1])):
        return False
    moved = replace(node, inputs=(source,))
    if node.kind is NodeKind.CONV:
        inverse_index = np.argsort(index)
        moved = create_conv(
            source, replace(node.filter, weight=node.filter.weight[inverse_index], bias=node.filter.bias[inverse_index])
        )
    graph.define(create_selection(graph.define_with_size_of(moved, node.output), index), node.output)
    return True


def _absorb_into_conv(graph: Graph, node: Node, block_size: int) -> bool:
    absorbed = widen_conv_to_source(graph, node)
    size = graph.shapes[node.output][2:]
    selection_filter = Filter.from_matrix(np.ones((node.filter.inputs, absorbed.filter.inputs)))
    separate_cost = estimate_conv_cost(node.filter, size, block_size) + estimate_conv_cost(
        selection_filter, graph.shapes[node.input][2:], block_size
    )
    if estimate_conv_cost(absorbed.filter, size, block_size) > separate_cost:
        return False
    graph.define(absorbed, node.output)
    return True


def _convert_to_convolutions(graph: Graph, node: Node, block_size: int) -> bool:
    """Replace a SELECT or CONCAT `node` with 1x1 convolutions, to avoid a layout change.

    A concatenation of whole blocks needs no layout change and is kept.
    """
    channels = graph.shapes[node.output][1]
    if node.kind is NodeKind.SELECT:
        source, index = resolve_selection(graph, node.output)
        width = graph.shapes[source][1]
        if index == tuple(range(width)):
            graph.define(
                graph.producers[source] if _can_rename(graph, source) else create_selection(source, index), node.output
            )
            return False
        if max(width, channels) > MAX_SELECTION_CONV_CHANNELS:
            return False
        graph.define(create_conv(source, Filter.from_matrix(np.eye(width)[list(index)])), node.output)
        return True
    widths = [graph.shapes[name][1] for name in node.inputs]
    if channels > MAX_SELECTION_CONV_CHANNELS or not any(width % block_size for width in widths):
        return False
    placement_matrices = np.split(np.eye(channels), np.cumsum(widths)[:-1], axis=1)
    total, *remaining_terms = (
        graph.define(create_conv(name, Filter.from_matrix(matrix)))
        for name, matrix in zip(node.inputs, placement_matrices, strict=True)
    )
    for term in remaining_terms:
        total = graph.define(create_node(NodeKind.BINARY, "Add", total, term))
    graph.define(graph.producers[total], node.output)
    return True


def _can_rename(graph: Graph, name: str) -> bool:
    return (
        name in graph.producers and graph.producers[name].kind is not NodeKind.OPAQUE and graph.count_uses()[name] == 1
    )
