from reports.analysis import compare_rows
from reports.charts.canvas import SPOILED_MARKER
from reports.charts.energy import build_energy_panels
from reports.charts.layout import compose_figure
from reports.charts.timeline import build_sustained_panel
from reports.views.comparison import build_comparison_tables
from tests.reports.charts.chart_fixtures import create_sustained_run_with_power
from tests.reports.row_fixtures import create_row


def test_energy_is_plotted_against_latency_per_power_source():
    comparison = compare_rows(
        [
            create_row("small", 1, power_w=3, mj_per_image=3.1, power_source="meter"),
            create_row("hot", 2, power_w=4, mj_per_image=8.2, power_source="meter", spoiled=["throttling"]),
            create_row("package", 3, power_w=1, mj_per_image=3.3, power_source="RAPL"),
            create_row("unmetered", 4),
        ]
    )
    panels = build_energy_panels(comparison)
    assert [panel.subtitle.rpartition(": ")[2] for panel in panels] == ["meter", "RAPL"]
    meter_axes, rapl_axes = compose_figure(panels).axes
    assert [(*line.get_xydata()[0], line.get_marker()) for line in meter_axes.lines] == [
        (1, 3.1, "o"),
        (2, 8.2, SPOILED_MARKER),
    ]
    assert {text.get_text() for text in meter_axes.texts} == {"small", "hot SPOILED"}
    assert [line.get_xydata().tolist() for line in rapl_axes.lines] == [[[3, 3.3]]]
    assert build_comparison_tables(comparison)[-1].rows == [["package", "3.00 ±2.0%", "1.00", "3.30"]]


def test_sustained_chart_plots_power():
    run = create_sustained_run_with_power()
    *_, power_axes = compose_figure([build_sustained_panel(run)]).axes[0].child_axes
    assert power_axes.get_ylabel() == "Power\n(W)"
    assert power_axes.lines[0].get_xydata()[[0, 9, 10, -1]].tolist() == [[0, 5.5], [36, 5.5], [40, 4.25], [116, 4.25]]
