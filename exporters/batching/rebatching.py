"""Make a static batch dimension dynamic, and find the node that prevents it."""

from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, numpy_helper

from exporters.batching import agreement
from exporters.graph import graphs
from exporters.graph.shapes import Feed, Shape
from exporters.model import ModelInput

MAX_LAYOUTS = 6  # each costs a load and a run of the model
BATCH_DIM_NAME = "batch"

Axes = tuple[int | None, ...]


def list_batch_layouts(inputs: Sequence[ModelInput], batch: int, is_dynamic: bool) -> list[Axes]:
    """Return candidate batch axes for `inputs`, the most likely first. Only a trial run can verify a candidate."""
    choices = []
    for spec in inputs:
        matching_axes = [axis for axis, size in enumerate(spec.shape) if size == batch]
        is_known = spec.batch_axis is not None and (is_dynamic or len(inputs) == 1)
        choices.append([spec.batch_axis] if is_known else list(dict.fromkeys([spec.batch_axis, *matching_axes, None])))
    combinations = (axes for axes in product(*choices) if any(axis is not None for axis in axes))
    # Inputs of equal shape, such as the states of several layers, have the same batch axis.
    consistent_layouts = (axes for axes in islice(combinations, 10_000) if _is_consistent_layout(inputs, axes))
    return list(islice(consistent_layouts, MAX_LAYOUTS))


def _is_consistent_layout(inputs: Sequence[ModelInput], axes: Axes) -> bool:
    shapes = [spec.shape for spec in inputs]
    return len(set(zip(shapes, axes, strict=True))) == len(set(shapes))


def make_batch_dynamic(model: ModelProto, inputs: Sequence[ModelInput]) -> None:
    """Declare the batch axis of each of `inputs` as dynamic in `model`, and clear all other declared shapes."""
    graphs.clear_shapes(model)
    graphs.name_nodes(model.graph)
    for value, spec in zip(graphs.get_fed_inputs(model.graph), inputs, strict=True):
        dims = [BATCH_DIM_NAME if axis == spec.batch_axis else size for axis, size in enumerate(spec.shape)]
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, dims))


def find_constant_reshapes(model: ModelProto) -> list[NodeProto]:
    """Return the Reshape nodes that apply a constant shape to a tensor computed from the input values."""
    graph = model.graph
    data_tensors = graphs.find_downstream_tensors(
        graph, (value.name for value in graphs.get_fed_inputs(graph)), stop_operators=("Shape", "Size")
    )
    constants = graphs.get_constants(graph)
    return [
        node
        for node in graph.node
        if node.op_type == "Reshape" and node.input[0] in data_tensors and node.input[1] in constants
    ]


def make_reshapes_dynamic(model: ModelProto, shapes: dict[str, Shape], batch: int) -> None:
    """In each constant Reshape shape, set to -1 the first axis of size `batch`, or else axis 0."""
    graph = model.graph
    for node in find_constant_reshapes(model):
        if shape := shapes.get(node.output[0]):
            target_shape = np.array(shape, np.int64)
            target_shape[shape.index(batch) if batch in shape else 0] = -1
            node.input[1] = f"{node.output[0]}/open shape"  # the old constant may be shared
            graph.initializer.append(numpy_helper.from_array(target_shape, node.input[1]))
    model.ir_version = max(model.ir_version, 4)  # before IR version 4, an initializer had to be an input too


def find_first_mixing_node(path: Path, part_feeds: Sequence[Feed], batch_feed: Feed, inexact: str | None) -> str | None:
    """Describe the first node whose output for `batch_feed` differs from those for `part_feeds`. Overwrites `path`."""
    model = graphs.load_graph(path)
    graph = model.graph
    data_tensors = graphs.find_downstream_tensors(graph, batch_feed, stop_operators=("Shape", "Size"))
    producers = {name: node for node in graph.node for name in node.output if name in data_tensors}
    output_names = {value.name for value in graph.output}
    graph.output.extend(
        onnx.helper.make_empty_tensor_value_info(name) for name in producers if name not in output_names
    )
    onnx.save(model, path)
    try:
        session = graphs.create_session(path)
        runs = [session.run(list(producers), feed) for feed in (batch_feed, *part_feeds)]
    except graphs.RUNTIME_ERRORS:
        return None
    for node, batch_tensor, *part_tensors in zip(producers.values(), *runs, strict=True):
        if isinstance(batch_tensor, np.ndarray) and not agreement.has_same_values(part_tensors, batch_tensor, inexact):
            return f"{node.op_type} node {node.name!r}"
    return None
