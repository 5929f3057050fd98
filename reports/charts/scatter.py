"""The charts of `bench compare`: latency against cost, and accuracy against latency."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from reports.charts.canvas import (
    LATENCY_LABEL,
    MUTED_COLOUR,
    SPOILED_MARKER,
    TEXT_COLOUR,
    Drawing,
    LegendEntry,
    Panel,
    compute_log_limits,
    escape_missing_glyphs,
    get_latency_bounds,
    get_series_style,
    is_compact,
    set_log_ticks,
)
from reports.charts.labels import label_points
from reports.views.comparison import (
    COST_NAMES,
    COST_UNITS,
    Comparison,
    CostMetric,
    CostPoint,
    Frontier,
    FrontierPoint,
    LatencySeries,
    describe_fit,
)

MAX_SHORT_PANEL_POINTS = 24  # more points get a higher panel, for their labels
MAX_CATEGORIES = 8  # the number of distinct markers


def build_latency_panels(comparison: Comparison) -> list[Panel]:
    panels = []
    for device, series_list in comparison.series.items():
        point_count = sum(len(series.points) for series in series_list)
        rows = comparison.rows[device]
        machine = next((row.machine for row in rows if row.machine), None)
        subtitle_parts = [
            (machine.board or machine.cpu) if machine else None,
            series_list[0].settings if len(series_list) == 1 else None,
        ]
        panels.append(
            Panel(
                f"Latency against {COST_NAMES[comparison.cost_metric]} on {device}",
                "; ".join(filter(None, subtitle_parts)),
                height_inches=7.0 if point_count > MAX_SHORT_PANEL_POINTS else 4.2,
                draw=partial(_draw_latency, series_list, comparison.cost_metric),
            )
        )
    return panels


def build_accuracy_panels(comparison: Comparison) -> list[Panel]:
    subtitle = "Top-1, measured on the device. The connected circles are the Pareto frontier of accuracy and latency."
    return [
        Panel(frontier.title, subtitle, 4.2, partial(_draw_frontier, frontier)) for frontier in comparison.frontiers
    ]


def _group_by_category(series_list: Sequence[LatencySeries]) -> dict[str, list[CostPoint]]:
    """Group the clean points for colouring: by settings if there are several series, otherwise by model family."""
    categories: dict[str, list[CostPoint]] = defaultdict(list)
    for series in series_list:
        for point in series.points:
            family = re.sub(r"(?<=Net).*", "", point.row.family or "other")  # IoTNet-3-4 is an IoTNet
            category = series.settings if len(series_list) > 1 else family
            if not point.row.spoiled:
                categories[
                    category if category in categories or len(categories) < MAX_CATEGORIES - 1 else "other"
                ].append(point)
    return categories


def _draw_latency(series_list: Sequence[LatencySeries], cost_metric: CostMetric, axes: Axes) -> Drawing:
    points = [point for series in series_list for point in series.points]
    cost_limits = compute_log_limits([point.cost for point in points], 0.16)
    time_limits = compute_log_limits(
        [bound for point in points for bound in get_latency_bounds(point.row, point.ms)], 0.1
    )
    axes.set(xscale="log", yscale="log", xlim=cost_limits, ylim=time_limits)
    axes.set_ylabel("Time (ms/image),\n95% interval")
    axes.set_xlabel(
        f"{COST_NAMES[cost_metric]} per image" + ("" if is_compact(axes) else f" ({COST_UNITS[cost_metric]})")
    )
    set_log_ticks(axes.xaxis, cost_limits, use_si_prefixes=True)
    set_log_ticks(axes.yaxis, time_limits)

    categories = _group_by_category(series_list)
    styles = {category: get_series_style(index) for index, category in enumerate(categories)}
    entries = [
        (_draw_points(axes, category_points, styles[category]), escape_missing_glyphs(category))
        for category, category_points in categories.items()
    ]
    if list(categories) == ["other"]:
        entries = []
    if spoiled_points := [point for point in points if point.row.spoiled]:
        entries.append(
            (
                _draw_points(axes, spoiled_points, {"color": MUTED_COLOUR, "marker": SPOILED_MARKER}),
                "SPOILED, excluded from the fit",
            )
        )
    fit_entries: list[LegendEntry] = []
    for series in series_list:
        if series.fit and (len(series_list) == 1 or series.settings in styles):
            end_costs = [series.points[0].cost, series.points[-1].cost]
            colour = styles[series.settings]["color"] if len(series_list) > 1 else MUTED_COLOUR
            (line,) = axes.plot(
                end_costs,
                [series.fit.predict_ms(cost) for cost in end_costs],
                "--",
                color=colour,
                linewidth=0.9,
                alpha=0.6,
            )
            if not is_compact(axes):
                fit_entries.append((line, describe_fit(series.fit, cost_metric)))
            elif len(series_list) == 1:
                fit_entries = [(line, f"fit: exponent {series.fit.exponent:.2f} ±{series.fit.exponent_error:.2f}")]
            else:
                fit_entries = [(line, "power-law fits")]

    residuals = [
        abs(math.log(point.ms / series.fit.predict_ms(point.cost))) if series.fit else 0
        for series in series_list
        for point in series.points
    ]
    ranked_indices = sorted(range(len(points)), key=lambda index: -residuals[index])
    names = {index: points[index].name + " SPOILED" * bool(points[index].row.spoiled) for index in ranked_indices}
    coordinates = [(point.cost, point.ms) for point in points]
    return Drawing(entries + fit_entries, partial(label_points, axes, coordinates, names))


def _draw_points(axes: Axes, points: Sequence[CostPoint], style: dict[str, Any]) -> Any:
    costs = [point.cost for point in points]
    lows, highs = zip(*(get_latency_bounds(point.row, point.ms) for point in points), strict=True)
    axes.vlines(costs, lows, highs, color=style["color"], linewidth=1, zorder=3)
    return axes.plot(
        costs,
        [point.ms for point in points],
        linestyle="",
        markersize=3 if is_compact(axes) else 4.5,
        zorder=4,
        **style,
    )[0]


def _draw_frontier(frontier: Frontier, axes: Axes) -> Drawing:
    models = frontier.models
    time_limits = compute_log_limits(
        [bound for model in models for bound in get_latency_bounds(model.row, model.ms)], 0.15
    )
    accuracies = [model.accuracy for model in models]
    padding = max(1.0, 0.15 * (max(accuracies) - min(accuracies)))
    axes.set(xscale="log", xlim=time_limits, ylim=(min(accuracies) - padding, max(accuracies) + padding))
    axes.set(xlabel=LATENCY_LABEL, ylabel="Accuracy (%)")
    set_log_ticks(axes.xaxis, time_limits)

    def get_coordinates(points: Sequence[FrontierPoint]) -> tuple[list[float], list[float]]:
        return [model.ms for model in points], [model.accuracy for model in points]

    lows, highs = zip(*(get_latency_bounds(model.row, model.ms) for model in models), strict=True)
    axes.hlines(accuracies, lows, highs, color=TEXT_COLOUR, linewidth=1)
    optimal_models = [model for model in models if model.is_optimal]
    (line,) = axes.plot(
        *get_coordinates(optimal_models), drawstyle="steps-post", linewidth=1, zorder=4, **get_series_style(0)
    )
    axes.plot(
        *get_coordinates([model for model in models if not model.is_optimal]),
        linestyle="",
        zorder=4,
        **get_series_style(1),
    )
    ranked_indices = sorted(range(len(models)), key=lambda index: not models[index].is_optimal)
    names = {index: models[index].name for index in ranked_indices}
    coordinates = list(zip(*get_coordinates(models), strict=True))
    step_vertices = [(x, y) for (x, y), _ in line.get_path().iter_segments()]
    return Drawing(add_labels=partial(label_points, axes, coordinates, names, step_vertices))
