"""Merge parallel branches that apply the same operation to the same tensor into one wider branch."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv, create_selection
from exporters.rewrites.selections import define_selection, join_selections, resolve_selection, widen_conv_to_source


def merge_siblings(graph: Graph) -> bool:
    """Merge until no siblings remain.

    A branch's output becomes a selection of the merged tensor, so its consumers can merge in the next iteration.
    """
    changed = False
    while True:
        sibling_groups = defaultdict(list)
        for node in graph.list_nodes(NodeKind.CONV, NodeKind.UNARY, NodeKind.BINARY, NodeKind.MAX_POOL, NodeKind.MEAN):
            sibling_groups[_compute_merge_key(graph, node)].append(node)
        mergeable = [siblings for siblings in sibling_groups.values() if len(siblings) > 1]
        if not mergeable and not join_selections(graph):
            return changed
        for siblings in mergeable:
            changed |= _merge_nodes(graph, siblings)


def _compute_merge_key(graph: Graph, node: Node) -> Hashable:
    sources = tuple(resolve_selection(graph, name)[0] for name in node.inputs)
    if node.is_per_channel and sources == node.inputs:
        return node  # merging would have to copy the whole input once for each sibling
    if node.kind is NodeKind.CONV:
        return sources, node.filter.depthwise, node.filter.geometry
    attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
    return (
        sources,
        node.op,
        attributes,
        tuple(np.asarray(graph.get_constant(name)).tobytes() for name in node.parameters),
    )


def _merge_nodes(graph: Graph, siblings: list[Node]) -> bool:
    # An earlier merge of this round changed their sources.
    if len({_compute_merge_key(graph, node) for node in siblings}) > 1:
        return False
    first = siblings[0]
    if first.is_per_channel:
        inputs = []
        for names in zip(*(node.inputs for node in siblings), strict=True):
            selections = [resolve_selection(graph, name) for name in names]
            inputs.append(define_selection(graph, selections[0][0], sum((index for _, index in selections), ())))
        merged, filters = replace(first, inputs=tuple(inputs)), [node.filter for node in siblings]
    else:
        widened = [widen_conv_to_source(graph, node) for node in siblings]
        merged, filters = widened[0], [node.filter for node in widened]
    if first.kind is NodeKind.CONV:
        weight, bias = (
            np.concatenate([sibling_filter.weight for sibling_filter in filters]),
            np.concatenate([sibling_filter.bias for sibling_filter in filters]),
        )
        merged = create_conv(merged.input, replace(merged.filter, weight=weight, bias=bias))
    name, start = graph.define_with_size_of(merged, first.output), 0
    for node in siblings:
        stop = start + graph.shapes[node.output][1]
        graph.define(create_selection(name, range(start, stop)), node.output)
        start = stop
    return True
