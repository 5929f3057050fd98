"""Percentiles of call times, and the sample count that each needs."""

import math
from collections.abc import Iterable

# A percentile is reported only if at least this many values are expected on each side of it.
MIN_TAIL_COUNT = 5


def get_required_count(percent: float) -> int:
    """Return the number of values that the `percent`-th percentile needs: 10 for 50, 100 for 95 and 500 for 99."""
    return math.ceil(MIN_TAIL_COUNT * 100 / min(percent, 100 - percent))


def compute_percentile(values: Iterable[float], percent: float) -> float | None:
    """Return the `percent`-th percentile of `values`, or None if there are fewer than `get_required_count(percent)`.

    It is the nearest-rank percentile, so it is always a time that was observed. Interpolation would give a value in
    the gap between ordinary calls and stalls.
    """
    ordered = sorted(values)
    if len(ordered) < get_required_count(percent):
        return None
    return float(ordered[math.ceil(len(ordered) * percent / 100) - 1])
