"""Static int8 quantization in the QDQ format. Call `quantize_model` through `child_process`."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from exporters.errors import ModelError
from exporters.graph import graphs
from exporters.graph.shapes import Feed
from exporters.graph.static_shapes import get_opset_version
from exporters.model import Model
from exporters.variants.candidates import GraphVariant, GraphVariants, create_feeds, find_output_axes

MAX_CALIBRATION_BATCH = 32
MAX_CALIBRATION_BATCH_BYTES = 2_000_000  # of input; calibration keeps every activation of a batch in memory
MIN_OPSET, MIN_IR_VERSION = 13, 7  # for per-channel weight scales
MAX_RANGE_RATIO = 16  # above it, a shared int8 scale leaves the smaller range fewer than 16 levels
CHANNEL_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1}  # of the output of each linear operator


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterator[Feed]) -> None:
        self._batches = batches

    def get_next(self) -> Feed | None:
        return next(self._batches, None)


def quantize_model(model: Model, samples_path: Path, reduce_range: bool, output_directory: Path) -> GraphVariants:
    """Quantize `model`, with activation ranges calibrated on the samples of its first input in `samples_path`.

    `reduce_range` limits the weights to 7 bits, for processors on which 8-bit products overflow the accumulator.
    """
    if model.inexact:
        raise ModelError(f"cannot quantize {model.name}: it is {model.inexact}; tune it without --int8")
    proto = onnx.load(model.path)
    output_axes = find_output_axes(model, proto)
    float_path, int8_path = output_directory / "float.onnx", output_directory / "int8.onnx"
    proto = _preprocess_model(proto, {spec.name for spec in model.inputs}, float_path)
    float_nodes = _normalize_gemms(proto.graph) | _select_float_nodes(proto, _iterate_batches(model, samples_path))
    if all(node.name in float_nodes for node in proto.graph.node if node.op_type in CHANNEL_AXES):
        raise ModelError(
            f"cannot quantize {model.name}: its main graph has no convolution or matrix product "
            "whose channels can share an int8 scale; tune it without --int8"
        )
    onnx.save(proto, float_path)
    quantization.quantize_static(
        float_path,
        int8_path,
        _CalibrationReader(_iterate_batches(model, samples_path)),
        per_channel=True,
        reduce_range=reduce_range,
        nodes_to_exclude=sorted(float_nodes),
    )
    return GraphVariants(
        [GraphVariant(int8_path, ("int8 with 7-bit weights" if reduce_range else "int8",))], output_axes
    )


def _iterate_batches(model: Model, samples_path: Path) -> Iterator[Feed]:
    samples, first_input = np.load(samples_path, mmap_mode="r"), model.inputs[0]
    batch_size = model.batch
    if model.resizable:
        batch_size = min(MAX_CALIBRATION_BATCH, len(samples), max(1, MAX_CALIBRATION_BATCH_BYTES // samples[0].nbytes))
    feeds = create_feeds(model, batch_size)
    for start in range(0, len(samples), batch_size):
        batch = samples.take(range(start, start + batch_size), 0, mode="wrap")
        yield {**feeds, first_input.name: np.array(batch, first_input.dtype)}


def _preprocess_model(proto: onnx.ModelProto, input_names: set[str], temp_path: Path) -> onnx.ModelProto:
    """Upgrade the opset, fold constants and BatchNormalization, and give every node a unique name."""
    # An initializer that is also an input is not constant. The quantizer requires exactly one import of ai.onnx.
    inputs = [value for value in proto.graph.input if value.name in input_names]
    opset = get_opset_version(proto)
    other_imports = [entry for entry in proto.opset_import if entry.domain not in ("", "ai.onnx")]
    del proto.graph.input[:], proto.opset_import[:]
    proto.graph.input.extend(inputs)
    proto.opset_import.extend([onnx.helper.make_opsetid("", opset or MIN_OPSET), *other_imports])
    proto.ir_version = max(proto.ir_version, MIN_IR_VERSION)
    del proto.graph.value_info[:]
    if get_opset_version(proto) < MIN_OPSET:
        proto = onnx.version_converter.convert_version(proto, MIN_OPSET)
    # quant_pre_process needs a path: it strips the weights from a ModelProto, and then fails on most models.
    onnx.save(proto, temp_path)
    quantization.quant_pre_process(temp_path, temp_path, skip_symbolic_shape=True)
    proto = onnx.load(temp_path)
    for index, node in enumerate(proto.graph.node):  # nodes are excluded by name, which is optional in ONNX
        node.name = f"{node.name or node.op_type}_{index}"
    return proto


def _normalize_gemms(graph: onnx.GraphProto) -> set[str]:
    """Fold each Gemm's alpha and beta into its constants, and make its bias 1-D, as the quantizer assumes.

    Return the names of the Gemm nodes for which that is impossible.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    unsupported_nodes = set()
    for node in (node for node in graph.node if node.op_type == "Gemm"):
        tensors = [initializers.get(name) for name in node.input[1:] if name]
        arrays = [numpy_helper.to_array(tensor) for tensor in tensors if tensor is not None]
        if len(arrays) < len(tensors) or any(bias.ndim == 2 and len(bias) > 1 for bias in arrays[1:]):
            unsupported_nodes.add(node.name)
            continue
        output_count = arrays[0].shape[0 if graphs.get_attribute(node, "transB") else 1]
        arrays[1:] = [np.broadcast_to(bias.ravel(), output_count) for bias in arrays[1:]]
        for index, (array, factor_name) in enumerate(zip(arrays, ("alpha", "beta"), strict=False), start=1):
            node.input[index] = f"{node.name}_constant_{index}"  # a copy, since another node may share the original
            scaled = (array * graphs.get_attribute(node, factor_name, 1.0)).astype(array.dtype)
            graph.initializer.append(numpy_helper.from_array(scaled, node.input[index]))
        for attribute in node.attribute:
            if attribute.name in ("alpha", "beta"):
                attribute.f = 1.0
    return unsupported_nodes


