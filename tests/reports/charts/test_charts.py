from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from reports.analysis import compare_rows
from reports.charts.canvas import use_chart_style
from reports.charts.layout import compose_figure, render_panels
from reports.charts.selection import build_comparison_panels
from reports.charts.timeline import build_sustained_panel, build_trend_panels
from reports.results.records import Health, Results
from reports.views.history import build_trend_table, collect_sustained_runs, collect_trends
from tests.reports.row_fixtures import (
    SPECIAL_CHARACTER_NAMES,
    create_failed_row,
    create_row,
    create_sustained_row,
    create_zoo_rows,
)


@pytest.mark.parametrize("is_dense", [False, True])
def test_scatter_labels_all_zoo_models_without_overlap(is_dense):
    rows = create_zoo_rows()
    if is_dense:  # time proportional to cost clusters the small models most densely
        rows = [create_row(row.model, row.flops / 1e8, flops=row.flops) for row in rows]
    with use_chart_style():
        figure = compose_figure(build_comparison_panels(compare_rows(rows)))
        FigureCanvasAgg(figure).draw()
        (axes,) = figure.axes
        boxes = {text.get_text(): text.get_window_extent() for text in axes.texts}
    assert len(rows) == 44 and set(boxes) == {row.model for row in rows}
    assert [(first, second) for first, second in combinations(boxes, 2) if boxes[first].overlaps(boxes[second])] == []
    positions = axes.transData.transform([(row.flops, row.ms_per_image) for row in rows])
    for box in boxes.values():
        assert not box.padded(2).count_contains(positions)
        assert axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max)
    assert axes.get_xscale() == axes.get_yscale() == "log"


def test_dense_scatter_labels_largest_residuals():
    rows = [create_row(f"n{index}", index * (20 if index == 50 else 1), flops=index * 1000) for index in range(1, 101)]
    with use_chart_style():
        texts = [text.get_text() for text in compose_figure(build_comparison_panels(compare_rows(rows))).axes[0].texts]
    assert "n50" in texts and "12 of 100 points are labelled" in texts


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize(("file_format", "signature"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_charts_render_names_with_special_characters(file_format, signature):
    rows = [
        create_row(name, index + 1, flops=index + 1, batch=1 + index % 2, accuracy=50 + index)
        for index, name in enumerate(SPECIAL_CHARACTER_NAMES)
    ]
    assert render_panels(build_comparison_panels(compare_rows(rows)), file_format).startswith(signature)


def test_trend_tracks_model_across_file_changes_and_failed_runs():
    history = [
        create_row(ms=1.0, day=1, commit="aaa"),
        create_row(ms=3.0, day=2, commit="bbb", spoiled=["under-voltage"]),
        create_failed_row(day=3, commit="ccc"),
        create_row(ms=1.1, day=4, commit="ddd", model_hash="wider"),
    ]
    (trend,) = collect_trends([Results(tool_version="0", rows=[row]) for row in reversed(history)])
    assert [(line[1], line[3], line[4], line[6]) for line in build_trend_table(trend).rows] == [
        ("aaa", "1.00 ±2.0%", "-", ""),
        ("bbb", "3.00 SPOILED", "-", ""),
        ("ccc", "failed", "-", ""),
        ("ddd", "1.10 ±2.0%", "+10.0%", "model file"),
    ]
    (axes,) = compose_figure(build_trend_panels(trend)).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["aaa", "bbb", "ccc", "ddd"]
    assert axes.lines[0].get_xydata().tolist() == [[0, 1.0], [3, 1.1]]
    assert [text.get_text() for text in axes.figure.legends[0].texts] == ["net", "SPOILED", "a case failed"]


def test_sustained_chart_plots_latency_and_clock_and_marks_unknown_sensor():
    run = create_sustained_row()
    for time_slice in run.processes[0].slices:
        time_slice.health = Health(clock_mhz=time_slice.health.clock_mhz)
    latency_axes, temperature_axes, clock_axes = (
        compose_figure([build_sustained_panel(*collect_sustained_runs([run]))]).axes[0].child_axes
    )
    assert latency_axes.lines[0].get_xydata()[[0, -1]].ravel() == pytest.approx([0, 30, 116, 35])
    assert set(clock_axes.lines[0].get_ydata()) == {1400, 1200}
    assert "unknown" in temperature_axes.texts[0].get_text()
