"""Reads the inputs of a file in onnxruntime's .ort format. Runs in a child process."""

from pathlib import Path

from onnx import TensorProto, helper

from exporters.errors import ModelError
from exporters.graph import graphs
from exporters.graph.signature import InputSignature
from exporters.native.files import NativeSignature

QUANTIZED_OPERATOR_NAMES = (b"QuantizeLinear", b"QLinear", b"MatMulInteger", b"ConvInteger", b"MatMulNBits")


def read_signature(path: Path) -> NativeSignature:
    try:
        arguments = graphs.create_session(path).get_inputs()
    except graphs.RUNTIME_ERRORS as error:
        raise ModelError(
            f"onnxruntime cannot load {path}; it is truncated or not an .ort file; convert it again"
        ) from error
    inputs = []
    for argument in arguments:
        element_type = TensorProto.DataType.Value(argument.type.removeprefix("tensor(").removesuffix(")").upper())
        dims = tuple(dim or "" for dim in argument.shape)
        inputs.append(InputSignature(argument.name, helper.tensor_dtype_to_np_dtype(element_type).name, dims))
    content = path.read_bytes()  # the format stores operator names as plain strings
    return NativeSignature(
        tuple(inputs), "int8" if any(name in content for name in QUANTIZED_OPERATOR_NAMES) else "f32"
    )
