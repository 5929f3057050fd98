"""Reads and counts a .tflite file, by mapping its operators to the ONNX formulas. Runs in a child process."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from exporters.counting import operator_costs
from exporters.errors import ModelError
from exporters.graph.shapes import Shape
from exporters.graph.signature import InputSignature
from exporters.model import Counts
from exporters.native.files import NativeSignature

# Any other operator's ONNX name is its own in CamelCase. One that has no formula makes the counts unknown.
ONNX_OPERATORS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), "Conv"),
    **dict.fromkeys(("RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"), "Clip"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "L2_NORMALIZATION"), "ReduceSum"),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), "Resize"),
    **dict.fromkeys(("CONCATENATION", "PACK", "UNPACK", "SPLIT_V", "STRIDED_SLICE", "EXPAND_DIMS"), "Identity"),
    **dict.fromkeys(("PADV2", "MIRROR_PAD", "QUANTIZE", "DEQUANTIZE", "DENSIFY", "FILL"), "Identity"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "RSQRT", "SQUARE", "SQUARED_DIFFERENCE"), "Mul"),
    "FULLY_CONNECTED": "Gemm",
    "BATCH_MATMUL": "MatMul",
    "TRANSPOSE_CONV": "ConvTranspose",
    "LOGISTIC": "Sigmoid",
    "MAX_POOL_2D": "MaxPool",
    "AVERAGE_POOL_2D": "AveragePool",
    "PRELU": "PRelu",
}


def read_signature(path: Path, litert_packages: Path) -> NativeSignature:
    interpreter = _open_interpreter(path, litert_packages)
    inputs = tuple(
        InputSignature(
            item["name"], np.dtype(item["dtype"]).name, tuple(max(int(n), 0) or "" for n in item["shape_signature"])
        )
        for item in interpreter.get_input_details()
    )
    is_quantized = any(len(item["quantization_parameters"]["scales"]) for item in interpreter.get_tensor_details())
    return NativeSignature(inputs, "int8" if is_quantized else "f32")


def count_model(path: Path, litert_packages: Path, input_shapes: Sequence[Shape]) -> Counts:
    interpreter = _open_interpreter(path, litert_packages)
    from ai_edge_litert import schema_py_generated as schema

    for item, shape in zip(interpreter.get_input_details(), input_shapes, strict=True):
        interpreter.resize_tensor_input(item["index"], list(shape))
    try:
        interpreter.allocate_tensors()
    except RuntimeError as error:
        raise ModelError(f"LiteRT cannot run {path} with these shapes: {' '.join(str(error).split())[:200]}") from error
    shapes = {item["index"]: tuple(map(int, item["shape"])) for item in interpreter.get_tensor_details()}
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    graph = model.subgraphs[0]
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if isinstance(code, int)}
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
    # Quantized integers and floats are weights. Other integer constants are shapes, axes and indices.
    parameter_count = sum(
        math.prod(shapes.get(index, ()))
        for index, tensor in enumerate(graph.tensors)
        if (model.buffers[tensor.buffer].data is not None or model.buffers[tensor.buffer].size)
        and (tensor.type not in (schema.TensorType.INT32, schema.TensorType.INT64) or _is_quantized(tensor))
    )
    try:
        costs = [_count_operator(names[codes[operator.opcodeIndex]], operator, shapes) for operator in graph.operators]
    except (operator_costs.UnknownCostError, KeyError):
        return Counts(None, None, parameter_count)
    sample_count = input_shapes[0][0] if input_shapes and len(input_shapes[0]) > 1 else 1
    macs, other_flops = (sum(cost[index] for cost in costs) // sample_count for index in range(2))
    return Counts(macs, macs + other_flops, parameter_count)


def _open_interpreter(path: Path, litert_packages: Path) -> Any:
    sys.path.append(str(litert_packages))
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    try:
        return Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    except ValueError as error:
        cause = " ".join(str(error).split())[:200]
        raise ModelError(f"LiteRT cannot load {path} ({cause}); it may be truncated, so copy it again") from error


def _is_quantized(tensor: Any) -> bool:
    return tensor.quantization is not None and tensor.quantization.scale is not None


def _count_operator(name: str, operator: Any, shapes: dict[int, Shape]) -> tuple[int, int]:
    """Return the MACs and the other FLOPs of one operator."""
    inputs, output = [shapes[index] for index in operator.inputs if index >= 0], shapes[operator.outputs[0]]
    if name == "DEPTHWISE_CONV_2D":  # its weights are 1 x height x width x outputs
        inputs[1] = (inputs[1][3], *inputs[1][:3])
    elif name == "TRANSPOSE_CONV":  # its inputs are the output shape, the weights and the data
        inputs = [inputs[2], (inputs[1][3], *inputs[1][:3])]
    elif name == "FULLY_CONNECTED":  # it flattens its data to the width of its weights
        inputs[0] = inputs[1]
    operator_type = ONNX_OPERATORS.get(name) or name.title().replace("_", "")
    shape_by_name = {"output": output} | {str(index): shape for index, shape in enumerate(inputs)}
    is_transposed = int(getattr(operator.builtinOptions, "adjX", False))
    node = helper.make_node(operator_type, list(shape_by_name)[1:], ["output"], transA=is_transposed)
    activation_flops = math.prod(output) if getattr(operator.builtinOptions, "fusedActivationFunction", 0) else 0
    get_shape = shape_by_name.__getitem__
    return operator_costs.count_macs(node, get_shape), operator_costs.count_other_flops(
        node, get_shape
    ) + activation_flops
