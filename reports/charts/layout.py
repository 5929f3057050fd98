"""The composition of panels into an image file. Lengths are in points unless a name says otherwise."""

import io
import math
from collections.abc import Callable, Sequence

from matplotlib import rcParams
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.transforms import Bbox

from reports.charts.canvas import (
    DEFAULT_WIDTH_INCHES,
    POINTS_PER_INCH,
    ChartSize,
    LegendEntry,
    Panel,
    escape_missing_glyphs,
    is_compact,
    use_chart_style,
    wrap_to_width,
)

DPI, COMPACT_DPI = 160, 300
MAX_PANELS = 24  # enough for one per device of a large inventory
MAX_PNG_SIDE_PIXELS = 32000  # many viewers cannot open a longer image
MAX_LEGEND_COLUMNS = 5


class _PanelLayout:
    """One panel's artists. They are drawn and measured first, because the figure's height depends on their sizes."""

    def __init__(self, figure: Figure, panel: Panel, size: ChartSize | None) -> None:
        self.figure = figure
        self.padding = 3.0 if is_compact(figure) else 9.0
        self.width = figure.bbox.width - 2 * self.padding
        font_size = rcParams["font.size"]
        self.headings = [
            figure.text(0, 0, wrap_to_width(text, self.width, text_size, weight), size=text_size, weight=weight)
            for text, text_size, weight in (
                (escape_missing_glyphs(panel.title), font_size + (not is_compact(figure)), "bold"),
                (escape_missing_glyphs(panel.subtitle), font_size - 1, "normal"),
            )
            if text
        ]
        self.axes = figure.add_axes((0.15, 0.2, 0.8, 0.6))
        self.drawing = panel.draw(self.axes)
        self.axes.set_xlabel(wrap_to_width(self.axes.get_xlabel(), 0.8 * self.width, font_size))
        self.legend = _add_legend(figure, self.drawing.legend_entries, self.width)

        self.header_height = sum(text.get_window_extent().height + self.padding / 2 for text in self.headings)
        self.footer_height = self.legend.get_window_extent().height + self.padding if self.legend else 0
        _, bottom, _, top = self._measure_margins()
        reserved_height = self.header_height + self.footer_height + bottom + top + 3 * self.padding
        if size is None:
            self.height = reserved_height + panel.height_inches * POINTS_PER_INCH
        else:
            label_height = self.axes.yaxis.label.get_window_extent().height
            min_height = reserved_height + max(self.drawing.min_height_inches * POINTS_PER_INCH, label_height)
            self.height = max(size.height * POINTS_PER_INCH, min_height)

    def _measure_margins(self) -> tuple[float, float, float, float]:
        """Return how far the tick and axis labels extend left of, below, right of and above the plot area."""
        inner = self.axes.bbox
        outer = self.axes.get_tightbbox(for_layout_only=True) or inner
        return inner.x0 - outer.x0, inner.y0 - outer.y0, outer.x1 - inner.x1, outer.y1 - inner.y1

    def set_position(self, top: float) -> None:
        """Position the panel with its upper edge at `top`. The figure must have its final size."""
        to_figure = self.figure.transFigure.inverted()
        bottom = top - self.height + self.padding
        top -= self.padding
        for text in self.headings:
            text.set(position=to_figure.transform((self.padding, top)), va="top")
            top -= text.get_window_extent().height + self.padding / 2
        if self.legend:
            self.legend.set_bbox_to_anchor(tuple(to_figure.transform((self.figure.bbox.width / 2, bottom))))
        area = Bbox.from_extents(
            self.padding, bottom + self.footer_height, self.padding + self.width, top - self.padding
        )
        self.axes.set_position(area.transformed(to_figure))
        for _ in range(2):  # the overhang of the outer tick labels depends on the size of the plot area
            left, below, right, above = self._measure_margins()
            plot_area = Bbox.from_extents(area.x0 + left, area.y0 + below, area.x1 - right, area.y1 - above)
            self.axes.set_position(plot_area.transformed(to_figure))
        if self.drawing.add_labels:
            self.drawing.add_labels()


def _add_legend(figure: Figure, entries: Sequence[LegendEntry], max_width: float) -> Legend | None:
    """Add a legend with as many columns as fit in `max_width`."""
    if not entries:
        return None
    font_size = FontProperties(size=rcParams["legend.fontsize"]).get_size_in_points()
    handles = [handle for handle, _ in entries]
    labels = [wrap_to_width(label, max_width - 3 * font_size, font_size) for _, label in entries]
    for column_count in range(min(MAX_LEGEND_COLUMNS, len(entries)), 0, -1):
        legend = figure.legend(handles, labels, loc="lower center", ncols=column_count, borderaxespad=0, borderpad=0)
        if column_count == 1 or legend.get_window_extent().width <= max_width:
            break
        legend.remove()
    return legend


def compose_figure(panels: Sequence[Panel], size: ChartSize | None = None) -> Figure:
    """Stack `panels` vertically, each in `size`. A panel is higher only if its content would be illegible."""
    width_inches = size.width if size else DEFAULT_WIDTH_INCHES
    figure = Figure(figsize=(width_inches, 6), dpi=POINTS_PER_INCH)
    FigureCanvasAgg(figure)
    layouts = [_PanelLayout(figure, panel, size) for panel in panels[:MAX_PANELS]]
    top = sum(layout.height for layout in layouts)
    if len(panels) > MAX_PANELS:
        top += 2 * rcParams["font.size"]
        figure.text(0.5, 0, f"{len(panels) - MAX_PANELS} more panels omitted", ha="center", va="bottom")
    figure.set_size_inches(width_inches, top / POINTS_PER_INCH)
    for layout in layouts:
        layout.set_position(top)
        top -= layout.height
    return figure


def render_panels(
    panels: Sequence[Panel],
    file_format: str,
    size: ChartSize | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> bytes:
    """Return `panels` as a file in `file_format`: png, svg or pdf. `on_notice` is told if the file exceeds `size`."""
    metadata = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}[file_format]
    buffer = io.BytesIO()
    with use_chart_style(size):
        figure = compose_figure(panels, size)
        height = figure.get_figheight()
        dpi = min(COMPACT_DPI if is_compact(figure) else DPI, int(MAX_PNG_SIDE_PIXELS / height))
        figure.savefig(buffer, format=file_format, dpi=dpi, metadata=metadata)
    if size and on_notice and not math.isclose(height, size.height):
        panel_count = min(len(panels), MAX_PANELS)
        reasons = [f"--size applies to each of its {panel_count} panels"] if panel_count > 1 else []
        if not math.isclose(height, panel_count * size.height):
            reasons.append(f"a height of {size.height:g} is too small for the content of a panel")
        on_notice(f"The chart is {size.width:g}x{height:.2f} inches: {', and '.join(reasons)}.")
    return buffer.getvalue()
