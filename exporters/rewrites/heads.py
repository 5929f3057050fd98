"""Fold a linear 1x1 layer that precedes the classifier into the classifier's weights."""

from dataclasses import replace
from math import prod

import numpy as np

from exporters.rewrites.graph import Graph, Node, NodeKind, create_node


def fold_classifier_heads(graph: Graph) -> bool:
    changed = False
    use_counts = graph.count_uses()
    for mean in graph.list_nodes(NodeKind.MEAN):  # a mean commutes with a linear map of the channels
        layer = graph.get_producer(mean.input, NodeKind.CONV)
        if layer and layer.filter.is_pointwise and use_counts[layer.output] == 1:
            graph.define(replace(layer, inputs=(graph.define(replace(mean, inputs=layer.inputs)),)), mean.output)
            changed = True
    for node in graph.list_nodes(NodeKind.OPAQUE):
        while node.op == "Gemm" and _fold_into_gemm(graph, node):
            node, changed = graph.producers[node.output], True
    return changed


def _fold_into_gemm(graph: Graph, gemm: Node) -> bool:
    flatten = graph.get_producer(gemm.input, NodeKind.OPAQUE)
    if (
        not flatten
        or flatten.op not in ("Flatten", "Reshape")
        or gemm.get_attribute("transA")
        or not graph.has_static_shape
    ):
        return False
    layer = graph.get_producer(flatten.input, NodeKind.CONV)
    matrix = graph.get_constant(gemm.inputs[1])
    offset = graph.get_constant(gemm.inputs[2]) if any(gemm.inputs[2:]) else np.zeros(1)
    if not layer or not layer.filter.is_pointwise or matrix is None or offset is None:
        return False
    image_count, channels, *size = graph.shapes[layer.output]
    if graph.shapes.get(flatten.output) != (image_count, channels * prod(size)):
        return False
    conv_filter = layer.filter
    if conv_filter.inputs > channels and prod(size) > 1:  # the classifier would grow
        return False
    matrix = gemm.get_attribute("alpha", 1.0) * (matrix if gemm.get_attribute("transB") else matrix.T).astype(float)
    matrix = matrix.reshape(len(matrix), channels, -1)
    offset = gemm.get_attribute("beta", 1.0) * offset + matrix.sum(2) @ conv_filter.bias
    channel_matrix = conv_filter.weight[:, :, 0, 0]
    matrix = matrix * channel_matrix if conv_filter.depthwise else channel_matrix.T @ matrix
    flattened = graph.define(
        create_node(NodeKind.OPAQUE, "Flatten", layer.input), shape=(image_count, conv_filter.inputs * prod(size))
    )
    constant_names = graph.add_constant(matrix.reshape(len(matrix), -1)), graph.add_constant(offset)
    graph.define(create_node(NodeKind.OPAQUE, "Gemm", flattened, *constant_names, transB=1), gemm.output)
    return True
