"""Static shape inference, for code that transforms a graph.

Counts use `shapes.observe_shapes`, which runs the model. Rewrites cannot: they also need element types, which a run
does not report, and the batch independence analysis needs shapes at batch sizes at which the model may not run. Pools
are normalized first, because ONNX and onnxruntime disagree on their output sizes.
"""

from collections.abc import Mapping
from math import prod

import onnx
from onnx import helper, version_converter

from exporters.graph import graphs
from exporters.graph.shapes import Shape

MIN_DATA_PROPAGATION_OPSET = 14  # the first opset in which inference resolves x.view(x.size(0), -1)


def collect_constants(model: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> dict[str, onnx.TensorProto]:
    """Return the constant tensors by name. Initializers declared as inputs are included unless in `input_shapes`."""
    constants = {name: tensor for name, tensor in graphs.get_constants(model.graph).items() if name not in input_shapes}
    for node in model.graph.node:
        if node.op_type == "Identity" and node.input[0] in constants:  # exporters share a weight through Identity
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def infer_shapes(model: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], set[str]]:
    """Return the shapes that `input_shapes` determine, and the names of the float32 tensors."""
    input_infos = [
        helper.make_tensor_value_info(
            value_info.name, value_info.type.tensor_type.elem_type, input_shapes[value_info.name]
        )
        for value_info in model.graph.input
        if value_info.name in input_shapes
    ]
    initializers = [tensor for tensor in model.graph.initializer if tensor.name not in input_shapes]
    small_tensors = [tensor for tensor in initializers if prod(tensor.dims) <= graphs.MAX_SHAPE_TENSOR_SIZE]
    large_tensor_infos = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in initializers
        if prod(tensor.dims) > graphs.MAX_SHAPE_TENSOR_SIZE
    ]
    weightless_model = helper.make_model(
        helper.make_graph(model.graph.node, "shapes", input_infos + large_tensor_infos, [], small_tensors),
        opset_imports=model.opset_import,
        functions=model.functions,
    )
    try:
        converted = _upgrade_opset(weightless_model)
        del converted.graph.value_info[:]  # the converter records the shapes that it inferred
        for node in converted.graph.node:
            _normalize_pool(node)
        inferred = onnx.shape_inference.infer_shapes(converted, data_prop=True)
        value_infos = [*weightless_model.graph.input, *inferred.graph.value_info]
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}, set()
    shapes = {tensor.name: tuple(tensor.dims) for tensor in small_tensors}
    float_names = {tensor.name for tensor in small_tensors if tensor.data_type == onnx.TensorProto.FLOAT}
    for value_info in value_infos:
        tensor = value_info.type.tensor_type
        if tensor.elem_type == onnx.TensorProto.FLOAT:
            float_names.add(value_info.name)
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            shapes[value_info.name] = tuple(dim.dim_value for dim in tensor.shape.dim)
    return shapes, float_names


def _normalize_pool(node: onnx.NodeProto) -> None:
    """Edit a pool in place, so that ONNX infers the output size that onnxruntime computes, or no size."""
    if node.op_type not in ("MaxPool", "AveragePool", "LpPool"):
        return
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    kernel = attributes.get("kernel_shape", [])
    rank = len(kernel)
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    is_same_padding = attributes.get("auto_pad", b"").startswith(b"SAME")
    if is_same_padding and max(dilations, default=1) > 1:  # onnxruntime computes this padding without the dilation
        node.op_type = "PoolOfUnknownSize"
    if attributes.pop("ceil_mode", 0) and not is_same_padding:
        # ceil_mode adds stride - 1 of end padding, but onnxruntime drops a window that starts in the padding.
        pads = attributes.get("pads", [0] * 2 * rank)
        end_pads = [
            min(pads[rank + axis] + strides[axis] - 1, (kernel[axis] - 1) * dilations[axis]) for axis in range(rank)
        ]
        attributes |= {"pads": pads[:rank] + end_pads, "auto_pad": b"NOTSET"}
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())


def _upgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` converted to MIN_DATA_PROPAGATION_OPSET, or unchanged if it is newer or conversion fails."""
    if not 0 < get_opset_version(model) < MIN_DATA_PROPAGATION_OPSET:
        return model
    try:
        return version_converter.convert_version(model, MIN_DATA_PROPAGATION_OPSET)
    except (RuntimeError, version_converter.ConvertError):
        return model


def get_opset_version(model: onnx.ModelProto) -> int:
    """Return the opset version of the default domain, or 0 if `model` does not import it."""
    return min((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=0)
