"""Stack the images of a tile along the row axis before a wide 1x1 convolution of a small feature map.

onnxruntime convolves one image at a time, so it otherwise streams all weights through the cache for a few pixels.
"""

from dataclasses import replace
from math import prod

import numpy as np

from exporters.graph.shapes import Shape
from exporters.rewrites.graph import Graph, NodeKind, create_node

MIN_WEIGHT_COUNT = 1 << 17  # 512 KiB; smaller layers stay in the per-core cache between images


def stack_images(graph: Graph, max_pixels: int) -> bool:
    changed = False
    use_counts = graph.count_uses()
    activations = {node.input: node for node in graph.list_nodes(NodeKind.UNARY) if use_counts[node.input] == 1}
    for node in graph.list_nodes(NodeKind.CONV):
        conv_filter = node.filter
        image_count, _, rows, columns = graph.shapes[node.output]
        if not (graph.has_static_shape and conv_filter.is_pointwise and rows * columns <= max_pixels):
            continue
        if prod(conv_filter.weight.shape) < MIN_WEIGHT_COUNT:
            continue
        stacked = graph.create_name()
        _reshape_channels_last(graph, node.input, (1, -1, columns, conv_filter.inputs), stacked)
        graph.shapes[stacked] = (1, conv_filter.inputs, image_count * rows, columns)
        chain = [node, activations[node.output]] if node.output in activations else [node]
        for chain_node in chain:
            stacked = graph.define(replace(chain_node, inputs=(stacked,)))
        _reshape_channels_last(graph, stacked, (-1, rows, columns, conv_filter.outputs), chain[-1].output)
        changed = True
    return changed


def _reshape_channels_last(graph: Graph, source: str, shape: Shape, name: str) -> None:
    """Define `name` as `source` reshaped to the NHWC `shape`. In NHWC, the batch and row axes are adjacent."""
    channels_last = graph.define(create_node(NodeKind.OPAQUE, "Transpose", source, perm=[0, 2, 3, 1]))
    reshaped = graph.define(
        create_node(NodeKind.OPAQUE, "Reshape", channels_last, graph.add_constant(np.array(shape, np.int64)))
    )
    graph.define(create_node(NodeKind.OPAQUE, "Transpose", reshaped, perm=[0, 3, 1, 2]), name)
