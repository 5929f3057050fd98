"""Convert a Graph to ONNX, using only operators whose semantics are the same in every opset from 7."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

import numpy as np
import onnx

from exporters.rewrites.cost import MIN_BLOCK_SIZE
from exporters.rewrites.graph import Graph, Node, NodeKind, create_node

MIN_IR_VERSION = 4  # the first IR version in which weights need not be listed as inputs


def write_model(
    graph: Graph, original: onnx.ModelProto, input_names: Collection[str], block_size: int
) -> onnx.ModelProto:
    """Return a copy of `original` with the nodes and weights of `graph`."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    model.ir_version = max(model.ir_version, MIN_IR_VERSION)
    for field_name in ("node", "initializer", "value_info", "input"):
        model.graph.ClearField(field_name)
    required_names = set(graph.outputs)
    for node in graph.list_nodes():
        lowered = _lower_node(graph, node, block_size)
        proto = model.graph.node.add()
        proto.op_type, proto.domain, proto.name = lowered.proto.op_type, lowered.proto.domain, graph.create_name()
        if lowered.proto.overload:
            proto.overload = lowered.proto.overload
        proto.attribute.extend(lowered.proto.attribute)
        proto.input.extend(lowered.inputs + lowered.parameters)
        proto.output.extend(node.outputs)
        required_names.update(lowered.dependencies)
    for name, (image_count, *sizes) in graph.rebatched_shapes.items():
        # Onnxruntime fuses an Add only if it knows the shapes match.
        if name in required_names and name not in graph.outputs:
            shape: list[str | int] = [f"{graph.prefix}batch_{image_count}", *sizes]
            model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    initializers = {tensor.name: tensor for tensor in original.graph.initializer}
    model.graph.input.extend(
        value_info
        for value_info in original.graph.input
        if value_info.name in input_names or value_info.name not in initializers
    )
    for name, tensor in (initializers | graph.constants).items():
        if name in required_names and name not in graph.producers:
            model.graph.initializer.append(tensor)
    return model


def _lower_node(graph: Graph, node: Node, block_size: int) -> Node:
    if node.kind is NodeKind.CONV:
        return _lower_conv(graph, node, block_size)
    if node.kind is not NodeKind.SELECT:
        return node
    if node.index == tuple(range(graph.shapes[node.input][1])):
        return create_node(node.kind, "Identity", node.input)
    return create_node(node.kind, "Gather", node.input, graph.add_constant(np.array(node.index, np.int64)), axis=1)


def _lower_conv(graph: Graph, node: Node, block_size: int) -> Node:
    """Return the ONNX node for a CONV `node`.

    A depthwise Conv is slow outside the blocked layout, so BatchNormalization or AveragePool is used where equivalent.
    """
    conv_filter = node.filter
    if conv_filter.is_affine and (block_size < MIN_BLOCK_SIZE or conv_filter.outputs % block_size):
        ones = np.ones(conv_filter.outputs)
        constant_names = map(graph.add_constant, (conv_filter.weight.ravel(), conv_filter.bias, 0 * ones, ones / 2))
        # Divides by exactly 1.
        return create_node(node.kind, "BatchNormalization", node.input, *constant_names, epsilon=0.5)
    window = {"kernel_shape": conv_filter.kernel, "strides": conv_filter.strides}
    is_plain_window = not (
        conv_filter.bias.any() or any(conv_filter.pads) or conv_filter.is_pointwise
    ) and conv_filter.dilations == (1, 1)
    if conv_filter.depthwise and is_plain_window and (conv_filter.weight == 1 / prod(conv_filter.kernel)).all():
        return create_node(node.kind, "AveragePool", node.input, **window)
    group_count = conv_filter.count_groups(block_size)
    if not conv_filter.depthwise:
        group_weights = conv_filter.weight.reshape(
            group_count, conv_filter.outputs // group_count, group_count, -1, *conv_filter.kernel
        )
        conv_filter = replace(
            conv_filter, weight=np.concatenate([group_weights[group, :, group] for group in range(group_count)])
        )
    constant_names = map(graph.add_constant, (conv_filter.weight, conv_filter.bias))
    return create_node(
        node.kind,
        "Conv",
        node.input,
        *constant_names,
        group=group_count,
        pads=conv_filter.pads,
        dilations=conv_filter.dilations,
        **window,
    )
