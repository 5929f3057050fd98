"""Selection of the panels that `bench compare` and the HTML page draw."""

from reports.charts.bars import build_runtime_panels
from reports.charts.canvas import Panel
from reports.charts.energy import build_energy_panels
from reports.charts.scatter import build_accuracy_panels, build_latency_panels
from reports.views.comparison import Comparison

_PANEL_BUILDERS = {
    "latency": build_latency_panels,
    "accuracy": build_accuracy_panels,
    "energy": build_energy_panels,
    "runtimes": build_runtime_panels,
}
CHART_REQUIREMENTS = {
    "latency": "a row with a time and a known count",
    "accuracy": "a row with an accuracy, from `bench run --data`",
    "energy": "a row with mj_per_image, from `bench run --power`",
    "runtimes": "a row with a time",
}


def build_comparison_panels(comparison: Comparison, chart_kind: str | None = None) -> list[Panel]:
    """Return the panels of `chart_kind`, or of every kind that applies to `comparison` if it is None."""
    default_kinds = [kind for kind in _PANEL_BUILDERS if kind != "runtimes" or comparison.has_several_runtimes]
    return [
        panel for kind in ([chart_kind] if chart_kind else default_kinds) for panel in _PANEL_BUILDERS[kind](comparison)
    ]
