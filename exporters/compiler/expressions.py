"""Halide expressions for constant tables and elementwise operators."""

from collections.abc import Sequence
from math import inf, pi, sqrt
from typing import Any

import halide as hl
import numpy as np

from exporters.rewrites.filters import Array
from exporters.rewrites.graph import Graph, Node, NodeKind

Expr = Any  # Halide's bindings have no type information
MAX_EXPONENT = 87.0  # exp of this and of its negative are normal float32 values
TANH_SERIES_LIMIT = 0.25  # below it, the exponential form loses precision by cancellation


def create_table(values: Array, dtype: type = np.float32) -> Any:
    """Return a one-dimensional buffer that is embedded in the library."""
    return hl.Buffer(np.array(values, dtype).ravel()).copy()


def look_up_value(values: Array, index: Expr) -> Expr:
    """Return `values[index]` as float32, without a table if all values are equal."""
    return to_constant(values.flat[0]) if (values == values.flat[0]).all() else create_table(values)[index]


def to_constant(value: Any) -> Expr:
    return hl.f32(float(np.float32(value)))


def apply_elementwise(graph: Graph, node: Node, operands: Sequence[Expr], channel: Expr) -> Expr:
    if node.kind is NodeKind.CONV:
        return operands[0] * look_up_value(node.filter.weight, channel) + look_up_value(node.filter.bias, channel)
    if len(operands) == 1:
        return _apply_unary(graph, node, operands[0])
    left, right = operands
    match node.proto.op_type:
        case "Add":
            return left + right
        case "Sub":
            return left - right
        case "Mul":
            return left * right
        case "Div":
            return left / right
        case "PRelu":
            return hl.select(left < 0, left * right, left)
    raise NotImplementedError(node.proto.op_type)


def _compute_exp(x: Expr) -> Expr:
    return hl.fast_exp(hl.clamp(x, -MAX_EXPONENT, MAX_EXPONENT))


def _compute_elu(x: Expr, alpha: Expr) -> Expr:
    return hl.select(x < 0, alpha * (hl.fast_exp(hl.max(x, -MAX_EXPONENT)) - 1), x)


def _compute_tanh(x: Expr) -> Expr:
    square = x * x
    series = x * (1 + square * (to_constant(-1 / 3) + square * (to_constant(2 / 15) - square * to_constant(17 / 315))))
    return hl.select(hl.abs(x) < TANH_SERIES_LIMIT, series, 1 - 2 / (_compute_exp(2 * x) + 1))


def _apply_clip(graph: Graph, node: Node, x: Expr) -> Expr:
    limits = [node.get_attribute("min", -inf), node.get_attribute("max", inf)]
    for index, name in enumerate(node.parameters):
        if (value := graph.get_constant(name)) is not None:
            limits[index] = value.item()
    x = x if limits[0] == -inf else hl.max(x, to_constant(limits[0]))
    return x if limits[1] == inf else hl.min(x, to_constant(limits[1]))


def _apply_unary(graph: Graph, node: Node, x: Expr) -> Expr:
    def get_parameter(name: str, default: float) -> Expr:
        return to_constant(node.get_attribute(name, default))

    match node.proto.op_type:
        case "Relu":
            return hl.max(x, 0.0)
        case "LeakyRelu":
            return hl.select(x < 0, x * get_parameter("alpha", 0.01), x)
        case "Clip":
            return _apply_clip(graph, node, x)
        case "Elu":
            return _compute_elu(x, get_parameter("alpha", 1.0))
        case "Selu":
            return get_parameter("gamma", 1.050701) * _compute_elu(x, get_parameter("alpha", 1.6732632))
        case "Abs":
            return hl.abs(x)
        case "Exp":
            return _compute_exp(x)
        case "Sigmoid":
            return 1 / (1 + _compute_exp(-x))
        case "HardSigmoid":
            return hl.clamp(x * get_parameter("alpha", 0.2) + get_parameter("beta", 0.5), 0.0, 1.0)
        case "HardSwish":
            return x * hl.clamp(x * to_constant(1 / 6) + 0.5, 0.0, 1.0)
        case "Tanh":
            return _compute_tanh(x)
        case "Softplus":
            return hl.max(x, 0.0) + hl.log(1 + _compute_exp(-hl.abs(x)))
        case "Gelu" if node.get_attribute("approximate") == b"tanh":
            return x / (1 + _compute_exp(to_constant(-2 * sqrt(2 / pi)) * (x + to_constant(0.044715) * x * x * x)))
        case "Gelu":
            return 0.5 * x * (1 + hl.erf(x * to_constant(sqrt(0.5))))
    raise NotImplementedError(node.proto.op_type)
