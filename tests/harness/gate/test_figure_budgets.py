import json

import numpy as np
import pytest

from devices.inventory import Device, Inventory
from harness.gate import figure_budgets, rules
from harness.gate.dispatch import CheckRequest, MeasurementOptions, run_check
from harness.gate.rules import Limits
from harness.run import steady
from reports.results.records import Row
from tests import device_fixtures, onnx_models
from tests.support import ROOT, run_bench

INVENTORY = Inventory({"pc": Device("pc")})


def write_suite(directory, budgets):
    (directory / "suite.yaml").write_text(f"models:\n  net: {{source: net.onnx, batch: 2, budgets: {{{budgets}}}}}")
    return str(directory / "suite.yaml")


@pytest.mark.parametrize("call_count", [500, 5000])
def test_p99_verdicts_in_simulation(call_count):
    rng, true_p99 = np.random.default_rng(0), -np.log(0.01)

    def simulate_outcomes(budget_ms, trial_count=100):
        samples = (steady.select_quantiles(np.sort(rng.exponential(size=call_count))) for _ in range(trial_count))
        return [rules.select_outcome(figure_budgets.evaluate_p99(ms, call_count, budget_ms)) for ms in samples]

    outcomes = simulate_outcomes(true_p99, 1000)
    assert outcomes.count("regression") <= 25 and outcomes.count("pass") <= 25
    assert simulate_outcomes(true_p99 / 2).count("regression") == 100
    assert simulate_outcomes(true_p99 * 2.5).count("pass") >= 97


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"load_ms": 11}, [("regression", "load_ms=11")]),
        ({"file_mb": 3}, [("regression", "file_mb=3")]),
        ({"steady_call_ms": [1] * 950 + [9] * 50}, [("regression", "call_ms_p99=9")]),
        ({"steady_call_count": 499}, [("inconclusive", "needs 500 calls")]),
        ({"steady_call_count": None}, [("inconclusive", "call_ms_p99=5 was not checked")]),
        ({"spoiled": ["throttling"]}, [("inconclusive", "call_ms_p99=5"), ("inconclusive", "load_ms=10")]),
    ],
)
def test_budgets_on_a_row(changes, expected):
    figures = {"load_ms": 9, "file_mb": 1, "steady_call_count": 1000, "steady_call_ms": [1] * 1000} | changes
    row = Row(model="net", device="pc", date="", status="ok", **figures)
    findings = figure_budgets.evaluate_row(row, Limits(0.1, call_ms_p99=5, load_ms=10, file_mb=2))
    for finding, (outcome, text) in zip(findings, expected, strict=True):
        assert finding.outcome == outcome and text in finding.reason


def test_results_file_without_the_figures_does_not_pass(tmp_path):
    path = ROOT / "tests/harness/stored/version-1/results.json"
    name = json.loads(path.read_text())["rows"][0]["model"]
    (tmp_path / "suite.yaml").write_text(f"models:\n  {name}: {{source: munet, budgets: {{file_mb: 9, load_ms: 8}}}}")
    request = CheckRequest(str(path), str(path), str(tmp_path / "suite.yaml"))
    verdict = run_check(request, INVENTORY, device_fixtures.create_context())[0]
    assert verdict.verdict == "inconclusive"
    assert sum("was not checked" in reason for reason in verdict.reasons) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "outcome", "reason_count"), [(1e-6, "regression", 3), (1e6, "unchanged", 0)])
def test_live_check_measures_the_budgets_of_an_unchanged_model(tmp_path, limit, outcome, reason_count):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    write_suite(tmp_path, f"call_ms_p99: {limit}, load_ms: {limit}, file_mb: {limit}")
    run_bench("baseline", "--suite", "suite.yaml", "--threads", "1", cwd=tmp_path)
    directory = str(tmp_path / "baseline")  # as NEW, it supplies the stored budgets
    request = CheckRequest(directory, directory, options=MeasurementOptions(threads=1))
    (verdict,) = run_check(request, INVENTORY, device_fixtures.create_context())
    assert (verdict.verdict, len(verdict.reasons)) == (outcome, reason_count)
