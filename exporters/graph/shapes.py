"""The shapes that a graph's tensors have at run time.

ONNX's static inference is not used: it disagrees with onnxruntime, for example on padded pools with `ceil_mode`.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper

from exporters import cache
from exporters.graph import graphs
from exporters.graph.dependencies import DependencyAnalysis

Shape = tuple[int, ...]
Feed = dict[str, np.ndarray]


def observe_shapes(
    model: ModelProto, directory: Path, feed: Feed, names: Collection[str], fixed_inputs: Collection[str] = ()
) -> dict[str, Shape]:
    """Run `model` on `feed` and return the shapes of `names`. `directory` holds the external weights.

    A shape is omitted if it depends on the values of an input outside `fixed_inputs`, or if the run fails.
    `model` is modified in place, because a copy would double the memory that its weights take.
    """
    graph = model.graph
    dependencies = DependencyAnalysis.from_model(model).tensors
    shapes = {name: tuple(tensor.dims) for name, tensor in graphs.get_constants(graph).items()}
    shapes |= {name: array.shape for name, array in feed.items()}
    probes = {
        name: f"{name}/observed shape"
        for name in sorted(set(names) - set(shapes))
        if name in dependencies and dependencies[name].shape.issubset(fixed_inputs)
    }
    if not probes:
        return shapes
    graphs.clear_shapes(model)
    graph.node.extend(helper.make_node("Shape", [name], [probe]) for name, probe in probes.items())
    del graph.output[:]
    graph.output.extend(helper.make_tensor_value_info(probe, TensorProto.INT64, None) for probe in probes.values())
    _remove_unused_nodes(graph)
    try:
        results = _run_model(model, directory, feed)
    except graphs.RUNTIME_ERRORS:
        return shapes
    return shapes | {name: tuple(shape.tolist()) for name, shape in zip(probes, results, strict=True)}


def _run_model(model: ModelProto, directory: Path, feed: Feed) -> list[np.ndarray]:
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in graphs.iter_tensors(model)):
        return list(graphs.create_session(model, directory).run(None, feed))
    # Serializing inline weights and parsing them again would hold three more copies of them in memory.
    with cache.create_temp_directory() as temp_directory:
        path = temp_directory / "model.onnx"
        onnx.save(model, path, save_as_external_data=True, size_threshold=8 * graphs.MAX_SHAPE_TENSOR_SIZE)
        return list(graphs.create_session(path).run(None, feed))


def _remove_unused_nodes(graph: GraphProto) -> None:
    """Remove the nodes that no output depends on, since onnxruntime would execute them."""
    required_names = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if required_names.intersection(node.output):
            required_names.update(name for inner_node in graphs.walk_nodes([node]) for name in inner_node.input if name)
        else:
            del graph.node[index]
