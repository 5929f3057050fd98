"""Export an arbitrary module with PyTorch's ONNX exporter."""

import ast
import inspect
import io
from collections import Counter

import onnx
import onnxscript.optimizer
import torch
from onnxscript import ir
from torch import nn

from exporters.graph import graphs
from exporters.pytorch.translate import BATCH_DIM_NAME


def trace_module(
    module: nn.Module, examples: dict[str, torch.Tensor], opset: int, batch_axes: dict[str, int | None] | None
) -> onnx.ModelProto:
    """Return the graph of `module`. `batch_axes` has the dynamic axis of each input, or is None for static shapes."""
    if isinstance(module, torch.jit.ScriptModule):
        return _convert_torchscript(module, examples, opset, batch_axes or {})
    dynamic_shapes: tuple[object, ...] = tuple(
        None if axis is None else {axis: torch.export.Dim.DYNAMIC} for axis in (batch_axes or {}).values()
    )
    parameters = inspect.signature(module.forward).parameters.values()
    if [parameter.kind for parameter in parameters][:1] == [inspect.Parameter.VAR_POSITIONAL]:
        dynamic_shapes = (dynamic_shapes,)
    # The exporter's own optimiser is off because it folds BatchNormalization away and merges equal weights.
    program = torch.onnx.export(
        module,
        tuple(examples.values()),
        dynamo=True,
        opset_version=opset,
        optimize=False,
        verbose=False,
        input_names=list(examples),
        dynamic_shapes=dynamic_shapes if batch_axes else None,
    )
    assert program is not None
    _simplify_model(program.model)
    model = ir.to_proto(program.model)
    _name_nodes_by_module(model.graph)
    _strip_metadata(model)
    if batch_axes:
        _rename_batch_dim(model.graph, BATCH_DIM_NAME)
    return model


def _convert_torchscript(
    module: nn.Module, examples: dict[str, torch.Tensor], opset: int, batch_axes: dict[str, int | None]
) -> onnx.ModelProto:
    """Use PyTorch's TorchScript-based exporter, since the default one rejects a ScriptModule."""
    buffer = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(examples.values()),
        buffer,  # type: ignore[arg-type]
        dynamo=False,
        opset_version=opset,
        do_constant_folding=False,  # it would fold BatchNormalization away
        input_names=list(examples),
        dynamic_axes={name: {axis: BATCH_DIM_NAME} for name, axis in batch_axes.items() if axis is not None},
    )
    model = onnx.load_from_string(buffer.getvalue())
    _strip_metadata(model)
    return model


def _simplify_model(model: ir.Model) -> None:
    weight_names = set(model.graph.initializers)
    onnxscript.optimizer.inline(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    for node in model.graph:
        # The exporter adds a zero bias to a convolution without one, which would count as parameters.
        if node.op_type in ("Conv", "ConvTranspose") and len(node.inputs) == 3:
            bias = node.inputs[2]
            is_zero = bias is not None and bias.const_value is not None and not bias.const_value.numpy().any()
            if bias is not None and is_zero and bias.name not in weight_names:
                node.replace_input_with(2, None)
    onnxscript.optimizer.remove_unused_nodes(model)


def _name_nodes_by_module(graph: onnx.GraphProto) -> None:
    scopes = []
    for node in graph.node:
        scope_list = {entry.key: entry.value for entry in node.metadata_props}.get("pkg.torch.onnx.name_scopes", "[]")
        modules = ast.literal_eval(scope_list)[:-1]  # the last is the call itself
        scopes.append(modules[-1] if modules and not modules[-1].startswith("_empty") else "")
    node_counts = Counter(scope for scope, node in zip(scopes, graph.node, strict=True) if node.op_type != "Constant")
    name_counts: Counter[str] = Counter()
    for scope, node in zip(scopes, graph.node, strict=True):
        is_only_node = scope and node_counts[scope] == 1 and node.op_type != "Constant"
        name = scope if is_only_node else f"{scope}/{node.op_type}".lstrip("/")
        name_counts[name] += 1
        node.name = name if name_counts[name] == 1 else f"{name}#{name_counts[name]}"


def _strip_metadata(model: onnx.ModelProto) -> None:
    """Remove the exporter's metadata, which contains stack traces with local paths.

    onnx-ir's ClearMetadataAndDocStringPass is not enough: it skips inputs, outputs and initializers.
    """
    for graph in graphs.list_graphs(model):
        del graph.value_info[:]
        for message in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
            message.ClearField("metadata_props")
            message.ClearField("doc_string")


def _rename_batch_dim(graph: onnx.GraphProto, batch_dim_name: str) -> None:
    symbols = {dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim} - {""}
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in symbols:
                dim.dim_param = batch_dim_name
