import math

import numpy as np
import pytest

from harness.measurement import sequential, stats, timing
from reports.results.estimates.paired import compute_paired_log_ratios
from tests.simulation import FORKED, SimulatedMachine


def simulate_run(seed, true_seconds, **machine_options):
    """Simulate `bench run`: add generations until the estimates are precise or the default limit is reached."""
    machine, cases = SimulatedMachine(seed, **machine_options), [[] for _ in true_seconds]
    is_forked = FORKED.items() <= machine_options.items()
    case_seconds = timing.SECONDS_PER_FORKED_CASE if is_forked else timing.SECONDS_PER_SPAWNED_CASE
    limit_seconds = max(timing.MIN_TIME_LIMIT_SECONDS, case_seconds * len(true_seconds))
    while machine.seconds < limit_seconds:
        machine.run_generation(true_seconds, cases)
        if len(cases[0]) >= timing.DEFAULT_PROCESS_COUNT:
            summaries = stats.summarize_series(cases, machine.seconds)
            if all(summary.seconds.error <= timing.TARGET_RELATIVE_ERROR for summary in summaries):
                break
    return stats.summarize_series(cases, machine.seconds), cases


@pytest.mark.parametrize("worker_options", [{}, FORKED], ids=["spawned", "forked"])
@pytest.mark.parametrize("model_count", [1, 5])
@pytest.mark.parametrize(
    "machine_options",
    [
        {"drift_seconds": 0.5},
        {"drift_seconds": 2.0},
        {"drift": 0, "process_deviation": 0.03},
        {"drift": 0, "process_deviation": 0.005, "noise": 0.003},
    ],
    ids=["fast drift", "slow drift", "process variance", "low noise"],
)
def test_interval_coverage_is_at_least_90_percent(model_count, machine_options, worker_options):
    machine_options = machine_options | worker_options
    estimates = [simulate_run(seed, [0.01] * model_count, **machine_options)[0][0].seconds for seed in range(150)]
    assert np.mean([estimate.low <= 0.01 <= estimate.high for estimate in estimates]) >= 0.9
    assert np.median([estimate.error for estimate in estimates]) < 0.2


def test_drift_correction_reduces_variance_of_ratio():
    corrected_errors, raw_errors, coverage_flags = [], [], []
    for seed in range(100):
        summaries, cases = simulate_run(seed, [1, 2, 3, 4, 5], drift=0.15, drift_seconds=1.0, process_deviation=0.005)
        corrected_errors.append(math.log(summaries[1].seconds.value / summaries[0].seconds.value / 2))
        first_median, second_median = (
            np.median([seconds for process in case for seconds in process.values()]) for case in cases[:2]
        )
        raw_errors.append(math.log(second_median / first_median / 2))
        coverage_flags.append(
            abs(corrected_errors[-1])
            <= math.hypot(summaries[0].drift_corrected_error, summaries[1].drift_corrected_error)
        )
    assert np.std(corrected_errors) < 0.6 * np.std(raw_errors)
    assert np.mean(coverage_flags) >= 0.9


def test_transient_uneven_speedup_does_not_change_estimates():
    _, cases = simulate_run(0, [1, 2, 3, 4, 5], drift=0, process_deviation=0.003, noise=0.01)
    perturbed_cases = [
        [
            {round_number: seconds * (factor if round_number <= 3 else 1) for round_number, seconds in process.items()}
            for process in case
        ]
        for case, factor in zip(cases, [0.9, 0.8, 0.7, 0.6, 0.6], strict=True)
    ]
    assert [summary.seconds.value for summary in stats.summarize_series(perturbed_cases, 7)] == pytest.approx(
        [1, 2, 3, 4, 5], rel=0.02
    )


def test_two_processes_give_no_interval():
    (summary,) = stats.summarize_series([[dict.fromkeys(range(50), 2.0), dict.fromkeys(range(50, 100), 2.0)]], 100)
    assert summary.seconds == stats.Estimate(pytest.approx(2.0), None, None)


def test_single_model_has_no_drift_corrected_error():
    assert simulate_run(0, [1])[0][0].drift_corrected_error is None


@pytest.mark.parametrize("degrees_of_freedom", [1000, 1.5], ids=["normal", "heavy tails"])
def test_sequential_interval_stays_valid_under_optional_stopping(degrees_of_freedom):
    miss_count = 0
    for seed in range(400):
        log_ratios = 0.1 + 0.02 * np.random.default_rng(seed).standard_t(degrees_of_freedom, 30)
        estimates = (sequential.estimate_sequential_ratio(log_ratios[:count], 0.05) for count in range(1, 31))
        miss_count += any(
            estimate.low is not None and not estimate.low <= math.exp(0.1) <= estimate.high for estimate in estimates
        )
    assert 0 < miss_count <= 20


def test_one_outlying_pair_neither_moves_nor_widens_the_ratio():
    log_ratios = [*np.random.default_rng(0).normal(0.03, 0.005, 14), -0.5]
    estimate = sequential.estimate_sequential_ratio(log_ratios, 0.02)
    assert estimate.value == pytest.approx(1.03, abs=0.005)
    assert 1.01 < estimate.low < estimate.high < 1.05


@pytest.mark.parametrize(
    ("log_ratios", "expected"),
    [([0.1, 0.1], False), ([0.1, 0.11, 0.09], True), ([0.1, 0.5, 0.1], False), ([0.1, 0.5, 0.1, 0.11], True)],
)
def test_pair_ends_when_three_rounds_agree(log_ratios, expected):
    assert sequential.are_rounds_consistent(log_ratios) == expected


def test_paired_ratios_use_only_shared_rounds():
    old = [{1: 1.0, 2: 2.0}, {3: 1.0}, {5: 1.0}]
    new = [{1: 2.0, 2: 4.0}, {4: 9.0}, {5: 3.0}]
    assert compute_paired_log_ratios(old, new) == pytest.approx([math.log(2), math.log(3)])
