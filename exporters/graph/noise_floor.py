"""Bounds the absolute error that saturating activations leave in a graph's outputs.

Runtimes approximate a sigmoid to an absolute error of a few float32 ulps of 1, however small its value is. So two
correct results near zero can differ by 100%. No such error arises in an output that is small because its weights are.
"""

import math

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from exporters.graph import graphs

ACTIVATION_NOISE = 1e-6
_SATURATING_OPERATORS = frozenset({"Sigmoid", "HardSigmoid", "Softmax"})
# These compute each output value from input values without amplifying them.
_PRESERVING_OPERATORS = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Expand"}
    | {"Gather", "GatherElements", "GatherND", "Tile", "Pad", "Cast", "Dropout", "DepthToSpace", "Resize", "Upsample"}
    | {"MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMax", "ReduceMin", "ReduceMean", "TopK"}
    | {"Max", "Min", "Mean", "Clip", "Relu", "Abs", "Neg", "Where", "ZipMap"}
)


def compute_noise_floors(model: ModelProto) -> tuple[float, ...]:
    """Return, for each output, the absolute error that activation approximations can cause. It is 0 for most."""
    constants = graphs.get_constants(model.graph)
    floors: dict[str, float] = {}
    for node in model.graph.node:
        floor = _propagate_floor(node, [floors.get(name, 0.0) for name in node.input], constants)
        floors.update(dict.fromkeys(node.output, floor))
    return tuple(floors.get(output.name, 0.0) for output in model.graph.output)


def _propagate_floor(node: NodeProto, input_floors: list[float], constants: dict[str, TensorProto]) -> float:
    if node.op_type in _SATURATING_OPERATORS:
        return ACTIVATION_NOISE
    if not any(input_floors):
        return 0.0
    if node.op_type in _PRESERVING_OPERATORS:
        return max(input_floors)
    if node.op_type in ("Add", "Sub") or (node.op_type == "Mul" and all(input_floors)):
        return sum(input_floors)
    if node.op_type == "Sqrt":
        return math.sqrt(input_floors[0])
    operand = next((constants[name] for name in node.input if name in constants), None)
    if operand is None or operand.data_location == TensorProto.EXTERNAL or node.op_type not in ("Mul", "Div", "Pow"):
        return 0.0
    magnitudes = np.abs(numpy_helper.to_array(operand).astype(np.float64))
    if node.op_type == "Mul":
        return max(input_floors) * float(magnitudes.max())
    if not magnitudes.min():
        return 0.0
    if node.op_type == "Div":
        return input_floors[0] / float(magnitudes.min())
    return float(input_floors[0] ** min(1.0, magnitudes.min()))
