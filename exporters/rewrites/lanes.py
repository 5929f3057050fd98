"""Split narrow layers into one tensor (plane) per channel, whose channel axis holds a block of images.

A convolution then becomes a sum of depthwise convolutions, which use every vector lane and have no zero weights.
"""

from dataclasses import replace

import numpy as np

from exporters.rewrites.filters import Filter
from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv, create_node


def spread_images(graph: Graph, max_channels: int, block_size: int, batch_size: int) -> bool:
    """Rewrite the layers that have at most `max_channels` channels. Return True if the graph changed."""
    nodes = [
        node
        for node in graph.list_nodes(NodeKind.CONV, NodeKind.UNARY, NodeKind.BINARY, NodeKind.MAX_POOL)
        if _is_eligible(graph, node, max_channels, batch_size)
    ]
    if (
        batch_size % block_size
        or not graph.has_static_shape
        or not any(node.kind is NodeKind.CONV and not node.filter.depthwise for node in nodes)
    ):
        return False
    use_counts = graph.count_uses()
    convolutions = {node.output: node for node in nodes if node.kind is NodeKind.CONV and use_counts[node.output] == 1}
    planes: dict[str, list[str]] = {}
    for node in nodes:
        planes |= {name: _split_planes(graph, name, block_size) for name in node.inputs if name not in planes}
        inputs = [planes[name] for name in node.inputs]
        if node.kind is NodeKind.CONV:
            planes[node.output] = _convolve_planes(graph, node.filter, inputs[0], None)
        elif node.op == "Add" and (index := _find_conv_operand(graph, node, convolutions)) is not None:
            layer = convolutions[node.inputs[index]]
            planes[node.output] = _convolve_planes(graph, layer.filter, planes[layer.input], inputs[1 - index])
        else:
            operand_groups = zip(*inputs, strict=True)
            planes[node.output] = [
                graph.define_with_size_of(replace(node, inputs=names), node.output) for names in operand_groups
            ]
        _join_planes(graph, planes[node.output], node.output)
    return True


def _is_eligible(graph: Graph, node: Node, max_channels: int, batch_size: int) -> bool:
    return all(
        graph.shapes[name][0] == batch_size and graph.shapes[name][1] <= max_channels
        for name in node.inputs + node.outputs
    )


def _find_conv_operand(graph: Graph, add: Node, convolutions: dict[str, Node]) -> int | None:
    """Return the index of an input of `add` that is a convolution, or None.

    That convolution can accumulate onto the other input, which saves a pass.
    """
    if len({graph.shapes[name] for name in add.inputs}) > 1:
        return None
    return next((index for index, name in enumerate(add.inputs) if name in convolutions), None)


def _convolve_planes(graph: Graph, conv_filter: Filter, planes: list[str], initial_sums: list[str] | None) -> list[str]:
    block_size = graph.shapes[planes[0]][1]
    output_planes = []
    for channel in range(conv_filter.outputs):
        total = initial_sums[channel] if initial_sums else None
        for index, plane in enumerate([planes[channel]] if conv_filter.depthwise else planes):
            weight = np.tile(conv_filter.weight[channel, index], (block_size, 1, 1, 1))
            bias = np.full(block_size, 0.0 if index else conv_filter.bias[channel])
            term = graph.define(create_conv(plane, replace(conv_filter, weight=weight, bias=bias, depthwise=True)))
            total = graph.define(create_node(NodeKind.BINARY, "Add", term, total)) if total else term
        output_planes.append(total or "")
    return output_planes


def _split_planes(graph: Graph, name: str, block_size: int) -> list[str]:
    batch_size, channels, *size = graph.shapes[name]
    group_count = batch_size // block_size
    grouped = graph.define_reshape(name, (group_count, block_size, channels, *size))
    gathers = (
        create_node(NodeKind.OPAQUE, "Gather", grouped, graph.add_constant(np.array(channel, np.int64)), axis=2)
        for channel in range(channels)
    )
    return [graph.define(gather, shape=(group_count, block_size, *size)) for gather in gathers]


def _join_planes(graph: Graph, planes: list[str], name: str) -> None:
    """Define `name` as the concatenation of `planes`. It is computed only if a node that was not rewritten reads it."""
    group_count, block_size, *size = graph.shapes[planes[0]]
    columns = [graph.define_reshape(plane, (group_count * block_size, 1, *size)) for plane in planes]
    graph.define(create_node(NodeKind.OPAQUE, "Concat", *columns, axis=1), name)
