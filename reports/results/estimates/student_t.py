"""Quantiles of Student's t distribution. Importing SciPy for them would add 0.25 s to a command."""

import math
from functools import cache

BISECTION_STEPS = 50


@cache
def compute_t_quantile(degrees_of_freedom: int, confidence: float = 0.95) -> float:
    """Return the t for which the interval from -t to t has the probability `confidence`."""
    low, high = 0.0, math.pi / 2
    for _ in range(BISECTION_STEPS):
        angle = (low + high) / 2
        low, high = (angle, high) if _compute_probability(angle, degrees_of_freedom) < confidence else (low, angle)
    return math.sqrt(degrees_of_freedom) * math.tan(low)


def _compute_probability(angle: float, degrees_of_freedom: int) -> float:
    """Return P(|T| < sqrt(degrees_of_freedom) * tan(angle)), by Abramowitz and Stegun 26.7.3 and 26.7.4."""
    parity, cosine = degrees_of_freedom % 2, math.cos(angle)
    term, total = cosine**parity, 0.0
    for power in range(parity, degrees_of_freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if parity else math.sin(angle) * total
