"""The shared chart style, and the panel that each kind of chart provides to reports.charts.layout."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from matplotlib import font_manager, rcParams, style, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.textpath import text_to_path

from reports.rendering.tables import make_printable
from reports.results.records import Row

POINTS_PER_INCH = 72
DEFAULT_WIDTH_INCHES = 10.0
COMPACT_WIDTH_INCHES = 6.0  # a narrower chart has smaller fonts, fewer ticks and shorter axis labels
MAX_LABEL_LENGTH, MAX_COMPACT_LABEL_LENGTH = 48, 36  # characters; a longer label would cover the chart
TEXT_COLOUR, MUTED_COLOUR = "#222222", "#777777"
# The Okabe-Ito colour-blind safe palette without yellow. Markers also distinguish series in greyscale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPph"
SPOILED_MARKER = "X"
LATENCY_LABEL = "Time per image (ms), with 95% interval"

_STYLE: dict[str, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a dollar sign in a name must not start math mode
    "text.hinting": "none",  # so that a label has the same size in every format
    "text.color": TEXT_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.5,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "edge-bench",
}
_COMPACT_STYLE: dict[str, Any] = {
    "font.size": 7,
    "legend.fontsize": 6,
    "legend.columnspacing": 1.0,
    "legend.labelspacing": 0.25,
    "axes.labelpad": 2,
    "axes.linewidth": 0.6,
    "lines.markersize": 4,
    **{f"{axis}tick.major.{name}": 2 for axis in "xy" for name in ("size", "pad")},
}
MAX_LOG_TICKS = 11
_LOG_TICK_STEPS = ((1, 1.2, 1.5, 2, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))

LegendEntry = tuple[Any, str]  # handle and label


class ChartSize(NamedTuple):
    """The size of one panel in inches, including its title and legend."""

    width: float
    height: float


@dataclass(frozen=True)
class Drawing:
    """What the layout needs from a panel after its data is drawn."""

    legend_entries: Sequence[LegendEntry] = ()
    add_labels: Callable[[], None] | None = None  # called once the plot area has its final size
    min_height_inches: float = 0.9  # of the plot area


@dataclass(frozen=True)
class Panel:
    title: str
    subtitle: str
    height_inches: float  # of the plot area, if no size is requested
    draw: Callable[[Axes], Drawing]


def use_chart_style(size: ChartSize | None = None) -> Any:
    """Return a context that applies the chart style to matplotlib's defaults, ignoring the user's matplotlibrc."""
    return style.context(["default", _STYLE, _COMPACT_STYLE if size and size.width < COMPACT_WIDTH_INCHES else {}])


def get_figure_width_inches(artist: Artist) -> float:
    assert artist.figure is not None
    return artist.figure.bbox.width / artist.figure.dpi


def is_compact(artist: Artist) -> bool:
    """Return True if the figure of `artist` is narrower than COMPACT_WIDTH_INCHES."""
    return get_figure_width_inches(artist) < COMPACT_WIDTH_INCHES


def measure_text_width(text: str, font_size: float, weight: str = "normal") -> float:
    """Return the width of the single line `text` in points."""
    font = font_manager.FontProperties(size=font_size, weight=weight)
    return float(text_to_path.get_text_width_height_descent(text, font, False)[0])


def wrap_to_width(text: str, max_width: float, font_size: float, weight: str = "normal") -> str:
    """Wrap `text` into lines of at most `max_width` points."""
    lines = [text]
    while (width := max(measure_text_width(line, font_size, weight) for line in lines)) > max_width:
        line_length = max(map(len, lines))
        line_length = min(line_length - 1, math.ceil(line_length * max_width / width))
        lines = textwrap.wrap(text, line_length, break_on_hyphens=False)
    return "\n".join(lines)


@cache
def _load_font_code_points() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def escape_missing_glyphs(text: str) -> str:
    """Escape the characters of `text` that the font lacks; placeholder boxes would make names indistinguishable."""
    return "".join(
        character if ord(character) in _load_font_code_points() else ascii(character)[1:-1]
        for character in make_printable(text)
    )


def shorten_label(name: str, axes: Axes) -> str:
    name = escape_missing_glyphs(name)
    max_length = MAX_COMPACT_LABEL_LENGTH if is_compact(axes) else MAX_LABEL_LENGTH
    return name if len(name) <= max_length else f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"


def get_series_style(series_index: int) -> dict[str, Any]:
    return {"color": COLOURS[series_index % len(COLOURS)], "marker": MARKERS[series_index % len(MARKERS)]}


def get_runtime_styles(rows_by_device: Mapping[str, Sequence[Row]]) -> dict[str, dict[str, str]]:
    """Return the style of each runtime in `rows_by_device`, so that it is the same in every panel."""
    runtimes = dict.fromkeys(row.runtime for rows in rows_by_device.values() for row in rows)
    return {runtime: get_series_style(index) for index, runtime in enumerate(runtimes)}


def get_latency_bounds(row: Row, ms: float) -> tuple[float, float]:
    """Return the 95% interval of `row`, or (`ms`, `ms`) if it has none or is spoiled."""
    return (row.ms_low, row.ms_high) if row.ms_low and row.ms_high and not row.spoiled else (ms, ms)


def compute_log_limits(values: Sequence[float], margin: float) -> tuple[float, float]:
    """Return log-axis limits for `values`, padded by the fraction `margin` of their range and by at least 1.25x."""
    low, high = min(values), max(values)
    padding_factor = max(1.25, (high / low) ** margin)
    return low / padding_factor, high * padding_factor


class _RoundLogLocator(ticker.Locator):
    """The densest round ticks within `limits` that leave room for their labels at the current length of the axis."""

    def __init__(self, axis: Axis, limits: tuple[float, float]) -> None:
        self.axes, self.limits = axis.axes, limits
        self.is_horizontal = axis is axis.axes.xaxis
        self.min_spacing = rcParams["font.size"] * (4.5 if self.is_horizontal else 2.2)

    def __call__(self) -> list[float]:
        pixels = self.axes.bbox.width if self.is_horizontal else self.axes.bbox.height
        length = pixels * POINTS_PER_INCH / self.axes.figure.dpi
        max_tick_count = min(MAX_LOG_TICKS, max(3, int(length / self.min_spacing)))
        low, high = self.limits
        exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for steps in _LOG_TICK_STEPS:
            candidates = (step * 10.0**exponent for exponent in exponents for step in steps)
            ticks = [tick for tick in candidates if low <= tick <= high]
            if len(ticks) <= max_tick_count:
                break
        return ticks[:: math.ceil(len(ticks) / max_tick_count) or 1]


def set_log_ticks(axis: Axis, limits: tuple[float, float], *, use_si_prefixes: bool = False) -> None:
    axis.set_major_locator(_RoundLogLocator(axis, limits))
    axis.set_major_formatter(ticker.EngFormatter(sep="") if use_si_prefixes else ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())
