"""Time series charts: saved runs by commit, and a sustained run."""

import math
from functools import partial

from matplotlib.axes import Axes

from reports.charts.canvas import (
    COLOURS,
    SPOILED_MARKER,
    TEXT_COLOUR,
    Drawing,
    Panel,
    compute_log_limits,
    get_figure_width_inches,
    get_series_style,
    is_compact,
    set_log_ticks,
    shorten_label,
)
from reports.views import formatting
from reports.views.history import SustainedRun, Trend

LINES_PER_PANEL = 7  # the number of colours
TICKS_PER_INCH = 3
MIN_READING_HEIGHT_INCHES, MIN_COMPACT_READING_HEIGHT_INCHES = 0.7, 0.42


def build_trend_panels(trend: Trend) -> list[Panel]:
    names = [name for name, history in trend.histories.items() if any(row.ms_per_image for _, row in history)]
    title, subtitle = (
        f"Time over saved runs on {trend.device}",
        "Medians with 95% intervals, commits in the order of their first run.",
    )
    return [
        Panel(title, subtitle, 3.6, partial(_draw_trend, trend, names[start : start + LINES_PER_PANEL]))
        for start in range(0, len(names), LINES_PER_PANEL)
    ]


def _draw_trend(trend: Trend, names: list[str], axes: Axes) -> Drawing:
    entries, times, marker_handles = [], [], {}
    for index, name in enumerate(names):
        measurements = [
            (step, row, row.ms_per_image) for step, row in sorted(trend.histories[name], key=lambda item: item[0])
        ]
        clean_measurements = [
            (step, ms, row.ms_low or ms, row.ms_high or ms) for step, row, ms in measurements if ms and not row.spoiled
        ]
        steps, medians, lows, highs = zip(*clean_measurements, strict=True) if clean_measurements else ((),) * 4
        style = get_series_style(index)
        axes.vlines(steps, lows, highs, color=style["color"], linewidth=1)
        entries.append((axes.plot(steps, medians, markersize=4, linewidth=1, **style)[0], shorten_label(name, axes)))
        times += [*lows, *highs]
        for step, row, ms in measurements:
            if ms and row.spoiled:
                (marker_handles["SPOILED"],) = axes.plot(step, ms, SPOILED_MARKER, color=style["color"], markersize=8)
                times.append(ms)
    for step in {step for history in trend.histories.values() for step, row in history if row.status == "failed"}:
        marker_handles["a case failed"] = axes.axvline(step, color=TEXT_COLOUR, linestyle=":", linewidth=1)
    limits = compute_log_limits(times, 0.08)
    axes.set(yscale="log", ylim=limits, xlim=(-0.5, len(trend.steps) - 0.5), ylabel="Time (ms/image)")
    set_log_ticks(axes.yaxis, limits)
    ticks = range(0, len(trend.steps), math.ceil(len(trend.steps) / (TICKS_PER_INCH * get_figure_width_inches(axes))))
    axes.set_xticks(
        ticks,
        [shorten_label(trend.steps[tick], axes) for tick in ticks],
        rotation=35,
        ha="right",
        size=6 if is_compact(axes) else 8,
    )
    return Drawing(entries + [(handle, text) for text, handle in marker_handles.items()])


def build_sustained_panel(run: SustainedRun) -> Panel:
    row = run.row
    subtitle = f"Sustained load: {formatting.describe_runtime(row)}, batch {row.batch}, threads {row.threads}"
    return Panel(run.title, subtitle, 4.8, partial(_draw_sustained, run))


def _draw_sustained(run: SustainedRun, parent_axes: Axes) -> Drawing:
    parent_axes.set_axis_off()
    seconds = [time_slice.at for time_slice in run.slices]
    readings: dict[str, list[float | None]] = {
        "Time\n(ms/image)": [run.compute_mean_ms(time_slice) for time_slice in run.slices],
        "Temp.\n(°C)": [time_slice.health.temp_c for time_slice in run.slices],
        "Clock\n(MHz)": [time_slice.health.clock_mhz for time_slice in run.slices],
    }
    if any(time_slice.health.power_w is not None for time_slice in run.slices):
        readings["Power\n(W)"] = [time_slice.health.power_w for time_slice in run.slices]
    step = 1.05 / len(readings)
    for index, (label, values) in enumerate(readings.items()):
        axes = parent_axes.inset_axes((0, 1.05 - step * (index + 1), 1, step - 0.05))
        plot_values = [math.nan if value is None else value for value in values]
        axes.plot(seconds, plot_values, color=COLOURS[index], linewidth=1, marker=".", markersize=2)
        axes.set_ylabel(label, size=6 if is_compact(axes) else 8)
        axes.set_xlim(0, max(seconds) * 1.01 or 1)
        axes.tick_params(labelbottom=index == len(readings) - 1)
        axes.ticklabel_format(useOffset=False, style="plain")
        if all(value is None for value in values):
            axes.set_yticks([])
            axes.text(0.5, 0.5, "unknown: no sensor could be read", ha="center", transform=axes.transAxes)
    axes.set_xlabel("Elapsed time (s)")
    return Drawing(
        min_height_inches=len(readings)
        * (MIN_COMPACT_READING_HEIGHT_INCHES if is_compact(axes) else MIN_READING_HEIGHT_INCHES)
    )
