"""The image search chart: the query image and its hits."""

import base64
import io
from functools import partial

from matplotlib.axes import Axes
from PIL import Image

from reports.charts.canvas import Drawing, Panel, escape_missing_glyphs, get_figure_width_inches, is_compact
from reports.views.image_search import SearchResult

TILES_PER_ROW = 6  # at the default width
MIN_TILE_WIDTH_INCHES, MIN_COMPACT_TILE_WIDTH_INCHES = 1.6, 1.05  # room for a title and a name
MIN_ROW_INCHES = 0.85
ROW_INCHES = 2.0
MAX_NAME_LENGTH, MAX_COMPACT_NAME_LENGTH = 24, 20


def build_gallery_panel(result: SearchResult, query_image: bytes) -> Panel:
    tiles = [("query", result.query, query_image)]
    for rank, hit in enumerate(result.hits, 1):
        tiles.append((f"{rank}. {hit.predicted}, {hit.similarity:.3f}", hit.name, base64.b64decode(hit.picture)))
    row_count = -(-len(tiles) // TILES_PER_ROW)
    subtitle = " ".join(result.costs.build_notes())
    return Panel(result.title, subtitle, ROW_INCHES * row_count, partial(_draw_gallery, tiles))


def _draw_gallery(tiles: list[tuple[str, str, bytes]], parent_axes: Axes) -> Drawing:
    parent_axes.set_axis_off()
    tile_width, font_size = (
        (MIN_COMPACT_TILE_WIDTH_INCHES, 6) if is_compact(parent_axes) else (MIN_TILE_WIDTH_INCHES, 8)
    )
    max_length = MAX_COMPACT_NAME_LENGTH if is_compact(parent_axes) else MAX_NAME_LENGTH
    column_count = int(get_figure_width_inches(parent_axes) / tile_width)
    row_count = -(-len(tiles) // column_count)
    for index, (title, name, image_bytes) in enumerate(tiles):
        row, column = divmod(index, column_count)
        axes = parent_axes.inset_axes(
            ((column + 0.04) / column_count, 1 - (row + 0.8) / row_count, 0.92 / column_count, 0.62 / row_count)
        )
        axes.imshow(
            Image.open(io.BytesIO(image_bytes), formats=("PNG", "JPEG")).convert("RGB"), interpolation="nearest"
        )
        axes.set_axis_off()
        short_title = title if len(title) <= max_length else f"{title[: max_length - 8]}…{title[-7:]}"
        axes.set_title(escape_missing_glyphs(short_title), size=font_size, pad=3, weight="normal" if index else "bold")
        short_name = name if len(name) <= max_length else "..." + name[3 - max_length :]
        axes.text(
            0.5,
            -0.04,
            escape_missing_glyphs(short_name),
            size=font_size,
            ha="center",
            va="top",
            transform=axes.transAxes,
        )
    return Drawing(min_height_inches=MIN_ROW_INCHES * row_count)
