"""The chart of energy against latency."""

from functools import partial

from matplotlib.axes import Axes

from reports.charts.canvas import (
    LATENCY_LABEL,
    MUTED_COLOUR,
    SPOILED_MARKER,
    Drawing,
    Panel,
    compute_log_limits,
    get_latency_bounds,
    get_runtime_styles,
    set_log_ticks,
    shorten_label,
)
from reports.charts.labels import label_points
from reports.views import formatting
from reports.views.comparison import Comparison, EnergySeries, describe_batch_and_threads


def build_energy_panels(comparison: Comparison) -> list[Panel]:
    runtime_styles = get_runtime_styles(comparison.rows)
    return [
        Panel(
            series.title,
            f"{describe_batch_and_threads([case.row for case in series.cases])}. Power source: {series.power_source}",
            4.2,
            partial(_draw_energy, series, runtime_styles),
        )
        for series in comparison.energy_series
    ]


def _draw_energy(series: EnergySeries, runtime_styles: dict[str, dict[str, str]], axes: Axes) -> Drawing:
    points = [(case.ms, case.row.mj_per_image or 0) for case in series.cases]
    bounds = [get_latency_bounds(case.row, case.ms) for case in series.cases]
    time_limits = compute_log_limits([bound for pair in bounds for bound in pair], 0.15)
    energy_limits = compute_log_limits([energy for _, energy in points], 0.15)
    axes.set(xscale="log", yscale="log", xlim=time_limits, ylim=energy_limits)
    axes.set(xlabel=LATENCY_LABEL, ylabel="Energy (mJ/image)")
    set_log_ticks(axes.xaxis, time_limits)
    set_log_ticks(axes.yaxis, energy_limits)

    handles = {}
    for case, (ms, energy), (low, high) in zip(series.cases, points, bounds, strict=True):
        row = case.row
        style = {"color": MUTED_COLOUR, "marker": SPOILED_MARKER} if row.spoiled else runtime_styles[row.runtime]
        axes.hlines(energy, low, high, color=style["color"], linewidth=1)
        (handles["SPOILED" if row.spoiled else row.runtime],) = axes.plot(
            ms, energy, linestyle="", color=style["color"], marker=style["marker"], zorder=4
        )
    # The marker identifies the runtime of a clean row, so its label omits it.
    short_names: dict[int, str] = {}
    for runtime in {case.row.runtime for case in series.cases}:
        indices = [index for index, case in enumerate(series.cases) if case.row.runtime == runtime]
        case_names = formatting.build_case_names([series.cases[index].row for index in indices])
        short_names |= dict(zip(indices, case_names, strict=True))
    names = {
        index: f"{series.cases[index].name} SPOILED" if series.cases[index].row.spoiled else short_names[index]
        for index in sorted(short_names, key=lambda index: points[index][1])
    }
    entries = [(handle, shorten_label(label, axes)) for label, handle in handles.items()]
    return Drawing(entries, partial(label_points, axes, points, names), min_height_inches=1.0)
