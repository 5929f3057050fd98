"""The bar chart of runtimes by device."""

from collections.abc import Sequence
from functools import partial

from matplotlib import rcParams, ticker
from matplotlib.axes import Axes

from reports.charts.canvas import (
    LATENCY_LABEL,
    MUTED_COLOUR,
    POINTS_PER_INCH,
    SPOILED_MARKER,
    TEXT_COLOUR,
    Drawing,
    Panel,
    get_figure_width_inches,
    get_latency_bounds,
    get_runtime_styles,
    is_compact,
    shorten_label,
    wrap_to_width,
)
from reports.views import formatting
from reports.views.comparison import Comparison, RuntimeGroup, describe_batch_and_threads

MAX_LINES_PER_PANEL = 48  # a line is a model's name or a bar
LINE_HEIGHT_INCHES = 0.22
MIN_LINE_SPACING = 1.2  # in units of the font size


def build_runtime_panels(comparison: Comparison) -> list[Panel]:
    """Return a panel per device, or several if it has many models. Each has its own time axis."""
    runtime_styles = get_runtime_styles(comparison.rows)
    return [
        Panel(
            f"Latency by runtime on {device}",
            describe_batch_and_threads([case.row for group in groups for case in group.cases]),
            LINE_HEIGHT_INCHES * _count_lines(groups),
            partial(_draw_bars, groups, runtime_styles),
        )
        for device, device_groups in comparison.runtime_groups.items()
        for groups in _split_groups(device_groups)
    ]


def _count_lines(groups: Sequence[RuntimeGroup]) -> int:
    return sum(1 + len(group.cases) for group in groups)


def _split_groups(groups: Sequence[RuntimeGroup]) -> list[list[RuntimeGroup]]:
    chunks: list[list[RuntimeGroup]] = []
    for group in groups:
        if not chunks or _count_lines([*chunks[-1], group]) > MAX_LINES_PER_PANEL:
            chunks.append([])
        chunks[-1].append(group)
    return chunks


def _draw_bars(groups: Sequence[RuntimeGroup], runtime_styles: dict[str, dict[str, str]], axes: Axes) -> Drawing:
    font_size = rcParams["font.size"] - 1
    add_text = partial(axes.text, size=font_size, va="center", transform=axes.get_yaxis_transform())
    max_label_width = get_figure_width_inches(axes) * POINTS_PER_INCH / 4
    tick_labels: dict[int, str] = {}
    entries, line_index = [], 0
    for group in groups:
        add_text(0.01, line_index, shorten_label(group.name, axes), weight="bold", in_layout=False)
        for case in group.cases:
            line_index += 1
            colour = "#d0d0d0" if case.row.spoiled else runtime_styles[case.row.runtime]["color"]
            axes.barh(line_index, case.ms, height=0.75, color=colour)
            low, high = get_latency_bounds(case.row, case.ms)
            if case.row.spoiled:
                (handle,) = axes.plot(case.ms, line_index, SPOILED_MARKER, color=MUTED_COLOUR)
                entries = [(handle, "SPOILED")]
            elif low < high:
                axes.plot([low, high], [line_index] * 2, "|-", color=TEXT_COLOUR, linewidth=0.8, markeredgewidth=0.8)
            # The asterisk refers to a table's notes, which a chart lacks.
            add_text(1.01, line_index, formatting.format_latency(case.row).removesuffix("*"))
            tick_labels[line_index] = wrap_to_width(shorten_label(case.name, axes), max_label_width, font_size)
        line_index += 1
    axes.set_yticks(list(tick_labels), list(tick_labels.values()), size=font_size)
    axes.set(xlim=(0, None), ylim=(line_index - 0.4, -0.6), xlabel=LATENCY_LABEL)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4 if is_compact(axes) else 10, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.yaxis.grid(False)
    axes.tick_params(axis="y", length=0)
    text_lines_per_bar = max(label.count("\n") + 1 for label in tick_labels.values())
    min_height = line_index * text_lines_per_bar * MIN_LINE_SPACING * font_size
    return Drawing(entries, min_height_inches=min_height / POINTS_PER_INCH)
