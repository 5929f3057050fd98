"""Read an ONNX file's signature, and reject a file that the local onnxruntime cannot run. Runs in a child process."""

from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state

from exporters.errors import ModelError
from exporters.graph import graphs
from exporters.graph.dependencies import DependencyAnalysis
from exporters.graph.noise_floor import compute_noise_floors
from exporters.graph.signature import InputSignature, ModelSignature

_MIN_OPSET = 7  # onnxruntime has no kernels for most operators before it
_QUANTIZED_OPERATOR_SUBSTRINGS = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm", "NBits")
_HALF_PRECISION_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def read_signature(path: Path, display_name: str) -> ModelSignature:
    """Return the signature of the file at `path`, without opening external weights. Errors use `display_name`."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = ModelProto()
    if not model.graph.output:
        raise ModelError(f"{display_name} is truncated, corrupt or not an ONNX file; copy or export it again")
    _check_versions(model, display_name)
    _check_operators(model, display_name)
    timing_inputs = DependencyAnalysis.from_model(graphs.normalize_model(model)).timing_inputs
    return ModelSignature(
        tuple(
            _read_input_signature(value, display_name, value.name in timing_inputs)
            for value in graphs.get_fed_inputs(model.graph)
        ),
        _get_external_file_sizes(model, display_name),
        {entry.key: entry.value for entry in model.metadata_props if entry.key.startswith("edge_bench.")},
        _get_inexact_reason(model),
        compute_noise_floors(graphs.normalize_model(model)),
    )


def _check_versions(model: ModelProto, display_name: str) -> None:
    if not model.opset_import:
        cause = f"predates opsets (IR version {model.ir_version})" if model.ir_version < 3 else "is truncated"
        raise ModelError(
            f"{display_name} names no opset, so onnxruntime cannot load it: the file {cause}; export it again"
        )
    used_domains = {node.domain or "ai.onnx" for node in graphs.iter_nodes(model)}
    opsets = {opset_import.domain or "ai.onnx": opset_import.version for opset_import in model.opset_import}
    if "ai.onnx" in used_domains and opsets.get("ai.onnx", _MIN_OPSET) < _MIN_OPSET:
        raise ModelError(
            f"{display_name} has opset {opsets['ai.onnx']}, and onnxruntime needs {_MIN_OPSET} or later; "
            "export it again"
        )
    unsupported_versions = [
        f"{domain} opset {version}"
        for domain, version in opsets.items()
        if domain in ("ai.onnx", "ai.onnx.ml") and not _is_version_supported(domain.removesuffix("ai.onnx"), version, 8)
    ]
    if not _is_version_supported("", _MIN_OPSET, model.ir_version):
        unsupported_versions.append(f"IR version {model.ir_version}")
    if unsupported_versions:
        raise ModelError(
            f"{display_name} needs {' and '.join(unsupported_versions)}, "
            f"newer than onnxruntime {onnxruntime.__version__} supports; "
            "upgrade onnxruntime, or export at opset 18 and IR version 8"
        )


def _is_version_supported(domain: str, opset: int, ir_version: int) -> bool:
    """Return True if onnxruntime loads an empty graph with these versions. It has no API that reports its limits."""
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    graph = helper.make_graph([], "probe", [value], [value])
    try:
        graphs.create_session(
            helper.make_model(graph, ir_version=ir_version, opset_imports=[helper.make_opsetid(domain, opset)])
        )
    except graphs.RUNTIME_ERRORS:
        return False
    return True


def _check_operators(model: ModelProto, display_name: str) -> None:
    known_operators = {(schema.domain, schema.name) for schema in onnxruntime_pybind11_state.get_all_operator_schema()}
    known_operators |= {(function.domain, function.name) for function in model.functions}
    for node in graphs.iter_nodes(model):
        if ("" if node.domain == "ai.onnx" else node.domain, node.op_type) not in known_operators:
            raise ModelError(
                f"{display_name} needs the custom operator {f'{node.domain}:{node.op_type}'.lstrip(':')!r} "
                f"(node {node.name or ''.join(node.output[:1])!r}), which onnxruntime lacks; "
                "export it with standard operators"
            )


def _read_input_signature(value: ValueInfoProto, display_name: str, controls_timing: bool) -> InputSignature:
    tensor_type = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type) if tensor_type.elem_type else None
    if dtype is None or dtype.type.__module__ != "numpy":
        type_name = dtype.name if dtype else (value.type.WhichOneof("value") or "no type").removesuffix("_type")
        raise ModelError(
            f"{display_name}: input {value.name!r} is of type {type_name}, which cannot be fed; "
            "export it with tensors of NumPy's types for inputs"
        )
    # Some exporters write a dynamic dimension as -1 or 0.
    dims = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor_type.shape.dim)
    dtype_name = "str" if dtype.kind == "O" else dtype.name
    return InputSignature(value.name, dtype_name, dims if tensor_type.HasField("shape") else None, controls_timing)


def _get_external_file_sizes(model: ModelProto, display_name: str) -> dict[str, int]:
    """Return the minimum size in bytes of each external weights file, by location."""
    sizes: dict[str, int] = {}
    for tensor in graphs.iter_tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            info = {entry.key: entry.value for entry in tensor.external_data}
            byte_range = [info.get("offset", "0"), info.get("length", "0")]
            if "location" not in info or not all(number.isdecimal() for number in byte_range):
                raise ModelError(
                    f"{display_name} is corrupt: tensor {tensor.name!r} has no valid location; export it again"
                )
            sizes[info["location"]] = max(sizes.get(info["location"], 0), sum(map(int, byte_range)))
    return sizes


def _get_inexact_reason(model: ModelProto) -> str | None:
    nodes = list(graphs.iter_nodes(model))
    if any(node.op_type.startswith(graphs.RANDOM_OPERATOR_PREFIXES) for node in nodes):
        return "random"
    if any(substring in node.op_type for node in nodes for substring in _QUANTIZED_OPERATOR_SUBSTRINGS):
        return "quantised"
    element_types = {tensor.data_type for tensor in graphs.iter_tensors(model)}
    element_types |= {value.type.tensor_type.elem_type for value in model.graph.input}
    element_types |= {graphs.get_attribute(node, "to") for node in nodes if node.op_type == "Cast"}
    return "half-precision" if element_types.intersection(_HALF_PRECISION_TYPES) else None
