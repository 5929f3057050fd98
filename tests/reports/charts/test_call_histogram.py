import pytest

from reports.charts.call_histogram import BIN_COUNT, build_call_histograms
from tests.reports.row_fixtures import create_row


def test_bars_and_percentiles_share_a_log_axis():
    times = [1.0] * 900 + [9.0] * 64 + [100.0] * 36
    percentiles = {"call_ms_p50": 1.0, "call_ms_p95": 9.0, "call_ms_p99": 100.0}
    (histogram,) = build_call_histograms(
        [create_row(batch=1, steady_call_ms=times, steady_call_count=5000, **percentiles)]
    )
    assert [bar.height for bar in histogram.bars] == pytest.approx([1, 8 / 30, 6 / 30], abs=0.001)
    for bar, mark in zip(histogram.bars, histogram.percentiles, strict=True):
        assert bar.position <= mark.position < bar.position + 100 / BIN_COUNT
    assert histogram.percentiles[1][:2] == (
        pytest.approx(47.76, abs=0.01),
        "p95 9.00 ms",
    )  # ln(9 * 1.05) / ln(100 * 1.05^2)
    assert [(mark.is_label_on_left, mark.level) for mark in histogram.percentiles] == [
        (False, 0),
        (False, 1),
        (True, 2),
    ]
    assert histogram.summary == "5000 calls at batch 1, slowest 100 ms"


def test_missing_percentiles_and_faults_are_stated():
    row = create_row(steady_call_ms=[2.0] * 10, steady_call_count=10, call_ms_p50=2.0, spoiled=["throttling"])
    (histogram,) = build_call_histograms([row, create_row("no-steady-loop")])
    assert [mark[:2] for mark in histogram.percentiles] == [(50, "p50 2.00 ms")]
    assert all(part in histogram.summary for part in ("SPOILED by throttling", "p95 needs 100", "p99 needs 500"))
