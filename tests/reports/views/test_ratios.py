import json
import math

import numpy as np
import pytest
from scipy import stats as scipy_stats

from harness.measurement import stats
from reports.formats import render_rows
from reports.results.estimates.derivation import derive_figures, requires_samples
from reports.results.estimates.paired import estimate_time_ratio
from reports.results.estimates.student_t import compute_t_quantile
from reports.results.records import Process, Slice
from reports.views.table14 import build_table14
from tests.reports.row_fixtures import add_samples, create_board_row, create_failed_row, create_row
from tests.reports.views.test_table14 import get_columns
from tests.simulation import SimulatedMachine


def create_paired_row(model, ms, **overrides):
    return add_samples(create_row(model, ms, **{"comparison": "run"} | overrides))


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3, 4, 9, 200])
def test_t_quantile_matches_scipy(degrees_of_freedom):
    assert compute_t_quantile(degrees_of_freedom) == pytest.approx(scipy_stats.t.ppf(0.975, degrees_of_freedom))


@pytest.mark.parametrize(("sensitivity", "drift_seconds"), [(1.0, 2), (1.3, 2), (1.3, 10)])
def test_relative_interval_covers_the_true_ratio(sensitivity, drift_seconds):
    covered = []
    for seed in range(100):
        machine, cases = SimulatedMachine(seed, drift=0.12, drift_seconds=drift_seconds), [[], []]
        for _ in range(5):
            machine.run_generation(np.array([1.0, 1.0]), cases)
        cases[1] = [{number: 2 * time**sensitivity for number, time in process.items()} for process in cases[1]]
        rows = []
        for case, summary in zip(cases, stats.summarize_series(cases, machine.seconds), strict=True):
            time = summary.seconds
            processes = [
                Process(slices=[Slice(round=key, at=key * 0.09, samples=[value]) for key, value in process.items()])
                for process in case
            ]
            rows.append(
                create_row(ms=time.value, ms_low=time.low, ms_high=time.high, comparison="run", processes=processes)
            )
        ratio = estimate_time_ratio(rows[1], rows[0])
        covered.append(ratio.low <= 2 <= ratio.high)
    print("coverage", sum(covered))
    assert sum(covered) >= 90


def test_relative_follows_the_reference_and_needs_shared_rounds_for_an_interval():
    rows = [create_paired_row("a", 1), create_paired_row("b", 2), create_paired_row("c", 4, comparison="other")]
    table = build_table14(rows)
    assert get_columns(table)["pc: Relative"] == ["1.00", "2.00 ±2.1%", "4.00 ±?"]
    assert table.closing_lines == ["a is 2.00x (1.96 to 2.04) faster than b."]
    summaries = json.loads(render_rows(rows, "json", reference_model="b"))
    assert [summary["relative"] for summary in summaries] == [0.5, 1, 2]
    assert summaries[0]["relative_low"] == pytest.approx(0.5 / math.sqrt(1.02 / 0.98))


def test_stored_ratios_are_reused_without_samples_unless_the_reference_changes():
    rows = [
        row.model_copy(update={"processes": []})
        for row in derive_figures([create_paired_row("a", 1), create_paired_row("b", 2)])
    ]
    assert not requires_samples(rows) and requires_samples(rows, "b")
    assert derive_figures(rows) == rows


def test_older_row_gets_best_time_and_the_percentiles_that_its_samples_allow():
    slices = [Slice(round=index, at=index, samples=[seconds] * 60) for index, seconds in enumerate((0.02, 0.01))]
    table = build_table14([create_row(ms=20, batch=1, ms_low=10, ms_high=30, processes=[Process(slices=slices)])])
    headers = ("Best (ms/image)", "Images/s", "p50 (ms)", "p95 (ms)", "p99 (ms)")
    assert [get_columns(table)[f"pc: {header}"][0] for header in headers] == ["10.0", "50.0", "10.0", "20.0", "unknown"]
    assert "p99 needs 500 calls: on pc, run with --max-time 13." in table.notes


def test_devices_with_different_runtimes_share_a_line_and_name_them():
    table = build_table14([create_board_row(runtime="ncnn", settings={"per_image": True}), create_row(flops=1)])
    assert get_columns(table)["Time ratio: board (ncnn) / pc (onnxruntime)"] == ["30.0 ±2.9%"]
    assert "ncnn runs the batch image by image [all rows on board]." in table.notes


def test_fastest_runtime_is_named_and_optional_failure_is_only_a_note():
    skipped_row = create_failed_row(runtime="litert", optional=True, message="no build")
    table = build_table14([create_paired_row("net", 2), create_paired_row("net", 1, runtime="ncnn"), skipped_row])
    assert (
        table.closing_lines[-1]
        == "Fastest runtime for net on pc: ncnn is 2.00x (1.96 to 2.04) faster than onnxruntime."
    )
    assert len(table.rows) == 2 and table.notes[0] == "Not run on litert: no build [net (litert)]."


def test_large_count_is_shown_in_gflops():
    assert get_columns(build_table14([create_row(flops=1_822_151_700)]))["GFLOPs"] == ["1.82"]
