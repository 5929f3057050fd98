"""Compute a 3-row convolution that feeds a max-pool with four products per pair of rows instead of six."""

from dataclasses import replace

import numpy as np

from exporters.rewrites.filters import Array, Filter
from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv, create_node

MIN_TAP_COUNT = 64  # input channels times kernel columns; below it the extra passes cost more than a third of the work


def apply_winograd(graph: Graph, block_size: int) -> bool:
    changed = False
    use_counts = graph.count_uses()
    for pool in graph.list_nodes(NodeKind.MAX_POOL):
        relu = graph.get_producer(pool.input, NodeKind.UNARY)
        relu = relu if relu and relu.op == "Relu" else None
        layer = graph.get_producer(relu.input if relu else pool.input, NodeKind.CONV)
        if (
            not layer
            or use_counts[layer.output] > 1
            or use_counts[pool.input] > 1
            or not _is_eligible(graph, layer, pool, block_size)
        ):
            continue
        rows = _define_row_maximum(graph, layer)
        if relu:
            rows = graph.define(replace(relu, inputs=(rows,)))
        kernel, strides = [1, pool.get_attribute("kernel_shape")[1]], [1, pool.get_attribute("strides")[1]]
        graph.define(create_node(NodeKind.MAX_POOL, "MaxPool", rows, kernel_shape=kernel, strides=strides), pool.output)
        changed = True
    return changed


def _is_eligible(graph: Graph, layer: Node, pool: Node, block_size: int) -> bool:
    conv_filter = layer.filter
    return (
        pool.get_attribute("kernel_shape")[0] == pool.get_attribute("strides", [1])[0] == 2
        and pool.get_attribute("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
        and not (any(pool.get_attribute("pads", [])) or pool.get_attribute("ceil_mode"))
        and max(pool.get_attribute("dilations", [1])) == 1
        and (conv_filter.kernel[0], conv_filter.strides[0], conv_filter.dilations[0]) == (3, 1, 1)
        and conv_filter.inputs * conv_filter.kernel[1] >= MIN_TAP_COUNT
        and conv_filter.count_groups(block_size) == 1
    )


def _define_row_maximum(graph: Graph, layer: Node) -> str:
    """Define the maximum of every pair of output rows of `layer`, and return its name.

    Winograd's F(2,3) gives the rows m0 + m1 + m2 and m1 - m2 - m3, and max(a, b) = b + relu(a - b). Unlike Max, Add and
    Relu stay in the blocked layout, and most of them are fused into the convolutions.
    """
    conv_filter = layer.filter
    top, left, bottom, right = conv_filter.pads
    g0, g1, g2 = np.split(conv_filter.weight, 3, axis=2)
    zero_bias = np.zeros(conv_filter.outputs)

    def define_product(rows: list[int], weight: Array, bias: Array = zero_bias) -> str:
        taps = np.tile(np.array(rows, float)[:, None], (conv_filter.inputs, 1, 1, 1))
        input_transform = create_conv(
            layer.input, Filter(taps, np.zeros(conv_filter.inputs), True, (2, 1), (top, 0, bottom, 0))
        )
        row_filter = Filter(
            weight, bias, False, (1, conv_filter.strides[1]), (0, left, 0, right), conv_filter.dilations
        )
        return graph.define(create_conv(graph.define(input_transform), row_filter))

    def define_sum(first: str, second: str) -> str:
        return graph.define(create_node(NodeKind.BINARY, "Add", first, second))

    def define_scaled(factor: float, name: str) -> str:
        return graph.define(create_conv(name, Filter.from_affine(zero_bias + factor, zero_bias)))

    minus_m2 = define_product([0, 1, -1, 0], (g0 - g1 + g2) / 2)
    minus_m2_m3 = define_sum(define_product([0, -1, 0, 1], g2), minus_m2)
    difference = define_sum(define_product([1, 0, -1, 0], g0), define_scaled(-1, define_sum(minus_m2, minus_m2_m3)))
    positive_difference = graph.define(create_node(NodeKind.UNARY, "Relu", difference))
    return define_sum(
        define_product([0, 1, 1, 0], (g0 + g1 + g2) / 2, conv_filter.bias), define_sum(positive_difference, minus_m2_m3)
    )
