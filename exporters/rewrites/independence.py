"""Static analysis that proves, from operators and axes, that an image's outputs depend only on that image."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import onnx
from onnx import numpy_helper

from exporters.graph import graphs
from exporters.graph.shapes import Shape
from exporters.graph.static_shapes import collect_constants, get_opset_version, infer_shapes
from exporters.rewrites.graph import Node, NodeKind
from exporters.rewrites.read import MIN_OPSET, UNARY_OPERATORS

ELEMENTWISE = {
    *UNARY_OPERATORS,
    *("Abs", "Add", "And", "Cast", "Ceil", "Celu", "Cos", "Div", "Equal", "Erf", "Exp", "Floor", "Greater"),
    *("GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Not"),
    *("Or", "Pow", "PRelu", "Reciprocal", "Round", "Sign", "Sin", "Softsign", "Sqrt", "Sub", "Sum", "Where"),
}
PER_IMAGE = {  # these treat the first axis of their first input as the batch
    *("AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace", "GlobalAveragePool"),
    *("GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN", "MaxPool", "QLinearConv", "SpaceToDepth"),
}
RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
REDUCTIONS = {f"Reduce{name}" for name in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")}
SLICE_PARAMETERS = ("starts", "ends", "axes", "steps")
MIN_UNBOUNDED_SLICE_END = 10**9  # exporters encode an unbounded slice end as at least this value
MIN_SINGLE_AXIS_SOFTMAX_OPSET = 13  # before this opset, Softmax spans every axis from `axis` on


def find_independent_batch_axes(
    model: onnx.ModelProto, shapes: Mapping[str, Shape], input_axes: Mapping[str, int]
) -> dict[str, int] | None:
    """Return the batch axis of every output, or None if images may interact or the batch size is fixed."""
    if not input_axes or get_opset_version(model) < MIN_OPSET:
        return None
    batch_size = next(shapes[name][axis] for name, axis in input_axes.items())
    shape_maps = []
    for size in (batch_size + 1, batch_size + 2):  # two sizes distinguish the batch axis from a static axis
        resized = {name: _replace_dimension(shapes[name], axis, size) for name, axis in input_axes.items()}
        shape_maps.append(infer_shapes(model, {**shapes, **resized})[0])
    analysis = _BatchAxisAnalysis(
        shape_maps, batch_size + 1, collect_constants(model, shapes), get_opset_version(model), dict(input_axes), set()
    )
    for proto in model.graph.node:
        if any(graphs.iter_subgraphs(proto)) or not analysis.propagate_batch_axis(
            Node(NodeKind.OPAQUE, (*proto.input,), (*proto.output,), proto)
        ):
            return None
    outputs = [output.name for output in model.graph.output]
    return {name: analysis.axes[name] for name in outputs} if all(name in analysis.axes for name in outputs) else None


def _replace_dimension(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass
class _BatchAxisAnalysis:
    shape_maps: list[dict[str, Shape]]  # tensor shapes at `batch_size` and at `batch_size` + 1
    batch_size: int
    constants: dict[str, onnx.TensorProto]
    opset: int
    axes: dict[str, int]  # the batch axis of every batched tensor
    shape_derived: set[str]  # tensors computed from shapes, whose values may depend on the batch size

    def propagate_batch_axis(self, node: Node) -> bool:
        """Record the batch axis of the outputs of `node`. Return False if independence cannot be proved."""
        if not node.op or node.op.startswith(("Random", "Bernoulli", "Multinomial")):
            return False
        batched_inputs = [name for name in node.inputs if name in self.axes]
        shape_derived_inputs = self.shape_derived.intersection(node.inputs)
        if node.op == "Shape" or not batched_inputs:
            if batched_inputs or shape_derived_inputs:
                self.shape_derived.update(node.outputs)
            return True
        outputs = [name for name in node.outputs if name]
        if shape_derived_inputs and node.op not in ("Reshape", "Expand"):
            return False
        if not all(name in shape_map for shape_map in self.shape_maps for name in [*node.dependencies, *outputs]):
            return False
        if len(outputs) > 1 and node.op != "Split":
            return False
        for name in outputs:
            shape, next_shape = (shape_map[name] for shape_map in self.shape_maps)
            candidate_axes = [axis for axis, size in enumerate(shape) if size == self.batch_size]
            candidate_axes = [
                axis for axis in candidate_axes if next_shape == _replace_dimension(shape, axis, self.batch_size + 1)
            ]
            if not candidate_axes or not self._isolates_images(node, batched_inputs, candidate_axes[0]):
                return False
            self.axes[name] = candidate_axes[0]
        return True

    def _isolates_images(self, node: Node, batched_inputs: list[str], output_axis: int) -> bool:
        """Return True if `node` does not mix images. `output_axis` is the output's batch axis."""
        shapes = self.shape_maps[0]
        rank = len(shapes[node.output])
        if node.op in ELEMENTWISE or (node.op == "Expand" and batched_inputs == [node.input]):
            operands = node.dependencies[:1] if node.op == "Expand" else node.dependencies
            return all(self._is_batch_aligned(name, output_axis - rank) for name in operands)
        if node.op == "Concat":
            return node.get_attribute("axis") % rank != output_axis and all(
                self.axes.get(name) == output_axis for name in node.inputs
            )
        if node.op == "MatMul":
            return self._is_matmul_isolated(node, output_axis - rank)
        if node.op == "Gather" and batched_inputs == [node.inputs[1]]:  # an embedding lookup
            return True
        if batched_inputs != [node.input]:
            return False
        axis, input_shape = self.axes[node.input], shapes[node.input]
        if node.op in RESHAPES:
            return prod(input_shape[:axis]) == prod(shapes[node.output][:output_axis])
        if node.op == "Gemm":
            return (
                axis == 0
                and not node.get_attribute("transA")
                and all(self._is_batch_aligned(name, -2) for name in node.dependencies[2:])
            )
        affected_axes = self._find_affected_axes(node, len(input_shape))
        return affected_axes is not None and axis not in [
            affected_axis % len(input_shape) for affected_axis in affected_axes
        ]

    def _is_batch_aligned(self, name: str, negative_axis: int) -> bool:
        """Return True if the batch axis of `name` is `negative_axis`, or `name` is broadcast along that axis."""
        shape = self.shape_maps[0][name]
        if name in self.axes:
            return self.axes[name] - len(shape) == negative_axis
        return len(shape) < -negative_axis or shape[negative_axis] == 1

    def _is_matmul_isolated(self, node: Node, negative_axis: int) -> bool:
        left, right = node.inputs
        if min(len(self.shape_maps[0][name]) for name in node.inputs) < 2:
            return False
        if negative_axis == -2:
            return right not in self.axes and self._is_batch_aligned(left, negative_axis)
        return (
            negative_axis < -2
            and self._is_batch_aligned(left, negative_axis)
            and self._is_batch_aligned(right, negative_axis)
        )

    def _find_affected_axes(self, node: Node, rank: int) -> list[int] | None:
        """Return the axes along which `node` mixes or moves values, or None if they are unknown."""
        match node.op:
            case op if op in PER_IMAGE:
                return None if node.get_attribute("training_mode") else list(range(1, rank))
            case "Transpose":
                return []
            case "Dropout":
                return None if any(node.inputs[2:]) else []
            case "QuantizeLinear" | "DequantizeLinear":
                return [node.get_attribute("axis", 1)] if prod(self.shape_maps[0][node.inputs[1]]) > 1 else []
            case "Softmax" | "LogSoftmax" if self.opset < MIN_SINGLE_AXIS_SOFTMAX_OPSET:
                return list(range(node.get_attribute("axis", 1) % rank, rank))
            case "Softmax" | "LogSoftmax" | "LpNormalization":
                return [node.get_attribute("axis", -1)]
            case "LayerNormalization":
                return list(range(node.get_attribute("axis", -1) % rank, rank))
            case "ArgMax" | "ArgMin" | "Gather" | "Split":
                return [node.get_attribute("axis", 0)]
            case op if op in REDUCTIONS:
                return self._get_list_parameter(node, "axes", 1) or None
            case "Slice":
                return self._find_sliced_axes(node)
            case "Pad" if not any(node.inputs[3:]):
                pads = self._get_list_parameter(node, "pads", 1)
                return [axis for axis in range(rank) if any(pads[axis::rank])] if pads else None
            case "Resize" | "Upsample" if node.get_attribute("coordinate_transformation_mode") != b"tf_crop_and_resize":
                input_shape, output_shape = self.shape_maps[0][node.input], self.shape_maps[0][node.output]
                scales = self._get_list_parameter(node, "scales", min(2, len(node.inputs) - 1))
                if len(scales) == rank:
                    return [
                        axis for axis in range(rank) if scales[axis] != 1 or input_shape[axis] != output_shape[axis]
                    ]
        return None

    def _find_sliced_axes(self, node: Node) -> list[int] | None:
        """Return the axes that a Slice changes, or None if unknown. Converters also list axes that are not sliced."""
        starts, ends, axes, steps = (
            self._get_list_parameter(node, name, position) for position, name in enumerate(SLICE_PARAMETERS, 1)
        )
        steps = steps if any(node.inputs[4:]) else [1] * len(axes)
        if not 0 < len(axes) == len(starts) == len(ends) == len(steps):
            return None
        spans = zip(axes, starts, ends, steps, strict=True)
        return [axis for axis, start, end, step in spans if start != 0 or end < MIN_UNBOUNDED_SLICE_END or step != 1]

    def _get_list_parameter(self, node: Node, name: str, position: int) -> list[int]:
        """Return the attribute `name` (old opsets) or the constant input at `position`; empty if unknown."""
        source = node.inputs[position] if position < len(node.inputs) else ""
        if source in self.constants and self.constants[source].data_location != onnx.TensorProto.EXTERNAL:
            return list(numpy_helper.to_array(self.constants[source]).ravel())
        return list(node.get_attribute(name, []))
