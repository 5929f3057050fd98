"""Export a PyTorch module to a verified, reproducible ONNX file that contains no local paths."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from exporters.counting.parameters import count_parameters
from exporters.errors import ExportError
from exporters.graph import graphs, parameter_record, tolerance
from exporters.graph.noise_floor import compute_noise_floors
from exporters.pytorch.translate import UnsupportedModuleError, translate_module

# The newest versions that onnxruntime 1.14 loads, which covers every Raspberry Pi OS still in use.
OPSET = 18
IR_VERSION = 8

TRACED_BATCH = 2  # PyTorch treats a dimension of size 1 as static
CHECKED_BATCH = 5  # differs from TRACED_BATCH and from common channel counts

Tensors = dict[str, torch.Tensor]
BatchAxes = dict[str, int | None]  # by input name; None: the input is the same for every batch size


def export_module(module: nn.Module, shapes: dict[str, tuple[int, ...]], path: Path, metadata: dict[str, str]) -> None:
    """Export a module of float32 inputs. Axis 0 of each of `shapes` becomes a dynamic batch axis.

    The module is left in eval mode.
    """
    module.eval()
    examples = {name: torch.zeros(shape) for name, shape in shapes.items()}
    trace_inputs, check_inputs = (
        create_varied_inputs(examples, TRACED_BATCH),
        create_varied_inputs(examples, CHECKED_BATCH),
    )
    try:
        with torch.no_grad():
            graph = translate_module(module, trace_inputs)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
        save_verified_model(model, module, check_inputs, path, metadata)
    except (UnsupportedModuleError, ExportError):  # torch.fx does not see hooks or changes made in place
        from exporters.pytorch.tracing import trace_module  # importing PyTorch's exporter alone takes seconds

        save_verified_model(
            trace_module(module, trace_inputs, OPSET, get_leading_axes(examples)), module, check_inputs, path, metadata
        )


def get_leading_axes(examples: Tensors) -> BatchAxes:
    return {name: 0 if tensor.dim() else None for name, tensor in examples.items()}


def create_varied_inputs(examples: Tensors, batch: int | None, batch_axes: BatchAxes | None = None) -> Tensors:
    """Return inputs shaped like `examples`, resized to `batch` if set. Float tensors get seeded values from 0 to 1."""
    generator = torch.Generator().manual_seed(batch or 0)
    batch_axes = batch_axes or get_leading_axes(examples)
    varied_inputs = {}
    for name, tensor in examples.items():
        if batch and (axis := batch_axes[name]) is not None:
            tensor = tensor.index_select(axis, torch.arange(batch) % tensor.shape[axis])
        if tensor.is_floating_point() and tensor.dim():
            tensor = torch.rand(tensor.shape, generator=generator).to(tensor.dtype)
        varied_inputs[name] = tensor
    return varied_inputs


def save_verified_model(
    model: onnx.ModelProto, module: nn.Module, inputs: Tensors, path: Path, metadata: dict[str, str]
) -> None:
    """Write `model` to `path`. Raise ExportError instead if its outputs for `inputs` differ from those of `module`."""
    model.ir_version = IR_VERSION
    model.producer_name, model.producer_version = "edge-bench", ""
    onnx.helper.set_model_props(model, dict(sorted(metadata.items())))
    session = graphs.create_session(model)
    actual_outputs = session.run(
        None, {session_input.name: inputs[session_input.name].numpy() for session_input in session.get_inputs()}
    )
    expected_outputs = run_module(module, inputs)
    if len(actual_outputs) != len(expected_outputs):
        raise ExportError(f"the export has {len(actual_outputs)} outputs, but the module gives {len(expected_outputs)}")
    noise_floors = compute_noise_floors(model)
    for output, actual, tensor, noise_floor in zip(
        session.get_outputs(), actual_outputs, expected_outputs, noise_floors, strict=True
    ):
        _check_output(output.name, actual, tensor.detach().numpy(), noise_floor)
    serialized_model = model.SerializeToString(deterministic=True)
    parameter_count = sum(parameter.numel() for parameter in module.parameters())
    is_frozen = isinstance(module, torch.jit.ScriptModule) and not parameter_count  # its weights are constants
    if not is_frozen and parameter_count != count_parameters(model, Path(path).parent):
        serialized_model = parameter_record.append_record(serialized_model, parameter_count)
    Path(path).write_bytes(serialized_model)


def run_module(module: nn.Module, inputs: Tensors) -> list[torch.Tensor]:
    with torch.no_grad():
        return _flatten_outputs(
            module(*(tensor.clone() for tensor in inputs.values()))
        )  # forward() may change its input


def _flatten_outputs(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    children = result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else ()
    return [tensor for child in children for tensor in _flatten_outputs(child)]


def _check_output(name: str, actual: np.ndarray, expected: np.ndarray, noise_floor: float) -> None:
    if actual.shape != expected.shape:
        raise ExportError(f"the export's output {name!r} has shape {actual.shape}, but PyTorch's has {expected.shape}")
    if np.isnan(expected).any():
        raise ExportError(f"PyTorch gives NaN in output {name!r} for inputs from 0 to 1; check the weights")
    max_error = tolerance.FLOAT16_TOLERANCE if expected.dtype == np.float16 else tolerance.FLOAT32_TOLERANCE
    if (error := tolerance.compute_relative_error(actual, expected, noise_floor)) > max_error:
        raise ExportError(
            f"the export's output {name!r} differs from PyTorch's by {error:.3g} of its scale; "
            "look for randomness or Python state in forward()"
        )
