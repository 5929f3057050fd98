"""Compare the outputs of a batch with the outputs of its samples run separately."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exporters.graph import tolerance

Outputs = list[np.ndarray]

_ROUNDING_TOLERANCE = 1e-5  # relative error of float32 sums in a different order
_MAX_SPREAD_FRACTION = 0.25  # an error close to the difference between samples could conceal swapped samples


def convert_to_arrays(outputs: Sequence[Any]) -> Outputs:
    """Convert onnxruntime's `outputs` to arrays. A list of maps, as from ZipMap, becomes one row per map."""
    converted = []
    for output in outputs:
        if isinstance(output, list) and output and isinstance(output[0], dict):
            converted.append(np.array([list(row.values()) for row in output]))
        elif isinstance(output, list):
            converted += convert_to_arrays(output)
        elif output is not None:
            converted.append(np.array(list(output.values()) if isinstance(output, dict) else output))
    return converted


def is_concatenation_of_parts(
    part_outputs: Sequence[Outputs], batch_outputs: Outputs, inexact: str | None, noise_floors: Sequence[float] = ()
) -> bool:
    """Return True if each of `batch_outputs` is the concatenation of its `part_outputs`, or is equal in all runs.

    At least one output must be a concatenation.
    """
    if any(len(part) != len(batch_outputs) for part in part_outputs):
        return False
    has_batched_output = False
    for index, (output, *part_tensors) in enumerate(zip(batch_outputs, *part_outputs, strict=True)):
        is_close = _create_comparator(
            part_tensors, inexact, noise_floors[index] if len(noise_floors) == len(batch_outputs) else 0.0
        )
        if any(is_close(output, candidate) for candidate in _list_concatenations(part_tensors)):
            has_batched_output = True
        elif not all(is_close(output, tensor) for tensor in part_tensors):
            return False
    return has_batched_output


def is_shifted_by_one(
    original_outputs: Outputs,
    shifted_outputs: Outputs,
    batch: int,
    inexact: str | None,
    noise_floors: Sequence[float] = (),
) -> bool:
    """Return True if shifting the input samples by one index shifted the outputs by one index too."""
    has_shifted_output = False
    for index, (original, shifted_output) in enumerate(zip(original_outputs, shifted_outputs, strict=False)):
        noise_floor = noise_floors[index] if len(noise_floors) == len(original_outputs) else 0.0
        axes = [
            axis
            for axis, size in enumerate(original.shape)
            if size % batch == 0 and original.shape == shifted_output.shape
        ]
        row_splits = [(np.split(original, batch, axis), np.split(shifted_output, batch, axis)) for axis in axes]
        if any(_match_shifted_rows(*rows, inexact, noise_floor) for rows in row_splits):
            has_shifted_output = True
        elif not np.array_equal(original, shifted_output):
            return False
    return has_shifted_output


def _match_shifted_rows(
    original_rows: Sequence[np.ndarray], shifted_rows: Sequence[np.ndarray], inexact: str | None, noise_floor: float
) -> bool:
    is_close = _create_comparator(original_rows, inexact, noise_floor)
    return is_close(np.stack(original_rows[1:]), np.stack(shifted_rows[:-1]))


def has_same_values(part_tensors: Sequence[np.ndarray], batch_tensor: np.ndarray, inexact: str | None) -> bool:
    """Return True if `batch_tensor` has the values of `part_tensors` in any order, or equals each of them.

    An intermediate tensor can store the samples in any layout.
    """
    is_close = _create_comparator(part_tensors, inexact)
    concatenated = np.concatenate([tensor.ravel() for tensor in part_tensors])
    return is_close(np.sort(batch_tensor, None), np.sort(concatenated)) or all(
        is_close(batch_tensor, tensor) for tensor in part_tensors
    )


def _list_concatenations(part_tensors: Sequence[np.ndarray]) -> list[np.ndarray]:
    first_shape = part_tensors[0].shape
    candidates = [np.stack(part_tensors)] if all(tensor.shape == first_shape for tensor in part_tensors) else []
    for axis in range(len(first_shape)):
        if len({(tensor.shape[:axis], tensor.shape[axis + 1 :], tensor.ndim) for tensor in part_tensors}) == 1:
            candidates.append(np.concatenate(part_tensors, axis))
    return candidates


def _create_comparator(
    part_tensors: Sequence[np.ndarray], inexact: str | None, noise_floor: float = 0.0
) -> Callable[[np.ndarray, np.ndarray], bool]:
    """Return a function that tests two tensors for equality, with a tolerance derived from `part_tensors`."""
    if inexact == "random" or (inexact and part_tensors[0].dtype.kind != "f"):
        return lambda actual, expected: actual.shape == expected.shape
    if part_tensors[0].dtype.kind != "f":
        return np.array_equal
    finite_tensors = [np.nan_to_num(tensor.astype(np.float64), posinf=0, neginf=0) for tensor in part_tensors]
    scale = max(np.abs(tensor).max(initial=0) for tensor in finite_tensors)
    spread = max(
        np.abs(tensor - finite_tensors[0]).max(initial=0) if tensor.shape == finite_tensors[0].shape else scale
        for tensor in finite_tensors
    )
    max_error = tolerance.QUANTIZED_TOLERANCE if inexact else tolerance.FLOAT32_TOLERANCE
    absolute_tolerance = max(
        _ROUNDING_TOLERANCE * scale, noise_floor, min(max_error * scale, _MAX_SPREAD_FRACTION * spread)
    )
    return lambda actual, expected: (
        actual.shape == expected.shape
        and np.allclose(actual, expected, rtol=0, atol=absolute_tolerance, equal_nan=True)
    )