def _select_float_nodes(proto: onnx.ModelProto, batches: Iterable[Feed]) -> set[str]:
    """Return the names of the nodes to keep in float32, because an int8 activation has one scale for all channels.

    These are the nodes after the last linear layers, and the producer and consumers of each tensor that mixes ranges:
    the output of a head layer or of a Concat. Inner layers are not tested, since they often have near-dead channels.
    """
    graph = proto.graph
    layers = [node for node in graph.node if node.op_type in CHANNEL_AXES]
    layer_inputs = _find_ancestors(graph, (name for node in layers for name in node.input))
    head_tensors = _find_ancestors(graph, (value.name for value in graph.output), CHANNEL_AXES)
    head_axes = {node.output[0]: CHANNEL_AXES[node.op_type] for node in layers if node.output[0] in head_tensors}
    concats = [node for node in graph.node if node.op_type == "Concat" and node.output[0] in layer_inputs]
    ranges = _measure_ranges(proto, {name: None for node in concats for name in node.input} | head_axes, batches)
    mixed_tensors = [name for name in head_axes if _has_mixed_ranges(ranges[name])]
    mixed_tensors += [
        node.output[0] for node in concats if _has_mixed_ranges(np.array([ranges[name].max() for name in node.input]))
    ]
    float_tensors = graphs.find_downstream_tensors(graph, mixed_tensors, (*CHANNEL_AXES, "Shape"))
    return {
        node.name
        for node in graph.node
        if float_tensors.intersection([*node.input, *node.output])
        or (node.op_type not in CHANNEL_AXES and layer_inputs.isdisjoint(node.output))
    }


def _find_ancestors(graph: onnx.GraphProto, names: Iterable[str], stop_operators: Iterable[str] = ()) -> set[str]:
    """Return `names` and the tensors that they are computed from, other than through `stop_operators`."""
    ancestors = set(filter(None, names))
    for node in reversed(graph.node):
        if node.op_type not in stop_operators and ancestors.intersection(node.output):
            ancestors.update(name for inner_node in graphs.walk_nodes([node]) for name in inner_node.input if name)
    return ancestors


def _measure_ranges(
    proto: onnx.ModelProto, channel_axes: Mapping[str, int | None], batches: Iterable[Feed]
) -> dict[str, np.ndarray]:
    """Return each named tensor's maximum magnitude: per channel, or in total if its axis is None. Integers give 0."""
    if not channel_axes:
        return {}
    instrumented = onnx.ModelProto()
    instrumented.CopyFrom(proto)
    output_names = {value.name for value in proto.graph.output}
    instrumented.graph.output.extend(onnx.ValueInfoProto(name=name) for name in channel_axes.keys() - output_names)
    session = graphs.create_session(instrumented)
    ranges = {name: np.zeros(1) for name in channel_axes}
    for feeds in batches:
        for (name, axis), tensor in zip(channel_axes.items(), session.run(list(channel_axes), feeds), strict=True):
            if tensor.dtype.kind == "f" and tensor.size:
                channels = tensor.reshape(1, -1) if axis is None or tensor.ndim < 2 else np.moveaxis(tensor, axis, 0)
                ranges[name] = np.maximum(ranges[name], np.abs(channels).reshape(len(channels), -1).max(axis=1))
    return ranges


def _has_mixed_ranges(ranges: np.ndarray) -> bool:
    """Return True if `ranges` differ by more than MAX_RANGE_RATIO. Zeros are ignored: int8 represents 0 exactly."""
    return bool(ranges.max() > MAX_RANGE_RATIO * ranges[ranges > 0].min(initial=np.inf))
