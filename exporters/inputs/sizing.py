"""Resolve input shapes and values from a model's signature and the user's options. Ambiguous inputs are errors."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from exporters.errors import ModelError
from exporters.graph.signature import InputSignature
from exporters.inputs import values
from exporters.model import HashedFile, ModelInput, ModelRequest

T = TypeVar("T")

DEFAULT_BATCH = 128  # as in the IoTNet paper's Table 14
MAX_INPUT_BYTES = 2**31  # of all inputs together; a batch of 128 float32 RGB images of 1024x1024 takes 1.5 GiB
MAX_BATCH = 1_000_000
_BATCH_DIM_PATTERN = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_NON_BATCH_DIM_PATTERN = re.compile(r"seq|time|len|frame|sample|token|step|height|width|channel", re.IGNORECASE)
_ANONYMOUS_DIMS = ("", "?", "None", "-1")


@dataclass(frozen=True)
class InputPlan:
    """The inputs before any trial run, so each `batch_axis` is unverified."""

    inputs: tuple[ModelInput, ...]  # a dynamic batch axis has the user's size, else 1
    files: dict[str, HashedFile]  # the .npy files
    static_batch: int | None  # None: the batch size is dynamic
    batch: int | None  # the requested batch size, from --batch or else --shape
    has_batch_option: bool  # `batch` comes from --batch
    has_explicit_size: bool  # --shape or an input file sets the size of the batch axis


def _get_input_option(
    signature: InputSignature, signatures: Sequence[InputSignature], options: Mapping[str, T]
) -> T | None:
    """Return the value in `options` for `signature`. The key "" matches the input of a single-input model."""
    return options.get(signature.name, options.get("") if len(signatures) == 1 else None)


def plan_inputs(request: ModelRequest, signatures: Sequence[InputSignature]) -> InputPlan:
    """Return the shape, values and candidate batch axis of each input. Raise ModelError if an option is missing."""
    option_shapes = [_get_input_option(signature, signatures, request.shapes) for signature in signatures]
    input_values = [
        values.resolve_values(signature, _get_input_option(signature, signatures, request.values))
        for signature in signatures
    ]
    user_shapes = [
        shape or (value.shape if value else None) for shape, value in zip(option_shapes, input_values, strict=True)
    ]
    signatures = [
        replace(signature, dims=("",) * len(shape)) if signature.dims is None and shape is not None else signature
        for signature, shape in zip(signatures, user_shapes, strict=True)
    ]
    axes, static_batch = _infer_batch_axes(signatures)
    user_shapes = [_validate_shape(*arguments) for arguments in zip(signatures, axes, user_shapes, strict=True)]
    shapes = _resolve_shapes(signatures, axes, user_shapes, static_batch)
    _require_missing_options(signatures, shapes, input_values)
    requested_batches = {
        shape[axis] for shape, axis in zip(option_shapes, axes, strict=True) if shape and axis is not None
    }
    if len(requested_batches) > 1 and request.batch is None:
        raise ModelError(
            f"--shape sets different batch sizes, {sorted(requested_batches)}; use one size, or add --batch"
        )
    batch = request.batch or next(iter(requested_batches), None)
    inputs, files = [], {}
    for signature, axis, shape, value in zip(signatures, axes, shapes, input_values, strict=True):
        assert shape is not None and value is not None
        _validate_shape(replace(signature, dims=shape), axis, value.shape)
        inputs.append(ModelInput(signature.name, signature.dtype, tuple(map(int, shape)), axis, value.low, value.high))
    if inputs and all(0 in spec.shape for spec in inputs):
        raise ModelError("--shape makes every input empty; use size 0 only for a state such as a key-value cache")
    check_input_limits(inputs)
    check_input_limits(resize_batch(inputs, batch or static_batch or 1))
    for index, value in enumerate(input_values):
        if value and value.file:
            file = HashedFile.from_path(value.file)
            files[key := get_file_key(file)] = file
            inputs[index] = replace(inputs[index], file=key)
    has_explicit_size = any(shape and axis is not None for shape, axis in zip(user_shapes, axes, strict=True))
    return InputPlan(tuple(inputs), files, static_batch, batch, request.batch is not None, has_explicit_size)


def get_file_key(file: HashedFile) -> str:
    """Return the key of an input file in `Model.files`."""
    return f"inputs/{file.sha256[:16]}.npy"


def resize_batch(inputs: Sequence[ModelInput], batch: int) -> tuple[ModelInput, ...]:
    return tuple(
        replace(spec, shape=tuple(batch if axis == spec.batch_axis else size for axis, size in enumerate(spec.shape)))
        for spec in inputs
    )


def format_shape(dims: Sequence[int | str]) -> str:
    """Format `dims` in the syntax of --shape, with an uppercase placeholder for each dynamic dimension."""
    return "x".join(str(dim) if isinstance(dim, int) else _format_placeholder(dim) for dim in dims) or "a scalar"


def _format_placeholder(name: str) -> str:
    return name.upper() if name.isidentifier() and name not in _ANONYMOUS_DIMS and "__" not in name else "SIZE"


def _infer_batch_axes(signatures: Sequence[InputSignature]) -> tuple[list[int | None], int | None]:
    """Return each input's candidate batch axis, and the static batch size or None if it is dynamic."""
    axes = [_find_dynamic_batch_axis(signature.dims or ()) for signature in signatures]
    batch_names = {
        signature.dims[axis]
        for signature, axis in zip(signatures, axes, strict=True)
        if signature.dims and axis is not None
    }
    if batch_names:
        return [
            _find_secondary_batch_axis(signature.dims or (), batch_names) if axis is None else axis
            for signature, axis in zip(signatures, axes, strict=True)
        ], None
    static_batch = next(
        (signature.dims[0] for signature in signatures if signature.dims and len(signature.dims) > 1), None
    )
    if not isinstance(static_batch, int):
        return axes, 1
    # A vector of length 1 is more often a configuration value than a per-sample value.
    return [
        0
        if signature.dims and signature.dims[0] == static_batch and (len(signature.dims) > 1 or static_batch > 1)
        else None
        for signature in signatures
    ], static_batch


