"""Count the learned parameters that an ONNX graph stores."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper, numpy_helper

from exporters.graph import graphs

# Inputs that take a setting, a state, a running statistic, a fixed table or a quantisation scale, by operator.
_NON_WEIGHT_INPUTS: dict[str, tuple[int, ...]] = {
    "BatchNormalization": (3, 4),
    **dict.fromkeys(("Resize", "Upsample", "Clip", "Pad", "Pow", "Dropout", "OneHot"), (1, 2)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "GridSample", "STFT"), (1, 2)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), (1, 2, 4, 5, 6, 7)),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), (1, 2, 3, 4)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), (1, 2, 3, 4)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "DynamicQuantizeMatMul", "GatherBlockQuantized"), (2, 3)),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Shape", "Size"), (0, 1)),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4"), (2, 3, 4)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (5, 6)),
    "MatMulIntegerToFloat": (2, 3, 4, 5),
    "QGemm": (1, 2, 4, 5, 7, 8),
    "DynamicQuantizeLSTM": (5, 6, 8, 9, 10, 11),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "RotaryEmbedding": (1, 2, 3),
    "GroupQueryAttention": (7, 8),
    "Attention": (3,),
    "CastLike": (1,),
}
_QUANTIZED_BIAS_INPUTS = {("QLinearConv", 8), ("QGemm", 6), ("DequantizeLinear", 0)}
_NORMALIZATION_PREFIX = "normalise."  # the mean and scale that `bench train` puts before a network
_NON_WEIGHT_TYPES = (TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_UNKNOWN_LAYOUT_PREFIXES = ("TreeEnsemble", "SVM", "QMoE", "MatMulFpQ4", "DequantizePacked", "Unpack")
# These only rearrange or convert their first input, so the consumers of their output decide what it is.
_VIEW_OPERATORS = frozenset(
    {"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"}
    | {"Expand", "Tile"}
)
# An operand of these may be learned (a bias, an embedding) or generated (a grid, anchors, a mask).
_AMBIGUOUS_CONSUMERS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Sum", "Min", "Max", "Where", "Concat", "Gather", "GatherElements", "GatherND"}
)
_MAX_GRID_VALUES = 512  # distinct values; a learned table has more, even if it was rounded to bfloat16


@dataclass(eq=False)
class _StoredTensor:
    tensor: TensorProto
    directory: Path

    @property
    def is_vector(self) -> bool:
        return sum(size > 1 for size in self.tensor.dims) <= 1

    @cached_property
    def distinct_values(self) -> np.ndarray:
        """The tensor's distinct values, at most `_MAX_GRID_VALUES` + 1."""
        tensor = self.tensor
        if external_data_helper.uses_external_data(tensor):  # to_array would keep the data in the model
            tensor = TensorProto.FromString(tensor.SerializeToString())
        values = numpy_helper.to_array(tensor, str(self.directory)).ravel()
        distinct = np.unique(values[: 8 * _MAX_GRID_VALUES])  # a prefix usually decides, without sorting a large table
        distinct = distinct if len(distinct) > _MAX_GRID_VALUES else np.unique(values)
        return np.array(distinct[: _MAX_GRID_VALUES + 1], np.float64)

    @property
    def is_generated(self) -> bool:
        """True for values that training does not produce: multiples of 0.5, or a table of a few repeated values."""
        if self.tensor.data_type not in _FLOAT_TYPES or len(self.distinct_values) <= 1:
            return False  # untrained biases and scales are uniform
        doubled_values = 2 * self.distinct_values.clip(-(2**31), 2**31)
        is_repetitive = len(doubled_values) <= min(prod(self.tensor.dims) // 2, _MAX_GRID_VALUES)
        return bool((doubled_values == doubled_values.round()).all()) or (is_repetitive and not self.is_vector)


def count_parameters(model: ModelProto, directory: Path) -> int | None:
    """Count the elements of the stored weights, each tensor once. `directory` holds the external weights.

    The local functions of `model` must be inlined.
    """
    nodes = list(graphs.iter_nodes(model))
    if any(graph.sparse_initializer for graph in graphs.list_graphs(model)):
        return None
    if any(node.op_type.startswith(_UNKNOWN_LAYOUT_PREFIXES) for node in nodes):
        return None
    return sum(_find_weights(model.graph, {}, directory).values()) + _count_attribute_weights(nodes)


def _find_weights(
    graph: GraphProto, outer_scope: dict[str, _StoredTensor], directory: Path
) -> dict[_StoredTensor, int]:
    """Return the element count of each weight that `graph` or its subgraphs use."""
    scope = outer_scope | {
        name: _StoredTensor(tensor, directory) for name, tensor in graphs.get_constants(graph).items()
    }
    weights: dict[_StoredTensor, int] = {}
    for node in graph.node:
        for subgraph in graphs.iter_subgraphs(node):
            weights |= _find_weights(subgraph, scope, directory)
        for index, name in enumerate(node.input):
            if (stored_tensor := scope.get(name)) is None:
                continue
            if index == 0 and node.op_type in _VIEW_OPERATORS:
                # PyTorch's exporter also stores separate parameters once if they are equal, as untrained biases are.
                if node.op_type == "Identity" and _is_uniform_vector(stored_tensor):
                    stored_tensor = _StoredTensor(stored_tensor.tensor, directory)
                scope.update(dict.fromkeys(filter(None, node.output), stored_tensor))
            elif _is_weight(node, index, stored_tensor):
                weights[stored_tensor] = _count_elements(node, index, stored_tensor.tensor)
    # A branch may only select weights for a node outside it.
    output_tensors = (scope[value.name] for value in graph.output if value.name in scope)
    return {
        stored_tensor: prod(stored_tensor.tensor.dims)
        for stored_tensor in output_tensors
        if _is_learned_table(stored_tensor)
    } | weights


def _is_uniform_vector(stored_tensor: _StoredTensor) -> bool:
    return (
        stored_tensor.is_vector
        and stored_tensor.tensor.data_type in _FLOAT_TYPES
        and len(stored_tensor.distinct_values) == 1
    )


def _is_learned_table(stored_tensor: _StoredTensor) -> bool:
    return (
        bool(stored_tensor.tensor.dims)
        and stored_tensor.tensor.data_type in _FLOAT_TYPES
        and not stored_tensor.is_generated
    )


def _is_weight(node: NodeProto, index: int, stored_tensor: _StoredTensor) -> bool:
    tensor = stored_tensor.tensor
    if tensor.name.startswith(_NORMALIZATION_PREFIX):
        return False
    if not tensor.dims or tensor.data_type in _NON_WEIGHT_TYPES or index in _NON_WEIGHT_INPUTS.get(node.op_type, ()):
        return False
    if tensor.data_type == TensorProto.INT32:
        return (node.op_type, index) in _QUANTIZED_BIAS_INPUTS
    return not (node.op_type in _AMBIGUOUS_CONSUMERS and stored_tensor.is_generated)


def _count_elements(node: NodeProto, index: int, tensor: TensorProto) -> int:
    """Return the number of weights in `tensor`. A packed uint8 tensor's dimensions count bytes, not weights."""
    if node.op_type in ("MatMulNBits", "MatMulBnb4") and index == 1:
        return int(graphs.get_attribute(node, "K") * graphs.get_attribute(node, "N"))
    if node.op_type == "GatherBlockQuantized" and tensor.data_type == TensorProto.UINT8:
        return prod(tensor.dims) * 8 // int(graphs.get_attribute(node, "bits", 4))
    return prod(tensor.dims)


def _count_attribute_weights(nodes: Iterable[NodeProto]) -> int:
    attributes = (attribute for node in nodes for attribute in node.attribute)
    return sum(len(attribute.floats) for attribute in attributes if attribute.name in ("coefficients", "intercepts"))
