"""Reads an ONNX model into a simplified graph of supported operations, or refuses it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import onnx

from exporters.child_process import to_single_line
from exporters.compiler.operators import REARRANGE, OperatorConverter, create_primitive
from exporters.errors import ExportError
from exporters.graph.shapes import Shape
from exporters.rewrites.filters import Filter
from exporters.rewrites.fuse import fuse_linear
from exporters.rewrites.graph import Graph, NodeKind, create_conv
from exporters.rewrites.pools import hoist_max_pools
from exporters.rewrites.read import MIN_OPSET, read_graph
from exporters.rewrites.selections import resolve_selection, widen_conv_to_source
from exporters.rewrites.siblings import merge_siblings


@dataclass(frozen=True)
class Network:
    graph: Graph
    input_name: str
    input_shape: Shape  # of one image, with the axes that it has in the ONNX model
    output_shapes: tuple[Shape, ...]  # likewise

    @property
    def batch(self) -> int:
        return self.graph.shapes[self.input_name][0]


def read_network(model: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> Network:
    """Raises ExportError, with one line that names the first unsupported node or input."""
    input_name = _get_input_name(model, input_shapes)
    graph = read_graph(model, input_shapes)
    if graph is None:
        raise _create_refusal(f"a model with an opset below {MIN_OPSET}")
    if input_name not in graph.shapes:
        raise _create_refusal("a model whose shapes cannot be inferred")
    graph.has_static_shape = True
    output_shapes = tuple(graph.shapes.get(name, ())[1:] for name in graph.outputs)
    converter = OperatorConverter(graph, input_name)
    for node in graph.list_nodes():
        converter.convert_node(node)
    if missing_outputs := [name for name in graph.outputs if name not in converter.converted_names]:
        raise _create_refusal(_describe_obstacle(model, graph, converter.converted_names, missing_outputs[0]))
    _simplify_graph(graph)
    return Network(graph, input_name, input_shapes[input_name][1:], output_shapes)


def _create_refusal(subject: str) -> ExportError:
    return ExportError(f"halide cannot compile {to_single_line(subject)}; use another --runtime")


def _get_input_name(model: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> str:
    if len(input_shapes) != 1:
        raise _create_refusal(f"a model with {len(input_shapes)} inputs instead of one")
    ((name, shape),) = input_shapes.items()
    element_type = next(value.type.tensor_type.elem_type for value in model.graph.input if value.name == name)
    if element_type != onnx.TensorProto.FLOAT or len(shape) < 2 or not all(shape):
        raise _create_refusal(f"input {name!r}, which is not a batch of float32 tensors")
    return name


def _describe_obstacle(model: onnx.ModelProto, graph: Graph, converted_names: set[str], output_name: str) -> str:
    """Describe the first required node that reads a supported tensor and is itself unsupported."""
    required_names = graph.count_uses().keys() - converted_names
    obstacles = [
        node
        for node in model.graph.node
        if required_names.intersection(node.output) and converted_names.intersection(node.input)
    ]
    if not obstacles:
        return f"output {output_name!r}, which no supported node computes from the input"
    node = min(obstacles, key=lambda node: node.op_type == "Shape")  # the consumer of a Shape is the real obstacle
    return f"node {node.name or node.output[0]!r}: this {node.op_type} is not supported"


def _simplify_graph(graph: Graph) -> None:
    fuse_linear(graph, 1, affine_only=True)
    merge_siblings(graph)
    hoist_max_pools(graph)
    fuse_linear(graph, 1, affine_only=True)
    for node in graph.list_nodes(NodeKind.CONV):
        if not node.filter.depthwise and graph.get_producer(node.input, NodeKind.SELECT):
            widened = widen_conv_to_source(graph, node)
            if _count_products(widened.filter) <= _count_products(node.filter):
                graph.define(widened, node.output)
    for node in graph.list_nodes(NodeKind.MEAN):
        channels, *size = graph.shapes[node.input][1:]
        weight = np.full((channels, 1, *size), 1 / prod(size))
        graph.define(create_conv(node.input, Filter(weight, np.zeros(channels), depthwise=True)), node.output)
    _replace_selections(graph)


def _count_products(conv_filter: Filter) -> int:
    return conv_filter.weight.size // conv_filter.count_groups(1)


def _replace_selections(graph: Graph) -> None:
    """Bypass the selections that keep every channel in order, and turn the others into rearrangements."""
    selections = {node.output: resolve_selection(graph, node.output) for node in graph.list_nodes(NodeKind.SELECT)}
    aliases = {}
    for name, (source, channels) in selections.items():
        shape = graph.shapes[source][1:]
        if channels == tuple(range(shape[0])):
            aliases[name] = source
        else:
            index = np.arange(prod(shape)).reshape(shape)[list(channels)]
            graph.define(create_primitive(REARRANGE, source, index=index), name)
    for node in graph.list_nodes():
        graph.producers[node.output] = replace(node, inputs=tuple(aliases.get(name, name) for name in node.inputs))
    graph.outputs = tuple(aliases.get(name, name) for name in graph.outputs)
