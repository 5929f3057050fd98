"""Compares a model's outputs with the expected ones."""

import math
from collections.abc import Sequence

import numpy as np

from devices.agent import tensors
from devices.agent.messages import PackedTensor
from devices.errors import WorkerError
from exporters.graph import tolerance

_IMPRECISE_TYPES = {"float32": None, "float64": None, "float16": "half-precision"}  # any other type is discrete


def compute_errors(
    actual: Sequence[PackedTensor], expected: Sequence[PackedTensor], noise_floors: Sequence[float]
) -> list[float]:
    """Return each output's relative error. `noise_floors` is empty, or has one value per output."""
    return [
        tolerance.compute_relative_error(tensors.unpack_output(output), tensors.unpack_output(reference), noise_floor)
        if tuple(output.shape) == tuple(reference.shape)
        else math.inf
        for output, reference, noise_floor in zip(actual, expected, noise_floors or [0.0] * len(actual), strict=False)
    ]


def check_tuned_outputs(
    actual: Sequence[PackedTensor], expected: Sequence[PackedTensor], noise_floors: Sequence[float]
) -> float:
    """Return a tuned model's largest relative error. Raises WorkerError if that is more than rounding."""
    error = (
        max(compute_errors(actual, expected, noise_floors), default=0.0) if len(actual) == len(expected) else math.inf
    )
    if error > tolerance.TUNING_TOLERANCE:
        raise WorkerError(f"tuning changed the outputs by {error:.2g} of their scale")
    return error


def check_outputs(
    actual: Sequence[PackedTensor],
    expected: Sequence[PackedTensor],
    inexact_reason: str | None,
    noise_floors: Sequence[float] = (),
) -> list[str]:
    """Raise WorkerError for a wrong output, and return warnings for outputs that have a reason to differ."""
    if len(actual) != len(expected):
        raise WorkerError(f"wrong output: {len(actual)} outputs, where the controller has {len(expected)}")
    warnings = []
    for index, error in enumerate(compute_errors(actual, expected, noise_floors)):
        if error > tolerance.FLOAT32_TOLERANCE:
            extent = f"by {error:.2g} of its scale" if math.isfinite(error) else "in its shape or its non-finite values"
            message = f"output {index + 1} differs from the controller's {extent}"
            reason = inexact_reason or _IMPRECISE_TYPES.get(expected[index].dtype, "discrete")
            if reason is None:
                raise WorkerError(f"wrong output: {message}; try another version with --runtime NAME==VERSION")
            warnings.append(f"{message} ({reason})")
        elif np.isnan(tensors.unpack_output(actual[index])).any():
            warnings.append(f"output {index + 1} contains NaN, so the check is weak; set real values with --input")
    return warnings
