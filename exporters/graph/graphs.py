"""Traversal and loading of ONNX graphs, and local onnxruntime sessions."""

import copy
import math
import os
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper

# In elements. Tensors that determine a shape (axes, pads, scales) are short, so a larger tensor is a weight.
MAX_SHAPE_TENSOR_SIZE = 1024
RANDOM_OPERATOR_PREFIXES = ("Random", "Bernoulli", "Multinomial")  # op_type prefixes of the random operators
_WEIGHTS_DIRECTORY_OPTION = "session.model_external_initializers_file_folder_path"
_LOG_SEVERITY_FATAL = 4


def iter_subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes` and, recursively, the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for graph in iter_subgraphs(node):
            yield from walk_nodes(graph.node)


def iter_nodes(model: ModelProto) -> Iterator[NodeProto]:
    yield from walk_nodes(model.graph.node)
    for function in model.functions:
        yield from walk_nodes(function.node)


def list_graphs(model: ModelProto) -> list[GraphProto]:
    return [model.graph, *(graph for node in iter_nodes(model) for graph in iter_subgraphs(node))]


def iter_tensors(model: ModelProto) -> Iterator[TensorProto]:
    attributes = [attribute for node in iter_nodes(model) for attribute in node.attribute]
    sparse_tensors = [attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")]
    for graph in list_graphs(model):
        yield from graph.initializer
        sparse_tensors += graph.sparse_initializer
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
    for tensor in sparse_tensors:
        yield from (tensor.values, tensor.indices)


def get_constants(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the initializers and Constant node values of `graph` by name, excluding those of subgraphs."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Constant" and node.attribute[0].name == "value_ints":
            values = node.attribute[0].ints
            constants[node.output[0]] = onnx.helper.make_tensor("", TensorProto.INT64, [len(values)], values)
        elif node.op_type == "Constant" and node.attribute[0].name == "value_floats":
            floats = node.attribute[0].floats
            constants[node.output[0]] = onnx.helper.make_tensor("", TensorProto.FLOAT, [len(floats)], floats)
    return constants


def get_fed_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs of `graph` that have no initializer. Old exporters also list the weights as inputs."""
    initializer_names = {tensor.name for tensor in graph.initializer} | {
        sparse.values.name for sparse in graph.sparse_initializer
    }
    return [value for value in graph.input if value.name not in initializer_names]


def find_downstream_tensors(graph: GraphProto, names: Iterable[str], stop_operators: Iterable[str] = ()) -> set[str]:
    """Return `names` and the tensors that are computed from them, other than through `stop_operators`."""
    downstream_names = set(names)
    for node in graph.node:
        if node.op_type not in stop_operators and any(
            name in downstream_names for inner_node in walk_nodes([node]) for name in inner_node.input
        ):
            downstream_names.update(filter(None, node.output))
    return downstream_names


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next(
        (onnx.helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name), default
    )


def name_nodes(graph: GraphProto) -> None:
    """Name each unnamed node as onnxruntime's profiler does: by op_type and index, not counting Constant nodes."""
    for index, node in enumerate(node for node in graph.node if node.op_type != "Constant"):
        node.name = node.name or f"{node.op_type}_{index}"


def clear_shapes(model: ModelProto) -> None:
    """Remove the declared shapes of all tensors but the inputs. They are valid only for the exported input shapes."""
    for graph in list_graphs(model):
        del graph.value_info[:]
        for output in graph.output:
            for dim in output.type.tensor_type.shape.dim:
                dim.Clear()


def load_graph(path: Path) -> ModelProto:
    """Load the model at `path` with its inline tensors, and the external tensors small enough to be a shape."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    for tensor in iter_tensors(model):
        if external_data_helper.uses_external_data(tensor) and math.prod(tensor.dims) <= MAX_SHAPE_TENSOR_SIZE:
            # load_external_data_for_tensor rejects links, and reads to the end of the file if `length` is absent.
            info = external_data_helper.ExternalDataInfo(tensor)
            with (path.parent / info.location).open("rb") as file:
                file.seek(info.offset or 0)
                itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
                tensor.raw_data = file.read(info.length or itemsize * math.prod(tensor.dims))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def normalize_model(model: ModelProto) -> ModelProto:
    """Return `model` with named nodes, inlined local functions, and nodes in topological order."""
    name_nodes(model.graph)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
        name_nodes(model.graph)
    for graph in reversed(list_graphs(model)):
        _sort_nodes(graph)
    return model


def _sort_nodes(graph: GraphProto) -> None:
    """Sort the nodes topologically. ONNX requires that order, but onnxruntime also runs files that violate it."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    predecessors = {
        index: {producers[name] for inner_node in walk_nodes([node]) for name in inner_node.input if name in producers}
        - {index}
        for index, node in enumerate(graph.node)
    }
    if any(source > index for index, sources in predecessors.items() for source in sources):
        nodes = [graph.node[index] for index in TopologicalSorter(predecessors).static_order()]
        graph.node.extend(nodes)
        del graph.node[: len(nodes)]


def _resolve_weight_links(model: ModelProto, directory: Path) -> tuple[ModelProto, Path]:
    """Return `model` and `directory` with links to weights resolved. onnxruntime refuses them for a model in memory."""

    def list_locations(proto: ModelProto) -> list[onnx.StringStringEntryProto]:
        return [entry for tensor in iter_tensors(proto) for entry in tensor.external_data if entry.key == "location"]

    paths = [(directory / entry.value).resolve() for entry in list_locations(model)]
    if all(path.is_relative_to(directory.resolve()) for path in paths):
        return model, directory
    model, directory = copy.deepcopy(model), Path(os.path.commonpath([path.parent for path in paths]))
    for entry, path in zip(list_locations(model), paths, strict=True):
        entry.value = path.relative_to(directory).as_posix()
    return model, directory


def create_session(model: Path | ModelProto, weights_directory: Path | None = None) -> Any:
    """Return a CPU session with logging and graph optimizations disabled, configured for minimum memory use."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.enable_mem_reuse = False  # reuse relies on inferred shapes, which can differ from those at run time
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if weights_directory and isinstance(model, ModelProto):
        model, weights_directory = _resolve_weight_links(model, weights_directory)
    if weights_directory:
        options.add_session_config_entry(_WEIGHTS_DIRECTORY_OPTION, str(weights_directory))
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=0)


# onnxruntime's own errors derive directly from Exception; its Python layer raises RuntimeError and ValueError.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    *(
        value
        for value in vars(onnxruntime.capi.onnxruntime_pybind11_state).values()
        if isinstance(value, type) and issubclass(value, Exception)
    ),
    RuntimeError,
    ValueError,
)
