"""The sequential test of a paired comparison: intervals that stay valid however often they are evaluated."""

import math
from collections.abc import Sequence

import numpy as np

from harness.measurement.stats import MIN_PROCESS_COUNT, Estimate, Floats, compute_pseudo_median

# The prior of the normal interval expects a true change of about two standard deviations of one pair.
PRIOR_PRECISION = 0.25
# The robust interval clips each pair's deviation at these scales, which span quiet and noisy machines.
CLIPPING_SCALES = np.array([0.004, 0.012, 0.036, 0.108])
MAX_WEIGHT = 0.95  # of one clipped deviation; below 1, so that an outlier cannot cancel all earlier evidence
GRID_FRACTIONS, GRID_REFINEMENT_COUNT = np.linspace(0, 1, 24), 3
MIN_ROUND_COUNT = 3
MAX_ROUND_DEVIATION = 0.015  # from a pair's median log ratio


def estimate_sequential_ratio(log_ratios: Sequence[float], alpha: float) -> Estimate:
    """Return the ratio of paired times. The probability that its interval ever excludes the truth is at most `alpha`.

    The interval is the intersection of two, each with half of `alpha`. The normal one decides from few pairs if they
    agree. The robust one needs more pairs, but an outlier does not widen it.
    """
    values = np.array(log_ratios)
    center = compute_pseudo_median(values)
    half_width = _compute_normal_half_width(values, alpha / 2)
    low = max(values.mean() - half_width, _find_robust_lower_bound(values, alpha / 4))
    high = min(values.mean() + half_width, -_find_robust_lower_bound(-values, alpha / 4))
    if math.isinf(high - low):
        return Estimate(math.exp(center))
    return Estimate(math.exp(center), math.exp(min(low, center)), math.exp(max(high, center)))


def are_rounds_consistent(log_ratios: Sequence[float]) -> bool:
    """Return True if most rounds of one pair of processes agree, so that more rounds would add little.

    The criterion ignores the size and the sign of the ratio, so stopping on it does not bias the ratio.
    """
    if len(log_ratios) < MIN_ROUND_COUNT:
        return False
    close_count = np.count_nonzero(np.abs(np.array(log_ratios) - np.median(log_ratios)) < MAX_ROUND_DEVIATION)
    return bool(close_count >= max(MIN_ROUND_COUNT, (len(log_ratios) + 3) // 2))


def _compute_normal_half_width(values: Floats, alpha: float) -> float:
    """Invert Lai's scale-invariant mixture martingale for the mean of a normal with unknown variance."""
    weight = len(values) + PRIOR_PRECISION
    growth = (weight / PRIOR_PRECISION / alpha**2) ** (1 / len(values))
    if len(values) < MIN_PROCESS_COUNT or weight <= growth * PRIOR_PRECISION:
        return math.inf
    return math.sqrt(float(values.var()) * (growth - 1) * weight / (weight - growth * PRIOR_PRECISION))


def _find_robust_lower_bound(values: Floats, alpha: float) -> float:
    """Return a one-sided bound on the center of a symmetric distribution of any shape.

    At the true center, the product of 1 + MAX_WEIGHT * clip(deviation / scale) is a martingale with mean 1, and so is
    its average over the scales. By Ville's inequality, that ever reaches 1 / alpha with probability at most alpha.
    """
    if (1 + MAX_WEIGHT) ** len(values) * alpha <= 1:
        return -math.inf
    rejected, accepted = values.min() - CLIPPING_SCALES[-1], values.max()
    for _ in range(GRID_REFINEMENT_COUNT):
        centers = rejected + (accepted - rejected) * GRID_FRACTIONS
        deviations = (values - centers[:, None]) / CLIPPING_SCALES[:, None, None]
        martingales = np.log1p(MAX_WEIGHT * deviations.clip(-1, 1)).sum(axis=2)
        # The martingale decreases with the center. Its logarithm is capped to avoid overflow.
        index = int(np.count_nonzero(np.exp(np.minimum(martingales, 100)).mean(axis=0) * alpha >= 1))
        index = min(max(index, 1), len(centers) - 1)
        rejected, accepted = centers[index - 1], centers[index]
    return float(rejected)
