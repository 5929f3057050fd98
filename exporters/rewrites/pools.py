"""Move a max-pool before the preceding activation and normalization, so that they process fewer pixels."""

from dataclasses import replace

import numpy as np

from exporters.rewrites.filters import Filter
from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv

NONDECREASING_OPERATORS = ("Relu", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Clip", "Softplus")  # if alpha >= 0


def hoist_max_pools(graph: Graph) -> bool:
    changed = False
    use_counts = graph.count_uses()
    for pool in graph.list_nodes(NodeKind.MAX_POOL):
        chain: list[Node] = []
        source = pool.input
        while (node := graph.producers.get(source)) and use_counts[source] == 1 and _is_monotonic(node):
            chain.insert(0, node)
            source = node.input
        signs = np.ones(graph.shapes[source][1])
        for node in chain:
            if node.kind is NodeKind.CONV:
                signs *= np.where(node.filter.weight.ravel() < 0, -1, 1)
        has_decreasing_channel = bool((signs < 0).any())
        follows_conv = graph.get_producer(source, NodeKind.CONV) is not None and use_counts[source] == 1
        if follows_conv and not has_decreasing_channel and chain and chain[0].op in ("Relu", "Clip"):
            source = chain.pop(0).output  # the convolution applies it at no cost
        if not chain or (has_decreasing_channel and not follows_conv):
            continue
        # On a decreasing channel, the maximum output comes from the minimum input, and min(x) = -max(-x).
        sign_flip = [create_conv(source, Filter.from_affine(signs, 0 * signs))] if has_decreasing_channel else []
        for node in [*sign_flip, pool, *sign_flip, *chain[:-1]]:
            source = graph.define_with_size_of(replace(node, inputs=(source,)), pool.output)
        graph.define(replace(chain[-1], inputs=(source,)), pool.output)
        changed = True
    return changed


def _is_monotonic(node: Node) -> bool:
    if node.kind is NodeKind.CONV:
        return node.filter.is_affine
    return node.kind is NodeKind.UNARY and node.op in NONDECREASING_OPERATORS and node.get_attribute("alpha", 0) >= 0
