"""Finds the sizes within a latency budget by timing a bounded shortlist of them.

Latency need not rise with width: a width that fills the processor's vector registers can beat a narrower one.
The regression therefore only selects the next sizes to measure; a size is accepted only on its own measurement.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from harness.sweep.grid import MIN_BUDGET_FRACTION, NetworkSize

PASS_COUNT = 3  # a pass measures at most three sizes per depth
TARGET_BUDGET_FRACTIONS = (MIN_BUDGET_FRACTION * 1.1, 0.95)  # slightly inside both bounds of the accepted range
INITIAL_WIDTH_POSITIONS = (0.0, 0.25)  # fractions of the width range; wide networks are slow to measure
MAX_BUDGET_RATIO = 2.0  # a depth is skipped if its lowest latency exceeds this multiple of the budget
ALIGNED_CHANNELS = 8
DEFAULT_SLOPE, MIN_SLOPE = 0.6, 0.3  # of log latency against log FLOPs


def search_latencies(
    depths: Iterable[Sequence[NetworkSize]],
    budget: float,
    measure_sizes: Callable[[list[NetworkSize]], dict[NetworkSize, float]],
) -> dict[NetworkSize, float]:
    """Return the milliseconds per image of the measured sizes. `measure_sizes` omits sizes that fail."""
    depths = list(depths)
    latencies_ms: dict[NetworkSize, float] = {}
    attempted_sizes: set[NetworkSize] = set()
    for _ in range(PASS_COUNT):
        pending_sizes = [
            size
            for depth in depths
            for size in dict.fromkeys(_propose_sizes(depth, latencies_ms, budget))
            if size not in attempted_sizes
        ]
        if pending_sizes:
            attempted_sizes.update(pending_sizes)
            latencies_ms |= measure_sizes(pending_sizes)
    return latencies_ms


def _propose_sizes(
    depth: Sequence[NetworkSize], latencies_ms: Mapping[NetworkSize, float], budget: float
) -> list[NetworkSize]:
    measured_sizes = [size for size in depth if size in latencies_ms]
    if not measured_sizes:
        return [depth[round(position * (len(depth) - 1))] for position in INITIAL_WIDTH_POSITIONS]
    if min(latencies_ms[size] for size in measured_sizes) > MAX_BUDGET_RATIO * budget:
        return []
    narrow, wide = (
        _predict_size(depth, measured_sizes, latencies_ms, fraction * budget) for fraction in TARGET_BUDGET_FRACTIONS
    )
    aligned = [size for size in depth if size.k > wide.k and size.widths[0] % ALIGNED_CHANNELS == 0]
    return [narrow, wide, *aligned[:1]]


def _predict_size(
    depth: Sequence[NetworkSize],
    measured_sizes: Sequence[NetworkSize],
    latencies_ms: Mapping[NetworkSize, float],
    target_ms: float,
) -> NetworkSize:
    """Return the size predicted to take `target_ms`, extrapolated from the nearest measurement."""
    slope = DEFAULT_SLOPE
    if len(measured_sizes) > 1:
        log_flops = np.log([size.flops for size in measured_sizes])
        log_latencies = np.log([latencies_ms[size] for size in measured_sizes])
        slope = max(MIN_SLOPE, np.polyfit(log_flops, log_latencies, 1)[0])
    nearest = min(measured_sizes, key=lambda size: abs(math.log(latencies_ms[size] / target_ms)))
    target_log_flops = math.log(nearest.flops) + math.log(target_ms / latencies_ms[nearest]) / slope
    return min(depth, key=lambda size: abs(math.log(size.flops) - target_log_flops))
