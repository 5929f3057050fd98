"""Translate a network of standard layers directly from its torch.fx graph to ONNX.

This takes milliseconds. PyTorch's exporter takes seconds per network, and would dominate the first run of the zoo.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from torch import fx, nn

BATCH_DIM_NAME = "batch"
OUTPUT_NAME = "output"
_ARITHMETIC_OPERATORS: dict[object, str] = {operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul"}


class UnsupportedModuleError(Exception):
    """The module needs PyTorch's own exporter."""


def translate_module(module: nn.Module, examples: dict[str, torch.Tensor]) -> GraphProto:
    """Return the graph of `module`, which is in eval mode, for inputs shaped like `examples` at any batch size."""
    try:
        traced = fx.symbolic_trace(module)
    except Exception as error:  # forward() may raise any exception when called with torch.fx proxies
        raise UnsupportedModuleError from error
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    result = interpreter.run(*examples.values())
    writer = _GraphWriter()
    inputs = list(examples)
    tensor_names: dict[fx.Node, str] = {}
    for node in traced.graph.nodes:
        args: Any = fx.map_arg(node.args, tensor_names.__getitem__)
        if node.kwargs:
            raise UnsupportedModuleError
        if node.op == "placeholder" and inputs:
            tensor_names[node] = inputs.pop(0)
        elif node.op == "get_attr" and getattr(interpreter.env[node], "dtype", None) == torch.float32:
            tensor_names[node] = writer.add_initializer(str(node.target), interpreter.env[node].detach().numpy())
        elif node.op == "call_module":
            name = str(node.target)
            tensor_names[node] = writer.add_layer(
                name, module.get_submodule(name), args[0], interpreter.env[node.args[0]].shape
            )
        elif node.op == "call_function":
            scope = [path for path, _ in node.meta.get("nn_module_stack", {}).values()][-1:]
            tensor_names[node] = writer.add_function("".join(f"{path}." for path in scope), node.target, args)
        elif node.op != "output" or not writer.nodes or args != (writer.nodes[-1].output[0],):
            raise UnsupportedModuleError
    writer.nodes[-1].output[0] = OUTPUT_NAME
    value_infos = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH_DIM_NAME, *tensor.shape[1:]])
        for name, tensor in (*examples.items(), (OUTPUT_NAME, result))
    ]
    return helper.make_graph(
        writer.nodes, type(module).__name__, value_infos[:-1], value_infos[-1:], [*writer.weights.values()]
    )


class _GraphWriter:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, TensorProto] = {}
        self._name_counts: dict[str, int] = {}

    def add_node(self, name: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._name_counts[name] = self._name_counts.get(name, 0) + 1
        if self._name_counts[name] > 1:
            name = f"{name}_{self._name_counts[name]}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def add_initializer(self, name: str, array: Any) -> str:
        self.weights[name] = numpy_helper.from_array(np.asarray(array), name)
        return name

    def add_function(self, scope: str, target: object, args: tuple[Any, ...]) -> str:
        if target in _ARITHMETIC_OPERATORS and all(isinstance(arg, str) for arg in args):
            return self.add_node(scope + _ARITHMETIC_OPERATORS[target].lower(), _ARITHMETIC_OPERATORS[target], *args)
        if target is torch.cat and len(args) == 2:
            return self.add_node(f"{scope}concat", "Concat", *args[0], axis=args[1])
        raise UnsupportedModuleError

    def add_layer(self, name: str, layer: nn.Module, input_name: str, shape: torch.Size) -> str:
        if type(layer) in (nn.Identity, nn.Dropout):
            return input_name
        if type(layer) is nn.ChannelShuffle:
            return self._add_channel_shuffle(name, layer.groups, input_name, shape)
        translation = _LAYER_TRANSLATORS[type(layer)](layer) if type(layer) in _LAYER_TRANSLATORS else None
        if translation is None or (type(layer) is nn.Linear and len(shape) != 2):
            raise UnsupportedModuleError
        op_type, attributes = translation
        weight_names = [
            self.add_initializer(f"{name}.{key}", tensor.detach().numpy())
            for key in ("weight", "bias", "running_mean", "running_var")
            if (tensor := getattr(layer, key, None)) is not None
        ]
        return self.add_node(name, op_type, input_name, *weight_names, **attributes)

    def _add_channel_shuffle(self, name: str, groups: int, input_name: str, shape: torch.Size) -> str:
        _, channels, *size = shape
        split_shape = self.add_initializer(
            f"{name}.split_shape", np.array([0, groups, channels // groups, *size], np.int64)
        )
        input_name = self.add_node(f"{name}.split", "Reshape", input_name, split_shape)
        input_name = self.add_node(f"{name}.swap", "Transpose", input_name, perm=[0, 2, 1, *range(3, 3 + len(size))])
        return self.add_node(
            f"{name}.join",
            "Reshape",
            input_name,
            self.add_initializer(f"{name}.shape", np.array([0, channels, *size], np.int64)),
        )


_Operator = tuple[str, dict[str, Any]] | None  # (op_type, attributes), or None if the layer's options are unsupported


def _convert_to_pair(size: int | tuple[int, int]) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


def _get_window_attributes(layer: Any) -> dict[str, Any]:
    return {
        "kernel_shape": _convert_to_pair(layer.kernel_size),
        "strides": _convert_to_pair(layer.stride),
        "pads": _convert_to_pair(layer.padding) * 2,
    }


def _translate_conv(layer: nn.Conv2d) -> _Operator:
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return None
    return "Conv", {**_get_window_attributes(layer), "dilations": list(layer.dilation), "group": layer.groups}


def _translate_average_pool(layer: nn.AvgPool2d) -> _Operator:
    if layer.ceil_mode or layer.divisor_override:
        return None
    return "AveragePool", {**_get_window_attributes(layer), "count_include_pad": int(layer.count_include_pad)}


def _translate_max_pool(layer: nn.MaxPool2d) -> _Operator:
    return (
        None
        if layer.ceil_mode or layer.return_indices or layer.dilation != 1
        else ("MaxPool", _get_window_attributes(layer))
    )


def _translate_batch_norm(layer: nn.BatchNorm2d) -> _Operator:
    return ("BatchNormalization", {"epsilon": layer.eps}) if layer.affine and layer.track_running_stats else None


_LAYER_TRANSLATORS: dict[type, Callable[[Any], _Operator]] = {
    nn.Conv2d: _translate_conv,
    nn.AvgPool2d: _translate_average_pool,
    nn.MaxPool2d: _translate_max_pool,
    nn.BatchNorm2d: _translate_batch_norm,
    nn.Linear: lambda layer: ("Gemm", {"transB": 1}),
    nn.ReLU: lambda layer: ("Relu", {}),
    nn.ELU: lambda layer: ("Elu", {"alpha": layer.alpha}),
    nn.LeakyReLU: lambda layer: ("LeakyRelu", {"alpha": layer.negative_slope}),
    nn.AdaptiveAvgPool2d: lambda layer: (
        ("GlobalAveragePool", {}) if _convert_to_pair(layer.output_size) == [1, 1] else None
    ),
    nn.Flatten: lambda layer: ("Flatten", {}) if (layer.start_dim, layer.end_dim) == (1, -1) else None,
}