def _find_dynamic_batch_axis(dims: tuple[int | str, ...]) -> int | None:
    for axis, dim in enumerate(dims):
        if isinstance(dim, str) and _BATCH_DIM_PATTERN.search(dim):
            return axis
    return 0 if len(dims) > 1 and isinstance(dims[0], str) and not _NON_BATCH_DIM_PATTERN.search(dims[0]) else None


def _find_secondary_batch_axis(dims: tuple[int | str, ...], batch_names: set[int | str]) -> int | None:
    """Return the batch axis of an additional input, such as a recurrent state of shape [layers, ?, width]."""
    dynamic_axes = [axis for axis, dim in enumerate(dims) if isinstance(dim, str)]
    matching_axes = [axis for axis in dynamic_axes if dims[axis] in batch_names and dims[axis] not in _ANONYMOUS_DIMS]
    if matching_axes:
        return matching_axes[0]
    if len(dynamic_axes) == 1 and not _NON_BATCH_DIM_PATTERN.search(str(dims[dynamic_axes[0]])):
        return dynamic_axes[0]
    return None


def _validate_shape(
    signature: InputSignature, batch_axis: int | None, shape: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    if shape is None or signature.dims is None:
        return None
    if batch_axis is not None and shape[batch_axis : batch_axis + 1] == (0,):
        raise ModelError(f"axis {batch_axis} of input {signature.name!r} is its batch axis, so its size must not be 0")
    if len(shape) != len(signature.dims) or any(
        isinstance(dim, int) and dim != size and index != batch_axis
        for index, (dim, size) in enumerate(zip(signature.dims, shape, strict=True))
    ):
        raise ModelError(
            f"input {signature.name!r} has shape {format_shape(signature.dims)}, not {format_shape(shape)}"
        )
    return shape


def _resolve_shapes(
    signatures: Sequence[InputSignature],
    axes: Sequence[int | None],
    user_shapes: Sequence[tuple[int, ...] | None],
    static_batch: int | None,
) -> list[tuple[int | str, ...] | None]:
    """Return each input's shape with the known sizes substituted. A named dimension has one size in all inputs."""
    sizes_by_name = {
        dim: size
        for signature, shape in zip(signatures, user_shapes, strict=True)
        for dim, size in zip(signature.dims or (), shape or (), strict=False)
        if isinstance(dim, str) and dim not in _ANONYMOUS_DIMS
    }
    batch_sizes = (shape[axis] for shape, axis in zip(user_shapes, axes, strict=True) if shape and axis is not None)
    batch = static_batch or next(batch_sizes, 1)
    return [
        None
        if signature.dims is None
        else tuple(
            batch if index == axis else sizes_by_name.get(dim, dim) if isinstance(dim, str) else dim
            for index, dim in enumerate(shape or signature.dims)
        )
        for signature, axis, shape in zip(signatures, axes, user_shapes, strict=True)
    ]


def _require_missing_options(
    signatures: Sequence[InputSignature],
    shapes: Sequence[tuple[int | str, ...] | None],
    input_values: Sequence[values.InputValues | None],
) -> None:
    options = [
        values.format_option("--shape", signature.name, "SHAPE" if shape is None else format_shape(shape))
        for signature, shape in zip(signatures, shapes, strict=True)
        if shape is None or any(isinstance(dim, str) for dim in shape)
    ]
    options += [
        values.format_input_option(signature)
        for signature, value in zip(signatures, input_values, strict=True)
        if value is None
    ]
    if not options:
        return
    message = (
        f"unspecified input shapes or values affect the latency; add {' '.join(options)} (replace the placeholders)"
    )
    if any(
        signature.controls_timing and value is None for signature, value in zip(signatures, input_values, strict=True)
    ):
        message += (
            ". Input values determine how much work this model does, so pass real data as a .npy or image file, "
            "or a range such as 0..1 to time it on noise"
        )
    raise ModelError(message)


def check_batch_limit(batch: int) -> None:
    if batch > MAX_BATCH:
        raise ModelError(f"batch size {batch:,} exceeds the limit of {MAX_BATCH:,}; use a smaller --batch or --shape")


def check_input_limits(inputs: Sequence[ModelInput]) -> None:
    """Raise ModelError if `inputs` exceed MAX_BATCH or MAX_INPUT_BYTES."""
    for spec in inputs:
        if spec.batch_axis is not None:
            check_batch_limit(spec.shape[spec.batch_axis])
    # A string has no fixed size; its pointer takes 8 bytes.
    if sum(math.prod(spec.shape) * (np.dtype(spec.dtype).itemsize or 8) for spec in inputs) > MAX_INPUT_BYTES:
        shapes = ", ".join(f"{spec.name}={format_shape(spec.shape)}" for spec in inputs)
        raise ModelError(
            f"the inputs ({shapes}) exceed the limit of {MAX_INPUT_BYTES // 2**30} GiB; "
            "use a smaller --batch or --shape"
        )
