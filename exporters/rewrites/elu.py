"""Replace Elu, which onnxruntime computes one element at a time, with vectorized operators."""

from dataclasses import replace

import numpy as np

from exporters.rewrites.filters import Filter
from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv, create_node

MIN_CLIP_INPUTS_OPSET = 11  # before this opset, Clip's bounds are attributes


def expand_elu(graph: Graph) -> bool:
    """Apply elu(x) = relu(x) + alpha * (exp(min(x, 0)) - 1). The scale, offset and sum run in one pass."""
    nodes = [node for node in graph.list_nodes(NodeKind.UNARY) if node.op == "Elu"]
    for node in nodes:
        alpha = np.full(graph.shapes[node.input][1], node.get_attribute("alpha", 1.0))
        exponential = graph.define(
            create_node(NodeKind.UNARY, "Exp", graph.define(_create_clip_to_zero(graph, node.input)))
        )
        negative_part = graph.define(create_conv(exponential, Filter.from_affine(alpha, -alpha)))
        positive_part = graph.define(create_node(NodeKind.UNARY, "Relu", node.input))
        graph.define(create_node(NodeKind.BINARY, "Add", negative_part, positive_part), node.output)
    return bool(nodes)


def _create_clip_to_zero(graph: Graph, name: str) -> Node:
    """Return a node that computes min(x, 0) with Clip, which is faster than Min."""
    if graph.opset < MIN_CLIP_INPUTS_OPSET:
        return create_node(NodeKind.UNARY, "Clip", name, max=0.0)
    return replace(create_node(NodeKind.UNARY, "Clip", name), parameters=("", graph.add_constant(np.array(0.0))))
