import pytest

from harness.errors import ExitCode, select_exit_code
from harness.gate import rules
from harness.measurement import sequential
from harness.measurement.stats import Estimate
from reports.results.estimates.paired import compute_paired_log_ratios
from tests.simulation import SimulatedMachine

MAX_PAIR_COUNT = 100  # approximately the count that the default time limit allows


def simulate_outcome(seed, slowdown, model_count=1):
    machine, (old, new) = SimulatedMachine(seed), ([], [])
    log_ratios = []
    for _ in range(MAX_PAIR_COUNT):
        machine.run_generation([1, 1 + slowdown], (old, new))
        log_ratios += compute_paired_log_ratios(old[-1:], new[-1:])
        ratio = sequential.estimate_sequential_ratio(log_ratios, rules.compute_alpha(model_count))
        findings = rules.evaluate_slowdown(ratio, rules.PAIRED_THRESHOLD)
        if rules.is_conclusive(findings):
            break
    return rules.select_outcome(findings)


def test_unchanged_model_has_false_positive_rate_of_at_most_1_percent():
    outcomes = [simulate_outcome(seed, 0) for seed in range(1000)]
    assert outcomes.count("regression") <= 10
    assert outcomes.count("pass") >= 980


@pytest.mark.slow
def test_run_of_40_unchanged_models_has_false_positive_rate_of_at_most_1_percent():
    runs = [[simulate_outcome(1000 * run + model, 0, model_count=40) for model in range(40)] for run in range(100)]
    assert sum("regression" in run for run in runs) <= 1
    assert sum(run == ["pass"] * 40 for run in runs) >= 95


@pytest.mark.parametrize("model_count", [1, 40])
def test_slowdown_at_threshold_is_detected_in_95_percent_of_runs(model_count):
    assert [simulate_outcome(seed, 0.03, model_count) for seed in range(300)].count("regression") >= 285


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (Estimate(1.02, 1.015, 1.025), "regression"),  # also meets the condition for pass
        (Estimate(1.01, 1.005, 1.015), "pass"),  # significantly slower, but by less than half the threshold
        (Estimate(0.5, 0.4, 0.6), "pass"),
        (Estimate(1.02, 0.99, 1.05), "inconclusive"),
        (Estimate(0.5), "inconclusive"),
        (Estimate(2.0), "inconclusive"),
    ],
)
def test_slowdown_outcome_depends_on_interval(ratio, expected):
    assert rules.select_outcome(rules.evaluate_slowdown(ratio, 0.03)) == expected


@pytest.mark.parametrize(
    ("old", "new", "budget", "expected"),
    [(100, 111, None, "regression"), (100, 109, None, "pass"), (10, 14, None, "pass"), (10, 10, 9, "regression")],
)
def test_memory_regression_requires_growth_of_10_percent_and_5_mb(old, new, budget, expected):
    assert rules.select_outcome(rules.evaluate_memory(old, new, budget)) == expected


@pytest.mark.parametrize(("budget", "expected"), [(0.8, "regression"), (1.0, "inconclusive"), (1.2, "pass")])
def test_time_budget_outcome_depends_on_interval(budget, expected):
    assert rules.select_outcome(rules.evaluate_time_budget(Estimate(1.0, 0.9, 1.1), budget)) == expected


def test_exit_code_priority_is_usage_regression_failed_inconclusive():
    codes = [ExitCode.OK, ExitCode.INCONCLUSIVE, ExitCode.FAILED, ExitCode.REGRESSION, ExitCode.USAGE]
    assert [select_exit_code(codes[:count]) for count in range(1, 6)] == [0, 4, 3, 1, 2]
    assert rules.get_exit_code([]) == ExitCode.FAILED
