"""Flatten a module's example arguments into named tensors, and find their batch axes."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from exporters.errors import ExportError
from exporters.graph import tolerance
from exporters.pytorch import export

_CONSTANT_TYPES = (bool, int, float, str, type(None))
_MAX_LAYOUTS = 16  # each costs two runs of the module


class FlatInputAdapter(nn.Module):
    """Calls `module` with arguments of the example's structure, given only their tensors, in order."""

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.module = module
        leaves, self._structure = pytree.tree_flatten((tuple(args), kwargs))
        self._leaf_count = len(leaves)
        self._constants = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}

    def forward(self, *tensors: torch.Tensor) -> Any:
        remaining = iter(tensors)
        leaves = [
            self._constants[index] if index in self._constants else next(remaining) for index in range(self._leaf_count)
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self.module(*args, **kwargs)


def _get_forward_signature(module: nn.Module) -> inspect.Signature:
    if not isinstance(module.forward, torch.ScriptMethod):
        return inspect.signature(module.forward)
    return inspect.Signature(
        [
            inspect.Parameter(
                argument.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
            )
            for argument in module.forward.schema.arguments[1:]  # the first is self
        ]
    )


def list_positional_parameters(module: nn.Module) -> list[inspect.Parameter]:
    return [
        parameter
        for parameter in _get_forward_signature(module).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


def flatten_examples(module: nn.Module, examples: Sequence[Any]) -> tuple[nn.Module, export.Tensors]:
    """Return a module that takes only positional tensors, and those tensors by input name.

    `examples` are the values that follow the module in the result of the user's function.
    """
    names = [parameter.name for parameter in list_positional_parameters(module)]
    args, kwargs = _split_arguments(module, pytree.tree_map(_convert_leaf, list(examples)), names)
    accepts_positional = not isinstance(module, torch.fx.GraphModule)  # an exported program fixes its keywords
    while accepts_positional and len(args) < len(names) and names[len(args)] in kwargs:
        args.append(kwargs.pop(names[len(args)]))
    arguments = {names[index] if index < len(names) else f"input{index}": value for index, value in enumerate(args)}
    tensors = {
        ".".join(pytree.keystr((key,)).strip("[]'.") for key in key_path): leaf
        for key_path, leaf in pytree.tree_leaves_with_path(arguments | kwargs)
        if isinstance(leaf, torch.Tensor)
    }
    if (args or kwargs) and not tensors:
        raise ExportError("the example inputs contain no tensor; use one such as torch.rand(1, 3, 224, 224)")
    is_flat = not kwargs and all(isinstance(value, torch.Tensor) for value in args)
    return module if is_flat else FlatInputAdapter(module, args, kwargs), tensors


def _convert_leaf(leaf: object) -> object:
    if isinstance(leaf, np.ndarray | np.generic):
        return torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf.item()
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().cpu()
    if isinstance(leaf, Mapping):  # such as a tokenizer's output
        return pytree.tree_map(_convert_leaf, dict(leaf))
    if not isinstance(leaf, _CONSTANT_TYPES):
        raise ExportError(
            f"an example input has type {type(leaf).__name__}; example inputs must be tensors, numbers, strings or "
            "None, or tuples, lists and dicts of them"
        )
    return leaf


def _split_arguments(module: nn.Module, examples: list[Any], names: list[str]) -> tuple[list[Any], dict[str, Any]]:
    """Return the first interpretation of `examples` as (args, kwargs) that the signature of `forward` accepts."""
    interpretations: list[tuple[list[Any], dict[str, Any]]] = []
    match examples:
        case []:
            return [], {}
        case [dict() as kwargs]:
            interpretations.append(([], kwargs))
        case [tuple() | list() as args]:
            interpretations.append((list(args), {}))
        case [tuple() | list() as args, dict() as kwargs]:
            interpretations.append((list(args), kwargs))
    interpretations.append((examples, {}))
    for positional, keywords in interpretations:
        with suppress(TypeError):
            _get_forward_signature(module).bind(*positional, **keywords)
            return positional, keywords
    raise ExportError(f"the example inputs do not match the arguments of forward(): {', '.join(names)}")


def find_batch_axes(module: nn.Module, examples: export.Tensors) -> export.BatchAxes:
    """Return the first layout in which the samples are independent, or else axis 0 of every input."""
    layouts = list(itertools.islice(_iter_layouts(module, examples), _MAX_LAYOUTS))
    if len(set(map(repr, layouts))) > 1:
        for axes in layouts:
            with suppress(Exception):  # forward() may raise any exception for a wrong layout
                if _has_independent_samples(module, examples, axes):
                    return axes
    return layouts[0]


def _iter_layouts(module: nn.Module, examples: export.Tensors) -> Iterator[export.BatchAxes]:
    yield export.get_leading_axes(examples)
    shapes = list(dict.fromkeys(tensor.shape for tensor in examples.values() if tensor.dim()))
    if not shapes:
        return
    # Tokens or channels on axis 1 can be independent too, so time-first needs more evidence than a trial run.
    has_time_first_layer = any(getattr(layer, "batch_first", True) is False for layer in module.modules())
    may_be_time_first = len(shapes[0]) > 1 and shapes[0][0] > 1 and (has_time_first_layer or shapes[0][1] == 1)
    for first_axis in (0, 1) if may_be_time_first else (0,):
        batch = shapes[0][first_axis]
        choices = [[*(axis for axis, size in enumerate(shape[:2]) if size == batch), None] for shape in shapes[1:]]
        for other_axes in itertools.islice(itertools.product(*choices), _MAX_LAYOUTS // 2 - 1):
            axis_by_shape = dict(zip(shapes, (first_axis, *other_axes), strict=True))
            yield {name: axis_by_shape.get(tensor.shape) for name, tensor in examples.items()}


def _has_independent_samples(module: nn.Module, examples: export.Tensors, axes: export.BatchAxes) -> bool:
    """Return True if the last samples of a batch give the same outputs alone. The first would, in a causal model."""
    inputs = export.create_varied_inputs(examples, export.CHECKED_BATCH, axes)
    last_inputs = {
        name: tensor if (axis := axes[name]) is None else tensor.narrow(axis, -export.TRACED_BATCH, export.TRACED_BATCH)
        for name, tensor in inputs.items()
    }
    has_batched_output = False
    for output, last_output in zip(
        export.run_module(module, inputs), export.run_module(module, last_inputs), strict=True
    ):
        has_batched_output |= output.shape != last_output.shape
        expected = output[tuple(slice(-size, None) for size in last_output.shape)]
        if tolerance.compute_relative_error(last_output.numpy(), expected.numpy()) > tolerance.FLOAT32_TOLERANCE:
            return False
    return has_batched_output
