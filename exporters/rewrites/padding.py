"""Pad channel counts to a multiple of the block size, so that tensors stay in the blocked layout between layers."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from exporters.rewrites.cost import round_up_to_block
from exporters.rewrites.filters import Filter
from exporters.rewrites.graph import Graph, NodeKind, create_conv, create_node


def find_coupled_tensors(graph: Graph, names: Iterable[str]) -> set[str]:
    """Return `names` and every tensor that per-channel nodes constrain to the same channel layout."""
    neighbours: dict[str, list[str]] = {}
    for node in graph.list_nodes():
        if node.is_per_channel and node.kind is not NodeKind.MEAN:
            for name in node.inputs + node.outputs:
                neighbours.setdefault(name, []).extend(node.inputs + node.outputs)
    coupled, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in coupled:
            coupled.add(name)
            pending.extend(neighbours.get(name, ()))
    return coupled


def find_fixed_layout_tensors(graph: Graph) -> set[str]:
    """Return the tensors whose layout must not change, because the caller or an unmodified node uses them."""
    names = [*graph.outputs, *(name for name in graph.shapes if name not in graph.producers)]
    for node in graph.list_nodes(NodeKind.OPAQUE, NodeKind.SELECT, NodeKind.CONCAT):
        names += [*node.dependencies, *node.outputs]
    return find_coupled_tensors(graph, names)


def pad_channels(graph: Graph, block_size: int) -> bool:
    """Pad channels to a multiple of `block_size`. Added channels are finite, and are read with zero weights."""
    fixed_layout = find_fixed_layout_tensors(graph)
    nodes = graph.list_nodes(NodeKind.CONV, NodeKind.UNARY, NodeKind.BINARY, NodeKind.MAX_POOL, NodeKind.MEAN)
    changed = False
    for node in nodes:
        channels, input_channels = graph.shapes[node.output][1], graph.shapes[node.input][1]
        output_channels = channels if node.output in fixed_layout else round_up_to_block(channels, block_size)
        changed |= output_channels != channels
        if node.kind is NodeKind.MEAN and input_channels != output_channels:
            mean = graph.define(create_node(NodeKind.MEAN, "GlobalAveragePool", node.input))
            node = replace(
                create_conv(mean, Filter.from_matrix(np.eye(output_channels, input_channels))), outputs=node.outputs
            )
        elif node.kind is NodeKind.CONV and (input_channels, output_channels) != (node.filter.inputs, channels):
            conv_filter = node.filter
            pad_widths = (
                (0, output_channels - channels),
                (0, 0 if conv_filter.depthwise else input_channels - conv_filter.inputs),
                (0, 0),
                (0, 0),
            )
            conv_filter = replace(
                conv_filter, weight=np.pad(conv_filter.weight, pad_widths), bias=np.pad(conv_filter.bias, pad_widths[0])
            )
            node = replace(node, filter=conv_filter)
        graph.define(node, node.output)
    return changed
