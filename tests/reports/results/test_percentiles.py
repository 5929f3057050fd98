import numpy as np
import pytest

from reports.results.percentiles import compute_percentile


@pytest.mark.parametrize(("percent", "required_count"), [(50, 10), (95, 100), (99, 500)])
def test_percentile_is_none_below_the_required_count(percent, required_count):
    assert compute_percentile(range(required_count - 1), percent) is None
    assert compute_percentile(range(required_count, 0, -1), percent) == required_count - 5


@pytest.mark.parametrize("percent", [50, 95, 99])
def test_percentile_equals_the_inverted_distribution_function(percent):
    generator = np.random.default_rng(percent)
    for count in (500, 501, 777, 2000):
        values = generator.lognormal(size=count)
        assert compute_percentile(values, percent) == np.percentile(values, percent, method="inverted_cdf")


@pytest.mark.parametrize(("stall_rate", "expected_p99"), [(0.03, 10.0), (0.002, 1.0)])
def test_p99_shows_stalls_only_if_they_exceed_one_percent_of_calls(stall_rate, expected_p99):
    generator = np.random.default_rng(0)
    for _ in range(50):
        values = np.where(generator.random(2000) < stall_rate, 10.0, 1.0) * generator.lognormal(0, 0.02, 2000)
        assert compute_percentile(values, 50) == pytest.approx(1.0, rel=0.01)
        assert compute_percentile(values, 99) == pytest.approx(expected_p99, rel=0.1)
