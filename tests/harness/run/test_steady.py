import random
from types import SimpleNamespace

import pytest

from devices.agent import steady_loop, worker
from devices.inventory import Device
from harness.cases import selection, suites
from harness.run import steady
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from harness.run.suite_options import apply_suite_options
from reports.results.percentiles import compute_percentile
from reports.results.records import Row
from tests import device_fixtures, onnx_models


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, call_count=0)
    fake_time = SimpleNamespace(perf_counter=lambda: clock.seconds, process_time=lambda: clock.seconds)
    monkeypatch.setattr(steady_loop, "time", fake_time)
    monkeypatch.setattr(worker, "time", fake_time)
    return clock


def create_model(clock, get_call_ms):
    def run_model(feeds):
        clock.seconds += get_call_ms(clock.call_count) / 1000
        clock.call_count += 1

    return SimpleNamespace(run=run_model, feeds={})


def simulate_row(clock, get_call_ms, seconds):
    result = steady_loop.time_each_call(create_model(clock, get_call_ms), 0, seconds)
    row = Row(model="net", device="pc", date="", status="ok")
    steady.add_percentiles(row, steady.LoopResult(result.samples))
    return row


def test_periodic_stall_sets_p99_and_first_call_after_resuming_is_excluded(clock):
    row = simulate_row(clock, lambda index: 500 if index == 0 else 20 if index % 50 == 0 else 1, 1.0)
    assert (row.call_ms_p50, row.call_ms_p95, row.call_ms_p99, row.steady_call_ms[-1]) == (1, 1, 20, 20)
    assert row.steady_call_count == len(row.steady_call_ms) == clock.call_count - 1


@pytest.mark.parametrize(("stall_fraction", "expected_p99"), [(0.003, 1), (0.03, 10)])
def test_random_stalls_and_stored_quantiles(clock, stall_fraction, expected_p99):
    rng = random.Random(0)
    row = simulate_row(clock, lambda _: rng.gauss(1, 0.01) * (10 if rng.random() < stall_fraction else 1), 7.0)
    assert row.call_ms_p50 == pytest.approx(1, rel=0.01) and row.call_ms_p99 == pytest.approx(expected_p99, rel=0.04)
    assert row.steady_call_count > 5000 and len(row.steady_call_ms) == 1000
    assert [compute_percentile(row.steady_call_ms, percent) for percent in (50, 95, 99)] == [
        row.call_ms_p50,
        row.call_ms_p95,
        row.call_ms_p99,
    ]


def test_percentile_with_too_few_calls_is_null(clock):
    row = simulate_row(clock, lambda _: 5, 1.0)
    assert (row.call_ms_p95, row.call_ms_p99) == (5, None)


def test_mean_call_time_includes_stalls(clock):
    result = steady_loop.time_mean_call(create_model(clock, lambda index: 1 if index % 10 else 11), 0.1, 10)
    assert result.samples == [pytest.approx(0.002, rel=0.01)]


def test_load_time_excludes_inputs_and_calls(clock, monkeypatch):
    def load_model(spec):
        clock.seconds += 3
        return create_model(clock, lambda index: 1 if index else 40).run

    def create_feeds(inputs):
        clock.seconds += 7

    monkeypatch.setattr("devices.agent.tensors.create_feeds", create_feeds)
    monkeypatch.setattr(worker.gc, "disable", lambda: None)
    process = worker.Worker()
    process._backend, process._idle_mb = SimpleNamespace(load_model=load_model), 0
    result = process.load_model(SimpleNamespace(inputs=[]), 2)
    assert (result.model_load_seconds, result.call_seconds) == (3, [0.04, 0.001])


@pytest.mark.slow
def test_only_batch_1_and_budgeted_cases_get_a_steady_loop(tmp_path):
    path = onnx_models.create_conv_chain(tmp_path / "net.onnx")
    (tmp_path / "suite.yaml").write_text(
        "models:\n"
        "  single: {source: net.onnx, batch: 1}\n"
        "  budgeted: {source: net.onnx, batch: 2, budgets: {pc: {call_ms_p99: 5}}}\n"
        "  other: {source: net.onnx, batch: 2, budgets: {pi: {call_ms_p99: 5}}}\n"
    )
    entries, context = suites.load_suite(tmp_path / "suite.yaml"), device_fixtures.create_context(max_seconds=0.4)
    cases = apply_suite_options(
        selection.build_cases([item.request for item in entries], context, threads=[1]), entries
    )
    rows = measure_cases(cases, [Device("pc")], context, open_journal(tmp_path / "r.json", []))
    assert [bool(row.steady_call_count) for row in rows] == [True, True, False]
    assert rows[0].steady_call_ms[0] <= rows[0].call_ms_p50 <= rows[0].steady_call_ms[-1]
    for row in rows:
        assert row.file_mb == path.stat().st_size / 1e6 and row.load_ms > 0 and row.first_call_ms > 0
