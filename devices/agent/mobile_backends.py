"""The backends of ncnn and LiteRT, whose tensors differ from the original model's in name, layout or batch axis."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from .messages import ModelSpec, RuntimeTensor

if TYPE_CHECKING:
    from .backends import Feeds, RunFunction


def _create_run_function(
    spec: ModelSpec,
    outputs: Sequence[RuntimeTensor],
    wrap_input: Callable[[Any], Any],
    run_call: Callable[[list[Any]], list[Any]],
) -> RunFunction:
    """Return a function that runs a whole batch, with `run_call` for each image or for all of them.

    Inputs are converted to the runtime's layout only when `feeds` changes, which keeps that out of the timed calls.
    """
    prepared_feeds: Feeds | None = None
    calls: list[list[Any]] = []

    def prepare_calls(feeds: Feeds) -> list[list[Any]]:
        batch_sizes = [feeds[item.name].shape[item.batch_axis] for item in spec.inputs if item.batch_axis is not None]
        prepared: list[list[Any]] = [[] for _ in range(batch_sizes[0] if spec.per_image and batch_sizes else 1)]
        for item, tensor in zip(spec.inputs, spec.runtime_inputs):
            for index, arguments in enumerate(prepared):
                array = feeds[item.name]
                if spec.per_image and item.batch_axis is not None:
                    array = array.take([index], item.batch_axis)
                arguments.append(
                    wrap_input(np.array(array.transpose(tensor.axes) if tensor.axes else array, order="C"))
                )
        return prepared

    def run_batch(feeds: Feeds) -> list[Any]:
        nonlocal prepared_feeds, calls
        if feeds is not prepared_feeds:
            prepared_feeds, calls = feeds, prepare_calls(feeds)
        results = [run_call(arguments) for arguments in calls]
        return [_join_outputs(arrays, tensor) for tensor, arrays in zip(outputs, zip(*results))]

    return run_batch


def _join_outputs(arrays: Sequence[Any], tensor: RuntimeTensor) -> Any:
    """Return the outputs of all calls in the original model's layout."""
    join = np.concatenate if arrays[0].ndim else np.stack
    joined = join(arrays) if len(arrays) > 1 else arrays[0]
    joined = joined.transpose(tensor.axes) if tensor.axes else joined
    if (
        tensor.shape
        and joined.size == len(arrays) * np.prod(tensor.shape)
        and joined.shape[1:] != tuple(tensor.shape[1:])
    ):
        return joined.reshape(-1, *tensor.shape[1:])
    return joined


class NcnnBackend:
    def __init__(self) -> None:
        self._library: Any = importlib.import_module("ncnn")
        self.version: str = self._library.__version__

    def list_providers(self) -> list[str]:
        return ["CPU"]

    def load_model(self, spec: ModelSpec) -> RunFunction:
        net, is_half = self._library.Net(), spec.precision == "f16"
        if is_half and not self._library.cpu_support_arm_asimdhp():
            raise ValueError(
                "this processor has no f16 arithmetic for ncnn, which would run in f32; use --runtime ncnn"
            )
        options = net.opt
        options.num_threads, options.use_vulkan_compute = spec.threads, False
        # By default, ncnn computes in half precision wherever the processor can.
        options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = is_half
        options.use_bf16_storage = False
        if (is_invalid := net.load_param(spec.path)) and spec.runtime_outputs:
            raise ValueError("pnnx converted it to a file that ncnn cannot load; use another --runtime")
        if is_invalid:
            raise ValueError("ncnn cannot load the .param file: it is damaged, or has a layer that this version lacks")
        if net.load_model(next(path for path in spec.file_paths if path != spec.path)):
            raise ValueError("ncnn cannot load the .bin file: it is truncated, or belongs to another .param file")
        input_names = [tensor.name for tensor in spec.runtime_inputs]
        outputs = spec.runtime_outputs or [RuntimeTensor(name, None, None) for name in net.output_names()]
        output_names = [tensor.name for tensor in outputs]

        def wrap_input(array: Any) -> Any:
            # The clone is reference-counted, so that an in-place layer copies it and does not overwrite it.
            return self._library.Mat(array[0] if array.ndim > 1 and len(array) == 1 else array).clone()

        def run_image(matrices: list[Any]) -> list[Any]:
            extractor, arrays = net.create_extractor(), []
            for name, matrix in zip(input_names, matrices):
                extractor.input(name, matrix)
            for name in output_names:
                status, matrix = extractor.extract(name)
                if status or matrix.empty():
                    raise ValueError(f"ncnn failed to compute {name!r} (code {status}); check the input shape")
                arrays.append(np.array(matrix)[np.newaxis])
            return arrays

        return _create_run_function(spec, outputs, wrap_input, run_image)


class LiteRtBackend:
    def __init__(self) -> None:
        self._interpreter_type: Any = importlib.import_module("ai_edge_litert.interpreter").Interpreter
        self.version: str = importlib.import_module("ai_edge_litert").__version__

    def list_providers(self) -> list[str]:
        return ["CPU"]

    def load_model(self, spec: ModelSpec) -> RunFunction:
        interpreter = self._interpreter_type(spec.path, num_threads=spec.threads)
        input_details = {item["name"]: item for item in interpreter.get_input_details()}
        input_indices = [input_details[tensor.name]["index"] for tensor in spec.runtime_inputs]
        for item, tensor, index in zip(spec.inputs, spec.runtime_inputs, input_indices):
            shape = [1 if spec.per_image and axis == item.batch_axis else size for axis, size in enumerate(item.shape)]
            shape = [shape[axis] for axis in tensor.axes] if tensor.axes else shape
            if shape != list(input_details[tensor.name]["shape"]):
                interpreter.resize_tensor_input(index, shape)
        interpreter.allocate_tensors()
        index_by_output = {item["name"]: item["index"] for item in interpreter.get_output_details()}
        outputs = spec.runtime_outputs or [RuntimeTensor(name, None, None) for name in index_by_output]
        output_indices = [index_by_output[tensor.name] for tensor in outputs]

        def invoke_interpreter(arrays: list[Any]) -> list[Any]:
            for index, array in zip(input_indices, arrays):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in output_indices]

        return _create_run_function(spec, outputs, np.asarray, invoke_interpreter)
