"""Static analysis of which inputs' values determine tensor shapes, loop counts and branches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, NodeProto

from exporters.graph import graphs

# A pseudo-input for variation that fixed input values do not remove: random operators and data-dependent selections.
VARYING_INPUT = ""

InputNames = frozenset[str]

# By operator, the indices of the inputs whose values determine an output's shape.
_SHAPE_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Upsample", "Squeeze", "Unsqueeze"), (1,)),
    **dict.fromkeys(("Split", "SplitToSequence", "CenterCropPad", "AffineGrid", "SequenceAt", "SequenceErase"), (1,)),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"), (1,)),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare", "ExpandDims"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "MelWeightMatrix": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "MaxUnpool": (2,),
    "CropAndResize": (3,),
}
# The same, for operators that select a data-dependent number of elements.
_SELECTION_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("NonZero", "Unique", "ImageDecoder", "StringSplit", "StringNormalizer", "Tokenizer"), (0,)),
    **dict.fromkeys(("Compress", "RemovePadding"), (1,)),
    **dict.fromkeys(("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"), (0, 1, 2)),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
}
# Inputs whose values determine an iteration count but no shape: sequence lengths and region sizes.
_ITERATION_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"), (4,)),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool"), (1,)),
}
_SHAPE_PRESERVING_OPERATORS = ("Scatter", "ScatterND", "ScatterElements", "CastLike")


@dataclass(frozen=True)
class Dependency:
    """The names of the graph inputs whose values determine a tensor's values and its shape."""

    values: InputNames = frozenset()
    shape: InputNames = frozenset()


def _merge_dependencies(dependencies: Iterable[Dependency]) -> Dependency:
    items = list(dependencies)
    return Dependency(
        frozenset().union(*(item.values for item in items)), frozenset().union(*(item.shape for item in items))
    )


def _add_shape_sources(dependency: Dependency, sources: InputNames) -> Dependency:
    return Dependency(dependency.values | sources, dependency.shape | sources)


class DependencyAnalysis:
    """Propagates dependencies through a model whose local functions are inlined."""

    def __init__(self, graph: GraphProto) -> None:
        self.timing_inputs: set[str] = set()  # the inputs whose values determine how much work a run does
        self.tensors = {value.name: Dependency(frozenset([value.name])) for value in graphs.get_fed_inputs(graph)}

    @classmethod
    def from_model(cls, model: ModelProto) -> "DependencyAnalysis":
        """Return the completed analysis of `model`."""
        analysis = cls(model.graph)
        analysis._visit_nodes(model.graph, analysis.tensors)
        analysis.timing_inputs.discard(VARYING_INPUT)
        return analysis

    def _visit_nodes(self, graph: GraphProto, scope: dict[str, Dependency]) -> None:
        for node in graph.node:
            inputs = [scope.get(name, Dependency()) for name in node.input]
            if node.op_type == "If":
                outputs = self._visit_branches(node, inputs[0], scope)
            elif node.op_type in ("Loop", "Scan", "SequenceMap"):
                outputs = self._visit_loop(node, inputs, scope)
            else:
                outputs = [self._visit_operator(node, inputs)] * len(node.output)
            scope.update((name, output) for name, output in zip(node.output, outputs, strict=False) if name)

    def _visit_operator(self, node: NodeProto, inputs: Sequence[Dependency]) -> Dependency:
        def get_sources(table: dict[str, tuple[int, ...]]) -> InputNames:
            return _merge_dependencies(
                inputs[index] for index in table.get(node.op_type, ()) if index < len(inputs)
            ).values

        merged = _merge_dependencies(inputs)
        if node.op_type in ("Shape", "Size", "SequenceLength"):
            return Dependency(merged.shape)
        if node.op_type.startswith(graphs.RANDOM_OPERATOR_PREFIXES):
            return Dependency(merged.values | {VARYING_INPUT}, merged.shape)
        if node.op_type in _SHAPE_PRESERVING_OPERATORS:
            return Dependency(inputs[0].values if node.op_type == "CastLike" else merged.values, inputs[0].shape)
        selection = get_sources(_SELECTION_INPUTS)
        sources = get_sources(_SHAPE_INPUTS) | (selection | {VARYING_INPUT} if selection else selection)
        if node.op_type == "Resize" and len(inputs) > 2:  # from opset 11, input 1 is the region and sets no size
            sources = _merge_dependencies(inputs[2:]).values
        self.timing_inputs |= sources | get_sources(_ITERATION_INPUTS)
        return _add_shape_sources(merged, sources)

    def _visit_subgraph(
        self, graph: GraphProto, inputs: Sequence[Dependency], outer_scope: dict[str, Dependency]
    ) -> list[Dependency]:
        scope = outer_scope | {tensor.name: Dependency() for tensor in graph.initializer}
        scope.update(zip((value.name for value in graph.input), inputs, strict=False))
        self._visit_nodes(graph, scope)
        return [scope.get(value.name, Dependency()) for value in graph.output]

    def _visit_branches(self, node: NodeProto, condition: Dependency, scope: dict[str, Dependency]) -> list[Dependency]:
        self.timing_inputs |= condition.values
        branches = [self._visit_subgraph(graph, [], scope) for graph in graphs.iter_subgraphs(node)]
        return [
            _add_shape_sources(_merge_dependencies(outputs), condition.values)
            for outputs in zip(*branches, strict=False)
        ]

    def _visit_loop(self, node: NodeProto, inputs: list[Dependency], scope: dict[str, Dependency]) -> list[Dependency]:
        """Iterate the body until the dependencies of its loop-carried inputs reach a fixed point."""
        body = graphs.get_attribute(node, "body")
        is_loop = node.op_type == "Loop"
        if is_loop:  # the trip count has no matching output, and the condition may be omitted
            inputs = inputs + [Dependency()] * (2 - len(inputs))
            carried_indices = range(1, len(inputs))
        else:
            inputs = inputs[-len(body.input) :]
            carried_indices = range(len(inputs) - graphs.get_attribute(node, "num_scan_inputs", len(inputs)))
        previous_inputs = None
        while inputs != previous_inputs:
            previous_inputs = list(inputs)
            outputs = self._visit_subgraph(body, inputs, scope)
            for position, (index, output) in enumerate(zip(carried_indices, outputs, strict=False)):
                inputs[index] = outputs[position] = _merge_dependencies([inputs[index], output])
        trip_count = (
            _merge_dependencies(inputs[:2]).values
            if is_loop
            else _merge_dependencies(inputs[len(carried_indices) :]).shape
        )
        self.timing_inputs |= trip_count
        return [_add_shape_sources(output, trip_count) for output in outputs[is_loop:]]
