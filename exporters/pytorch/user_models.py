"""Export a user's PyTorch model, or a zoo network with the user's weights. Runs in a child process."""

import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._dynamo  # import early: a user's profile.py or similar file would shadow its dependencies
from torch import nn

import exporters
from exporters import cache, metadata
from exporters.child_process import to_single_line
from exporters.errors import ExportError, ModelError
from exporters.graph.onnx_file import MODEL_FILENAME
from exporters.inputs import sizing, values
from exporters.model import ModelInput, ModelRequest
from exporters.pytorch import checkpoints, export, programs
from exporters.pytorch.examples import find_batch_axes, flatten_examples, list_positional_parameters
from exporters.pytorch.importing import import_user_module, is_library
from exporters.pytorch.packages import build_package_model
from exporters.pytorch.torchscript import TORCHSCRIPT_FILENAME
from exporters.pytorch.tracing import trace_module
from exporters.pytorch.zoo_export import build_untrained_network
from exporters.sources import ModuleSource, PackageSource, ProgramSource, parse_arguments
from exporters.zoo.catalog import IMAGE_SHAPE, INPUT_NAME, ZooSpec
from exporters.zoo.networks import build_network

TorchSource = ModuleSource | ProgramSource | ZooSpec


def export_source(source: TorchSource, request: ModelRequest, output_directory: Path) -> dict[str, str]:
    """Write the ONNX file to `output_directory`, and a .npy file per example input that noise cannot replace.

    Return the names of those files by input name.
    """
    with _build_module(source, request) as (module, examples):
        if isinstance(source, ZooSpec):
            properties = {metadata.ZOO_KEY: source.name, metadata.TRAINED_KEY: "true"}
            export.export_module(module, {INPUT_NAME: (1, *IMAGE_SHAPE)}, output_directory / MODEL_FILENAME, properties)
        else:
            _export_user_module(module, examples, output_directory / MODEL_FILENAME)
    return {
        name: _save_example(tensor, output_directory)
        for name, tensor in examples.items()
        if not (tensor.is_floating_point() and tensor.dim())
    }


def write_torchscript(source: TorchSource, request: ModelRequest, output_directory: Path) -> None:
    """Write the module of `source` to `output_directory` as TorchScript."""
    path = output_directory / TORCHSCRIPT_FILENAME
    with _build_module(source, request) as (module, examples), torch.no_grad():
        inputs = export.create_varied_inputs(examples, export.TRACED_BATCH if isinstance(source, ZooSpec) else None)
        torch.jit.trace(module, tuple(inputs.values()), check_trace=False).save(path)  # type: ignore[no-untyped-call]


@contextmanager
def _build_module(source: TorchSource, request: ModelRequest) -> Iterator[tuple[nn.Module, export.Tensors]]:
    """Yield the module with its weights, and example inputs. The user's directory is importable in this context."""
    if isinstance(source, ZooSpec):
        network = build_network(source) if request.weights else build_untrained_network(source)
        if request.weights:
            checkpoints.load_weights(network, request.weights)
        yield network.eval(), {INPUT_NAME: torch.zeros(1, *IMAGE_SHAPE)}
        return
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    try:
        if isinstance(source, ProgramSource):
            module, examples = _unpack_result(programs.load_program(source), replace(request, weights=None))
            programs.check_eval_mode(module, examples)
            yield module, examples
        else:
            with call_builder(source) as result:
                yield _unpack_result(result, request)
    except (ModelError, ExportError):
        raise
    except (Exception, SystemExit) as error:  # user code may raise any exception
        raise ExportError(describe_exception(error)) from error


@contextmanager
def call_builder(source: ModuleSource) -> Iterator[Any]:
    """Yield the module of `source`, or a tuple of the module and its example inputs."""
    if isinstance(source, PackageSource):
        yield build_package_model(source)
        return
    args, kwargs = parse_arguments(source.arguments)
    with import_user_module(source.path) as user_module:
        yield getattr(user_module, source.function_name)(*args, **kwargs)


