"""Error tolerances for comparing outputs, as fractions of the expected output's largest magnitude."""

import math

import numpy as np

MAX_INEXACT_CONVERSION_ERROR = 0.05  # a converted quantized model may round differently by a few steps
FLOAT32_TOLERANCE = 1e-3  # between runtimes or machines
TUNING_TOLERANCE = 1e-4  # between a tuned model and the original on the same machine
FLOAT16_TOLERANCE = 2e-2  # float16 has three significant digits, and each layer loses some
QUANTIZED_TOLERANCE = 5e-2  # for quantized and float16 graphs, whose rounding can depend on the batch size


def compute_magnitude(array: np.ndarray) -> float:
    """Return the largest finite absolute value, or 0."""
    values = np.abs(array.astype(np.float64))
    return float(values[np.isfinite(values)].max(initial=0.0))


def compute_relative_error(actual: np.ndarray, expected: np.ndarray, noise_floor: float = 0.0) -> float:
    """Return the largest error beyond `noise_floor`, relative to the magnitude of `expected`.

    The result is infinite if the shapes or the non-finite values differ.
    """
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    is_finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    error = float(np.abs(actual[is_finite] - expected[is_finite]).max(initial=0.0))
    return max(0.0, error - noise_floor) / (compute_magnitude(expected) or 1.0) if math.isfinite(error) else math.inf
