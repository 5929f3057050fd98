import math
import random

import pytest

from reports.results.ratio import compute_ratio_interval
from tests.reports.row_fixtures import create_row


def simulate_row(rng, true_ms, sigma):
    """Return a row with log-normal error `sigma` and an exact 95% interval."""
    ms, factor = true_ms * rng.lognormvariate(0, sigma), math.exp(1.96 * sigma)
    return create_row(ms=ms, ms_low=ms / factor, ms_high=ms * factor)


@pytest.mark.parametrize(("numerator_sigma", "denominator_sigma"), [(0.02, 0.02), (0.01, 0.2), (0.3, 0.1)])
def test_ratio_interval_has_nominal_coverage(numerator_sigma, denominator_sigma):
    rng = random.Random(0)
    intervals = [
        compute_ratio_interval(simulate_row(rng, 6, numerator_sigma), simulate_row(rng, 2, denominator_sigma))
        for _ in range(2000)
    ]
    assert sum(low <= 3 <= high for low, high in intervals) / len(intervals) == pytest.approx(0.95, abs=0.015)


def test_ratio_interval_preserves_asymmetric_bounds():
    exact_row, skewed_row = create_row(ms_low=1, ms_high=1), create_row(ms_low=0.8, ms_high=2)
    assert compute_ratio_interval(skewed_row, exact_row) == pytest.approx((0.8, 2))
    assert compute_ratio_interval(exact_row, skewed_row) == pytest.approx((0.5, 1.25))


def test_ratio_interval_is_none_without_row_interval():
    row = create_row(ms_low=None, ms_high=None)
    assert compute_ratio_interval(row, create_row()) is None
    assert compute_ratio_interval(create_row(), row) is None
