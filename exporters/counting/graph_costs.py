"""MACs, FLOPs and parameters of an ONNX graph, in total and per layer."""

import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, NodeProto

from exporters import child_process
from exporters.counting import operator_costs
from exporters.counting.parameters import count_parameters
from exporters.graph import graphs, shapes
from exporters.inputs import trial_inputs
from exporters.model import Counts, Model, ModelInput

_Formula = Callable[[NodeProto, operator_costs.ShapeGetter], int]


@dataclass(frozen=True)
class LayerCost:
    """The costs of one node per sample. None means unknown."""

    name: str  # as in onnxruntime's profile of the unoptimized graph
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    macs: int | None
    flops: int | None


def count_graph(path: Path, feed: shapes.Feed, sample_count: int, fixed_inputs: Collection[str] = ()) -> Counts:
    """Return the costs per sample for a `feed` of `sample_count` samples. `fixed_inputs` are equal in every run."""
    model = graphs.normalize_model(graphs.load_graph(path))
    parameter_count = count_parameters(model, path.parent)
    layers = _count_nodes(model, path.parent, feed, sample_count, fixed_inputs)
    return Counts(
        _sum_counts(layer.macs for layer in layers), _sum_counts(layer.flops for layer in layers), parameter_count
    )


def count_layers(model: Model) -> list[LayerCost]:
    """Return the costs of the main graph's nodes in order, except Constant nodes. An If or Loop is one node."""
    files = {key: file.path for key, file in model.files.items()}
    sample_count = 1 if model.resizable else model.batch
    layers: list[LayerCost] = child_process.call_function(
        f"{__name__}:_count_file_layers", model.path, model.inputs, files, sample_count
    )
    return layers


def _count_file_layers(
    path: Path, inputs: tuple[ModelInput, ...], files: dict[str, Path], sample_count: int
) -> list[LayerCost]:
    model = graphs.normalize_model(graphs.load_graph(path))
    return _count_nodes(
        model,
        path.parent,
        trial_inputs.create_feeds(inputs, files, sample_count),
        sample_count,
        trial_inputs.get_fixed_inputs(inputs),
    )


def _count_nodes(
    model: ModelProto, directory: Path, feed: shapes.Feed, sample_count: int, fixed_inputs: Collection[str]
) -> list[LayerCost]:
    known_shapes: dict[str, shapes.Shape] = {}
    # The runtime folds nodes that depend only on weights at load time, so they cost nothing per run.
    random_tensors = [
        node.output[0] for node in model.graph.node if node.op_type.startswith(graphs.RANDOM_OPERATOR_PREFIXES)
    ]
    runtime_tensors = graphs.find_downstream_tensors(model.graph, [*feed, *random_tensors])
    nodes = [copy.deepcopy(node) for node in model.graph.node if node.op_type != "Constant"]

    def count_node(node: NodeProto) -> LayerCost:
        macs, other_flops = (
            _apply_formula(formula, node, known_shapes, sample_count)
            if runtime_tensors.intersection(node.output)
            else 0
            for formula in (operator_costs.count_macs, operator_costs.count_other_flops)
        )
        return LayerCost(
            node.name, node.op_type, tuple(node.input), tuple(node.output), macs, _sum_counts([macs, other_flops])
        )

    layers = [count_node(node) for node in nodes]
    missing_names = {
        name
        for node, layer in zip(nodes, layers, strict=True)
        if layer.flops is None and not any(graphs.iter_subgraphs(node))
        for name in (*node.input[:5], *node.output[:1])
        if name
    }
    if not missing_names:
        return layers
    known_shapes |= shapes.observe_shapes(model, directory, feed, missing_names, fixed_inputs)
    return [count_node(node) for node in nodes]


def _apply_formula(
    formula: _Formula, node: NodeProto, known_shapes: dict[str, shapes.Shape], sample_count: int
) -> int | None:
    def get_shape(name: str) -> shapes.Shape:
        if name not in known_shapes:
            raise operator_costs.UnknownCostError
        return known_shapes[name]

    try:
        # Branches and trip counts depend on the data, so the cost is known only if every subgraph costs 0.
        if any(
            formula(inner_node, get_shape)
            for graph in graphs.iter_subgraphs(node)
            for inner_node in graphs.walk_nodes(graph.node)
        ):
            return None
        return round(formula(node, get_shape) / sample_count)
    except operator_costs.UnknownCostError:
        return None


def _sum_counts(counts: Iterable[int | None]) -> int | None:
    """Return the sum of `counts`, or None if any is None."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total