def _check_precision(module: nn.Module, examples: export.Tensors) -> None:
    """Raise ExportError for a precision that cannot be exported. A silent conversion would time another model."""
    for name, layer in module.named_modules():
        is_quantized = type(layer).__module__.startswith("torch.ao.nn") and ".quantized" in type(layer).__module__
        if is_quantized or any(type(tensor).__module__.startswith("torchao") for tensor in layer.parameters(False)):
            raise ExportError(
                f"layer {name or type(layer).__name__!r} is quantised with PyTorch's own kernels, which have no ONNX "
                "export; pass the float32 module to `bench tune --int8`, or time a quantised ONNX file"
            )
    if any(tensor.dtype == torch.bfloat16 for tensor in (*module.parameters(), *module.buffers(), *examples.values())):
        raise ExportError(
            "the module or its example input is bfloat16, which onnxruntime cannot run on a CPU; "
            "convert both with .float() to time it in float32"
        )


def _unpack_result(result: Any, request: ModelRequest) -> tuple[nn.Module, export.Tensors]:
    """Return the module, with --weights and in eval mode, and an example tensor per input from `result` and --shape."""
    module, *extra_results = result if isinstance(result, tuple | list) and result else (result,)
    if not isinstance(module, nn.Module):
        raise ExportError(f"the function returned {type(module).__name__}, not a torch.nn.Module or (module, example)")
    if request.weights:
        checkpoints.load_weights(module, request.weights)
    names = [
        parameter.name
        for parameter in list_positional_parameters(module)
        if parameter.default is parameter.empty or parameter.name in request.shapes
    ]
    module, examples = flatten_examples(module, extra_results)
    _check_precision(module, examples)
    inputs = list(examples) or names or ["input"]
    shapes = {name: request.shapes.get(name, request.shapes.get("") if len(inputs) == 1 else None) for name in inputs}
    missing_options = [
        values.format_option("--shape", name, "1x3x224x224") for name in inputs if not shapes[name] and not examples
    ]
    if missing_options:
        raise ModelError(
            f"the input shape is unknown; add {' '.join(missing_options)} with your own sizes, "
            "or name a function that returns (module, example_input)"
        )
    specs = []
    for name, shape in shapes.items():
        example = examples.get(name, torch.zeros(1))
        specs.append(ModelInput(name, f"int{8 * example.element_size()}", shape or tuple(example.shape), None))
    sizing.check_input_limits(specs)
    for name, shape in shapes.items():
        if shape:
            example = examples.get(name, torch.zeros(1))
            examples[name] = torch.from_numpy(np.resize(example.numpy(), shape))
    return module.cpu().eval(), examples


def _export_user_module(module: nn.Module, examples: export.Tensors, path: Path) -> None:
    """Export `module` with a dynamic batch axis if it supports one, else at the batch size of `examples`."""
    example_inputs = export.create_varied_inputs(examples, None)
    export.run_module(module, example_inputs)  # a wrong shape fails here, with PyTorch's own message
    batch_axes = find_batch_axes(module, examples)
    trace_inputs, check_inputs = (
        export.create_varied_inputs(examples, batch, batch_axes)
        for batch in (export.TRACED_BATCH, export.CHECKED_BATCH)
    )
    with suppress(Exception):  # forward() may raise any exception at an unsupported batch size
        output_shapes = [
            [output.shape for output in export.run_module(module, inputs)] for inputs in (trace_inputs, check_inputs)
        ]
        if output_shapes[0] != output_shapes[1]:
            export.save_verified_model(
                trace_module(module, trace_inputs, export.OPSET, batch_axes), module, check_inputs, path, {}
            )
            return
    export.save_verified_model(
        trace_module(module, example_inputs, export.OPSET, None), module, example_inputs, path, {}
    )


def _save_example(tensor: torch.Tensor, output_directory: Path) -> str:
    path = output_directory / "example.npy"
    np.save(path, tensor.numpy())
    return path.replace(output_directory / f"{cache.hash_file(path)}.npy").name


def describe_exception(error: BaseException) -> str:
    """Return one line with the root cause of `error` and the innermost location in user code."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not is_library(frame.filename) and not Path(frame.filename).is_relative_to(Path(exporters.__file__).parent)
    ]
    location = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}: " if frames else ""
    return to_single_line(f"{location}{type(error).__name__}: {error}")
