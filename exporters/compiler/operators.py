"""Converts the nodes that the rewrite IR leaves opaque, which is possible once every shape is fixed.

Every tensor gets four axes: (N, C) becomes (N, C, 1, 1). An operation without a NodeKind becomes a primitive, which is
an opaque node in PRIMITIVE_DOMAIN, so that no rewrite changes it.
"""

from dataclasses import replace
from math import inf, prod

import numpy as np
from onnx import helper

from exporters.graph.shapes import Shape
from exporters.rewrites.filters import Array, Filter
from exporters.rewrites.graph import Graph, Node, NodeKind, create_conv, create_node, create_selection
from exporters.rewrites.read import READERS, UNARY_OPERATORS, read_conv, resolve_pads

PRIMITIVE_DOMAIN = "edge_bench.compiler"
REARRANGE = "Rearrange"  # element i of an output image is element `index[i]` of the input image
CHANNEL_MAX = "ChannelMax"
BINARY_OPERATORS = ("Add", "Sub", "Mul", "Div", "PRelu")
ELEMENTWISE_PRIMITIVES = (*BINARY_OPERATORS, "Abs", "Exp")
_LAYOUT_OPERATORS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Dropout")


def create_primitive(op: str, *inputs: str, index: Array | None = None) -> Node:
    proto = helper.make_node(op, [], [], domain=PRIMITIVE_DOMAIN)
    return Node(NodeKind.OPAQUE, inputs, proto=proto, index=() if index is None else tuple(index.ravel().tolist()))


def get_primitive_name(node: Node) -> str:
    """Return the operation of a primitive, or an empty string for any other node."""
    return node.proto.op_type if node.proto.domain == PRIMITIVE_DOMAIN else ""


def to_four_axes(shape: Shape) -> Shape:
    return (*shape, 1, 1, 1, 1)[:4] if len(shape) <= 4 else (shape[0], prod(shape[1:]), 1, 1)


