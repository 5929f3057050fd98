"""Convert an ONNX model to a Graph. A node with any unsupported attribute or input stays opaque."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

import numpy as np
import onnx

from exporters.graph import graphs
from exporters.graph.shapes import Shape
from exporters.graph.static_shapes import collect_constants, get_opset_version, infer_shapes
from exporters.rewrites.filters import Array, Filter
from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv, create_node, create_selection

MIN_OPSET = 7  # earlier opsets define broadcasting and BatchNormalization differently
MAX_EXPANDED_GROUPS = 8  # above this, expanding groups with zeros costs more than blocked kernels save
MAX_SMALL_LAYER_CHANNELS = 32  # a layer with at most this many input channels is always expanded
UNARY_OPERATORS = (
    "Relu",
    "LeakyRelu",
    "Elu",
    "Selu",
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Tanh",
    "Clip",
    "Softplus",
    "Gelu",
)


def read_graph(model: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> Graph | None:
    """Return the Graph of `model`, or None if its opset is below MIN_OPSET or its external weights are not loaded."""
    constants = collect_constants(model, input_shapes)
    if get_opset_version(model) < MIN_OPSET or any(
        tensor.data_location == tensor.EXTERNAL for tensor in constants.values()
    ):
        return None
    shapes, float_names = infer_shapes(model, input_shapes)
    image_tensors = {
        name for name in float_names - constants.keys() if len(shapes.get(name, ())) == 4 and all(shapes[name])
    }
    image_tensors -= _find_interleaved_tensors(model, shapes, get_batch_size(input_shapes))
    outputs = tuple(value_info.name for value_info in model.graph.output)
    graph = Graph(
        outputs,
        shapes,
        constants,
        get_opset_version(model),
        _has_static_shape(model, input_shapes),
        _find_unused_prefix(model),
    )
    # Tensors whose channel count is the same in every call. Axis 1 of a Transpose output, for example, may vary.
    fixed_channel_tensors = {
        value_info.name
        for value_info in model.graph.input
        if value_info.name in image_tensors and _has_fixed_channels(value_info)
    }
    for proto in model.graph.node:
        subgraphs = [body for nested in graphs.walk_nodes([proto]) for body in graphs.iter_subgraphs(nested)]
        captures = tuple(name for subgraph in subgraphs for name in _list_tensor_names(subgraph))
        node = Node(NodeKind.OPAQUE, tuple(proto.input), tuple(proto.output), proto, captures=captures)
        graph.producers.update({name: node for name in node.outputs if name})
        if node.op in READERS and len(node.outputs) == 1 and node.output in image_tensors:
            variables = [name for name in node.inputs if name and name not in constants]
            # Weights fix the channels.
            sources = image_tensors if node.op in ("Conv", "BatchNormalization") else fixed_channel_tensors
            is_supported = variables and (node.op == "Reshape" or sources.issuperset(variables))
            converted = READERS[node.op](graph, node) if is_supported else None
            if converted and _is_finite(converted.filter):
                fixed_channel_tensors.add(graph.define(converted, node.output))
    return graph


def get_batch_size(input_shapes: Mapping[str, Shape]) -> int:
    """Return the leading dimension of the first 4-D input, or else of the first input with at least two axes."""
    shapes = sorted((shape for shape in input_shapes.values() if len(shape) > 1), key=lambda shape: len(shape) != 4)
    return shapes[0][0] if shapes else 1


def _find_interleaved_tensors(model: onnx.ModelProto, shapes: Mapping[str, Shape], batch_size: int) -> set[str]:
    """Return the tensors in which the channels, rows or columns may belong to different images.

    Rewrites add zero weights along those axes, and 0 * NaN is NaN, so these tensors must not be rewritten.
    """
    if batch_size <= 1:
        return set()
    variables = graphs.find_downstream_tensors(
        model.graph, (value.name for value in graphs.get_fed_inputs(model.graph))
    )
    transposed = [
        node.output[0]
        for node in model.graph.node
        if node.op_type == "Transpose"
        and node.input[0] in variables
        and graphs.get_attribute(node, "perm", [-1])[:1] != [0]
    ]
    reshaped = {name for name, shape in shapes.items() if shape and shape[0] % batch_size}
    return graphs.find_downstream_tensors(model.graph, transposed) | reshaped


def _is_finite(conv_filter: Filter) -> bool:
    return bool(np.isfinite(conv_filter.weight).all() and np.isfinite(conv_filter.bias).all())


def _has_fixed_channels(image: onnx.ValueInfoProto) -> bool:
    return any(dim.dim_value > 0 for dim in image.type.tensor_type.shape.dim[1:2])


def _has_static_shape(model: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> bool:
    types = [value_info.type.tensor_type for value_info in model.graph.input if value_info.name in input_shapes]
    return all(tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim[1:]) for tensor in types)


def _list_tensor_names(graph: onnx.GraphProto) -> list[str]:
    names = [name for node in graph.node for name in (*node.input, *node.output)]
    return names + [value_info.name for value_info in (*graph.input, *graph.output, *graph.initializer)]


def _find_unused_prefix(model: onnx.ModelProto) -> str:
    names = [name for graph in graphs.list_graphs(model) for name in _list_tensor_names(graph)]
    prefix = "tuned_"
    while any(name.startswith(prefix) for name in names):
        prefix += "_"
    return prefix


def _get_constant_inputs(graph: Graph, node: Node) -> list[Array] | None:
    """Return the values of the inputs after the first, or None if any is not constant."""
    values = [graph.get_constant(name) for name in node.inputs[1:] if name]
    constant_values = [value for value in values if value is not None]
    return constant_values if len(constant_values) == len(values) else None


def resolve_pads(graph: Graph, node: Node, kernel: Shape) -> tuple[int, ...] | None:
    mode = node.get_attribute("auto_pad", b"NOTSET")
    if mode in (b"NOTSET", b"VALID"):
        return tuple(node.get_attribute("pads", (0,) * 4)) if mode == b"NOTSET" else (0,) * 4
    strides = node.get_attribute("strides", (1, 1))
    if max(node.get_attribute("dilations", (1, 1))) > 1 or (max(strides) > 1 and not graph.has_static_shape):
        return None
    input_size, output_size = graph.shapes[node.input][2:], graph.shapes[node.output][2:]
    totals = [(output_size[axis] - 1) * strides[axis] + kernel[axis] - input_size[axis] for axis in (0, 1)]
    floor_halves, ceil_halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (
        None
        if min(totals) < 0
        else tuple(floor_halves + ceil_halves if mode == b"SAME_UPPER" else ceil_halves + floor_halves)
    )


def read_conv(graph: Graph, node: Node, max_groups: float = MAX_EXPANDED_GROUPS) -> Node | None:
    values = _get_constant_inputs(graph, node)
    if not values or (pads := resolve_pads(graph, node, values[0].shape[2:])) is None:
        return None
    weight, group_count = values[0].astype(float), node.get_attribute("group", 1)
    output_channels, group_channels = weight.shape[:2]
    depthwise = group_count == output_channels > 1 and group_channels == 1
    if group_count > 1 and not depthwise:
        if group_count > max_groups and group_count * group_channels > MAX_SMALL_LAYER_CHANNELS:
            return None
        expanded = np.einsum(
            "goihw,gk->gokihw", weight.reshape(group_count, -1, *weight.shape[1:]), np.eye(group_count)
        )
        weight = expanded.reshape(output_channels, group_count * group_channels, *weight.shape[2:])
    bias = values[1].astype(float) if len(values) > 1 else np.zeros(output_channels)
    strides, dilations = (tuple(node.get_attribute(name, (1, 1))) for name in ("strides", "dilations"))
    return create_conv(node.input, Filter(weight, bias, depthwise, strides, pads, dilations))


def _read_batch_norm(graph: Graph, node: Node) -> Node | None:
    values = _get_constant_inputs(graph, node)
    if not values or node.get_attribute("training_mode") or not node.get_attribute("spatial", 1):
        return None
    gain, offset, mean, variance = (value.astype(float) for value in values)
    with np.errstate(all="ignore"):  # a non-finite result leaves the node opaque
        scale = gain / np.sqrt(variance + node.get_attribute("epsilon", 1e-5))
        return create_conv(node.input, Filter.from_affine(scale, offset - mean * scale))


def _read_arithmetic(graph: Graph, node: Node) -> Node | None:
    first, second = node.inputs
    if first not in graph.constants and second not in graph.constants:
        has_equal_channels = graph.shapes[first][:2] == graph.shapes[second][:2]
        return replace(node, kind=NodeKind.BINARY) if has_equal_channels and node.op != "Div" else None
    constant_first = first in graph.constants
    if constant_first:
        if node.op == "Div":  # constant / x is not affine
            return None
        first, second = second, first
    value, channels = graph.get_constant(second), graph.shapes[first][1]
    if value is None or (1,) * (4 - value.ndim) + value.shape not in ((1, 1, 1, 1), (1, channels, 1, 1)):
        return None
    ones = np.ones(channels)
    channel_values = value.ravel() * ones
    if node.op == "Sub" and constant_first:
        return create_conv(first, Filter.from_affine(-ones, channel_values))
    if node.op in ("Add", "Sub"):
        return create_conv(first, Filter.from_affine(ones, channel_values if node.op == "Add" else -channel_values))
    if node.op == "Div" and not channel_values.all():
        return None
    return create_conv(first, Filter.from_affine(channel_values if node.op == "Mul" else 1 / channel_values, 0 * ones))


def _read_average_pool(graph: Graph, node: Node) -> Node | None:
    kernel = tuple(node.get_attribute("kernel_shape"))
    pads = resolve_pads(graph, node, kernel)
    if pads is None or any(pads) or node.get_attribute("ceil_mode") or max(node.get_attribute("dilations", (1, 1))) > 1:
        return None
    channels = graph.shapes[node.input][1]
    weight = np.full((channels, 1, *kernel), 1 / prod(kernel))
    return create_conv(
        node.input, Filter(weight, np.zeros(channels), True, tuple(node.get_attribute("strides", (1, 1))))
    )


def _read_unary(graph: Graph, node: Node) -> Node | None:
    if _get_constant_inputs(graph, node) is None:
        return None
    return replace(node, kind=NodeKind.UNARY, inputs=node.inputs[:1], parameters=node.inputs[1:])


def _read_mean(graph: Graph, node: Node) -> Node | None:
    if node.op == "ReduceMean":
        axes = np.ravel(node.get_attribute("axes") or _get_constant_inputs(graph, node) or [])
        if sorted(int(axis) % 4 for axis in axes) != [2, 3]:
            return None
    return create_node(NodeKind.MEAN, "GlobalAveragePool", node.input)


def _read_concat(graph: Graph, node: Node) -> Node | None:
    has_no_constants = not any(name in graph.constants for name in node.inputs)
    return replace(node, kind=NodeKind.CONCAT) if has_no_constants and node.get_attribute("axis") % 4 == 1 else None


def _read_selection(graph: Graph, node: Node) -> Node | None:
    """Convert Identity, or a Gather or Slice along the channel axis, to a SELECT node."""
    values = _get_constant_inputs(graph, node)
    if values is None or node.input in graph.constants:
        return None
    channels = np.arange(graph.shapes[node.input][1])
    if node.op == "Identity":
        return create_selection(node.input, channels)
    if node.op == "Gather":
        return create_selection(node.input, channels[values[0]]) if node.get_attribute("axis", 0) % 4 == 1 else None
    if len(values) < 3 or "" in node.inputs or [axis % 4 for axis in values[2]] != [1]:
        return None
    start, stop, _, step = (int(value[0]) for value in [*values, np.ones(1)][:4])
    return create_selection(node.input, channels[start:stop:step]) if step > 0 else None


def _read_channel_shuffle(graph: Graph, node: Node) -> Node | None:
    """Convert ShuffleNet's Reshape, Transpose, Reshape sequence to a SELECT node."""
    transpose = graph.get_producer(node.input, NodeKind.OPAQUE)
    if not transpose or transpose.op != "Transpose" or transpose.get_attribute("perm") != [0, 2, 1, 3, 4]:
        return None
    split, output_shape = graph.get_producer(transpose.input, NodeKind.OPAQUE), graph.shapes[node.output]
    if not split or split.op != "Reshape" or graph.shapes.get(split.input) != output_shape:
        return None
    split_shape = graph.shapes.get(split.output, ())
    if split_shape[:1] + split_shape[3:] != output_shape[:1] + output_shape[2:]:
        return None
    return create_selection(split.input, np.arange(output_shape[1]).reshape(split_shape[1:3]).T.ravel())


READERS: dict[str, Callable[[Graph, Node], Node | None]] = {
    "Conv": read_conv,
    "BatchNormalization": _read_batch_norm,
    "AveragePool": _read_average_pool,
    "MaxPool": lambda _, node: replace(node, kind=NodeKind.MAX_POOL),
    "Concat": _read_concat,
    "Reshape": _read_channel_shuffle,
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _read_arithmetic),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _read_mean),
    **dict.fromkeys(("Identity", "Gather", "Slice"), _read_selection),
    **dict.fromkeys(UNARY_OPERATORS, _read_unary),
}
