"""Load a .pt2 or TorchScript file. Loading can execute code from the file, so this runs only in a child process."""

import copy
from typing import Any

import torch
from torch import nn

from exporters.child_process import to_single_line
from exporters.errors import ExportError, ModelError
from exporters.pytorch import export
from exporters.sources import ProgramSource


def load_program(source: ProgramSource) -> tuple[Any, ...]:
    """Return the module of `source`, followed by the example arguments and keywords that the file stores."""
    try:
        with source.path.open("rb") as file:  # with a path, torch.export.load requires the suffix .pt2
            if source.is_torchscript:
                return (torch.jit.load(file, map_location="cpu"),)  # type: ignore[no-untyped-call]
            program = torch.export.load(file)
    except Exception as error:  # the deserializers raise many exception types
        raise ModelError(
            f"torch {torch.__version__} cannot load {source.path} ({to_single_line(error)}); "
            "save it again on the CPU with this version, or use FILE.py:FUNCTION"
        ) from error
    module = program.module()
    for name in ("train", "eval"):  # these overrides raise NotImplementedError
        vars(module).pop(name, None)
    return module, *(program.example_inputs or ())


def check_eval_mode(module: nn.Module, examples: export.Tensors) -> None:
    """Raise ExportError if the graph of `module` was recorded in training mode, which eval() does not undo."""
    inputs = export.create_varied_inputs(examples, None)
    running_means = {name: tensor for name, tensor in module.named_buffers() if name.endswith("running_mean")}
    initial_means = copy.deepcopy(running_means)
    outputs, repeated_outputs = (export.run_module(module, inputs) for _ in range(2))
    pairs = zip([*outputs, *initial_means.values()], [*repeated_outputs, *running_means.values()], strict=True)
    if not all(torch.allclose(first, second, equal_nan=True) for first, second in pairs):
        raise ExportError(
            "two runs give different outputs or update the batch normalization statistics, as in training mode; "
            "call model.eval() before tracing or exporting, and save the file again"
        )