class OperatorConverter:
    """Redefines the tensors of `graph`, one node at a time in topological order."""

    def __init__(self, graph: Graph, input_name: str) -> None:
        self._graph = graph
        self._onnx_shapes = dict(graph.shapes)
        self._batch = graph.shapes[input_name][0]
        self.converted_names = {input_name}
        graph.shapes.update({name: to_four_axes(shape) for name, shape in graph.shapes.items()})

    def convert_node(self, node: Node) -> None:
        """Add the outputs of `node` to `converted_names` if it is supported."""
        graph = self._graph
        if not node.inputs or any(name not in self._onnx_shapes for name in node.outputs[:1]):
            return
        if node.op in _LAYOUT_OPERATORS and (value := graph.get_constant(node.input)) is not None:
            constant_name = graph.add_constant(self._apply_layout(node, value))
            graph.constants[node.output] = graph.constants[constant_name]
            return
        # The shape operand of a Reshape may be computed; its result is in the inferred output shape.
        operands = node.inputs[:1] if node.op == "Reshape" else node.inputs
        variables = {name for name in operands if name and name not in graph.constants}
        shape = self._onnx_shapes[node.output]
        if not variables or not variables <= self.converted_names or shape[:1] != (self._batch,) or not all(shape):
            return
        if node.op == "Split":
            self._convert_split(node)
        elif converted := self._build_replacement(node):
            self.converted_names.add(graph.define(converted, node.output, to_four_axes(shape)))

    def _build_replacement(self, node: Node) -> Node | None:
        graph = self._graph
        if node.kind is not NodeKind.OPAQUE:
            return self._convert_max_pool(node) if node.kind is NodeKind.MAX_POOL else node
        if node.op in BINARY_OPERATORS:
            return self._convert_binary(node)
        if node.input in graph.constants:
            return None
        rank = len(self._onnx_shapes[node.input])
        if node.op in _LAYOUT_OPERATORS:
            return self._convert_layout(node)
        if node.op in ("Gemm", "MatMul"):
            return self._convert_matrix_product(node) if rank == 2 else None
        if node.op == "Abs":
            return create_primitive(node.op, node.input)
        if node.op == "Softmax":
            return self._convert_softmax(node, rank)
        if node.op == "Concat" and 1 < rank <= 4 and node.get_attribute("axis") % rank == 1:
            return None if graph.constants.keys() & node.inputs else replace(node, kind=NodeKind.CONCAT)
        if node.op in UNARY_OPERATORS or (node.op == "BatchNormalization" and rank <= 4 and len(node.outputs) == 1):
            return READERS[node.op](graph, node)
        return self._convert_spatial(node) if rank == 4 else None

    def _convert_spatial(self, node: Node) -> Node | None:
        match node.op:
            case "Conv":
                return read_conv(self._graph, node, max_groups=inf)
            case "MaxPool":
                return self._convert_max_pool(node)
            case "AveragePool":
                return self._convert_average_pool(node)
            case "Pad":
                return self._convert_pad(node)
            case "GlobalAveragePool" | "ReduceMean" | "Slice":
                return READERS[node.op](self._graph, node)
            case "Gather" if len(self._onnx_shapes.get(node.inputs[1], ())) == 1:
                return READERS[node.op](self._graph, node)
        return None

    def _apply_layout(self, node: Node, array: Array) -> Array:
        if node.op == "Transpose":
            return array.transpose(node.get_attribute("perm"))
        return array.reshape(self._onnx_shapes[node.output])

    def _resolve_rearrangement(self, name: str) -> tuple[str, Array]:
        """Return the tensor that `name` is rearranged from, and the index in it of each element of an image."""
        producer = self._graph.producers.get(name)
        if producer and get_primitive_name(producer) == REARRANGE:
            return producer.input, np.array(producer.index)
        return name, np.arange(prod(self._graph.shapes[name][1:]))

    def _convert_layout(self, node: Node) -> Node | None:
        source, index = self._resolve_rearrangement(node.input)
        if node.op == "Dropout" and any(np.any(self._graph.get_constant(name)) for name in node.inputs[2:]):
            return None  # training mode
        if node.op == "Transpose":
            if node.get_attribute("perm", [-1])[0] != 0:
                return None
            index = self._apply_layout(node, index.reshape(1, *self._onnx_shapes[node.input][1:])).ravel()
        shape = self._graph.shapes[node.output]
        if shape == self._graph.shapes[source] and np.array_equal(index, np.arange(index.size)):
            return create_selection(source, range(shape[1]))
        return create_primitive(REARRANGE, source, index=index)

    def _convert_binary(self, node: Node) -> Node | None:
        graph, rank = self._graph, len(self._onnx_shapes[node.output])
        if rank > 4:
            return None
        inputs = []
        for name in node.inputs:
            if (value := graph.get_constant(name)) is None:
                if len(self._onnx_shapes[name]) != rank or graph.shapes[name][0] != self._batch:
                    return None
                inputs.append(name)
                continue
            value = value.reshape(to_four_axes((1,) * (rank - value.ndim) + value.shape))
            if len(value) > 1:  # it differs between the images
                return None
            inputs.append(self._add_constant(value))
        keeps_shape = all(graph.shapes[name] == graph.shapes[node.output] for name in set(inputs) & set(node.inputs))
        if node.op != "PRelu" and keeps_shape:
            converted = READERS[node.op](graph, replace(node, inputs=tuple(inputs)))
            if converted and np.isfinite(converted.filter.weight).all() and np.isfinite(converted.filter.bias).all():
                return converted
        return create_primitive(node.op, *inputs)

    def _add_constant(self, value: Array) -> str:
        name = self._graph.add_constant(value)
        self._graph.shapes[name] = value.shape
        return name

    def _convert_matrix_product(self, node: Node) -> Node | None:
        """Return a convolution whose kernel covers the tensor that was flattened."""
        graph = self._graph
        matrix = graph.get_constant(node.inputs[1])
        bias = graph.get_constant(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(1)
        if matrix is None or matrix.ndim != 2 or bias is None or node.get_attribute("transA"):
            return None
        if bias.ndim == 2 and len(bias) > 1:
            return None
        matrix = node.get_attribute("alpha", 1.0) * (matrix if node.get_attribute("transB") else matrix.T).astype(float)
        source, index = self._resolve_rearrangement(node.input)
        weight = matrix[:, np.argsort(index)].reshape(-1, *graph.shapes[source][1:])
        bias = node.get_attribute("beta", 1.0) * bias.ravel() * np.ones(len(matrix))
        return create_conv(source, Filter(weight, bias))

    def _convert_softmax(self, node: Node, rank: int) -> Node | None:
        """Normalize over the channels, between two rearrangements if the node's axis is another."""
        graph, onnx_shape = self._graph, self._onnx_shapes[node.input]
        axis = node.get_attribute("axis", -1 if graph.opset >= 13 else 1) % rank
        if axis == 0:
            return None
        channels = onnx_shape[axis] if graph.opset >= 13 else prod(onnx_shape[axis:])
        source, shape = node.input, graph.shapes[node.input]
        index = np.arange(prod(shape[1:])).reshape(prod(onnx_shape[1:axis]), channels, -1).swapaxes(0, 1)
        if is_rearranged := axis > 1 or channels != shape[1]:
            shape = (self._batch, channels, 1, index.size // channels)
            source = graph.define(create_primitive(REARRANGE, source, index=index), shape=shape)
        maximum = graph.define(create_primitive(CHANNEL_MAX, source), shape=(self._batch, 1, *shape[2:]))
        difference = graph.define(create_primitive("Sub", source, maximum), shape=shape)
        exponential = graph.define(create_primitive("Exp", difference), shape=shape)
        total = graph.define(create_conv(exponential, Filter.from_matrix(np.ones((1, channels)))))
        result = create_primitive("Div", exponential, total)
        if not is_rearranged:
            return result
        return create_primitive(REARRANGE, graph.define(result, shape=shape), index=np.argsort(index.ravel()))

    def _resolve_window(self, node: Node) -> tuple[Shape, Shape, Shape] | None:
        """Return the kernel, strides and pads of a pool, or None if it is dilated."""
        kernel = tuple(node.get_attribute("kernel_shape"))
        pads = resolve_pads(self._graph, node, kernel)
        if pads is None or max(node.get_attribute("dilations", (1, 1))) > 1:
            return None
        return kernel, tuple(node.get_attribute("strides", (1, 1))), pads

    def _convert_max_pool(self, node: Node) -> Node | None:
        if not (window := self._resolve_window(node)):
            return None
        kernel, strides, pads = window
        return create_node(NodeKind.MAX_POOL, "MaxPool", node.input, kernel_shape=kernel, strides=strides, pads=pads)

    def _convert_average_pool(self, node: Node) -> Node | None:
        if not (window := self._resolve_window(node)):
            return None
        graph, (kernel, strides, pads) = self._graph, window
        channels, *input_size = graph.shapes[node.input][1:]
        counts, end_pads = [], []
        for axis, output_extent in enumerate(graph.shapes[node.output][2:]):
            starts = np.arange(output_extent) * strides[axis] - pads[axis]
            before, after = pads[axis::2] if node.get_attribute("count_include_pad") else (0, 0)
            counts.append(np.minimum(starts + kernel[axis], input_size[axis] + after) - np.maximum(starts, -before))
            end_pads.append(max(0, int(starts[-1]) + kernel[axis] - input_size[axis]))
        weight = np.full((channels, 1, *kernel), 1 / prod(kernel))
        conv = create_conv(node.input, Filter(weight, np.zeros(channels), True, strides, (*pads[:2], *end_pads)))
        correction = prod(kernel) / np.outer(*counts)
        if (correction == 1).all():
            return conv
        return create_primitive("Mul", graph.define(conv), self._add_constant(correction[None, None]))

    def _convert_pad(self, node: Node) -> Node | None:
        values = [self._graph.get_constant(name) for name in node.inputs[1:] if name]
        pads = np.array(node.get_attribute("pads") or values[0])
        is_zero_fill = node.get_attribute("mode", b"constant") == b"constant" and not node.get_attribute("value")
        if not is_zero_fill or any(node.inputs[3:]) or any(np.any(value) for value in values[1:]):
            return None
        if pads.shape != (8,) or pads[[0, 1, 4, 5]].any() or pads.min() < 0:
            return None
        ones = np.ones(self._graph.shapes[node.input][1])
        identity = Filter.from_affine(ones, 0 * ones)
        return create_conv(node.input, replace(identity, pads=tuple(pads[[2, 3, 6, 7]].tolist())))

    def _convert_split(self, node: Node) -> None:
        rank = len(self._onnx_shapes[node.input])
        if rank > 4 or node.get_attribute("axis", 0) % rank != 1:
            return
        start = 0
        for name in node.outputs:
            stop = start + self._graph.shapes[name][1]
            self.converted_names.add(self._graph.define(create_selection(node.input, range(start, stop)), name))
            start = stop
