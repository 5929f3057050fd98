import base64
import io
from itertools import combinations
from types import SimpleNamespace

import pytest
from matplotlib.text import Text
from PIL import Image

from reports.analysis import compare_rows
from reports.charts.canvas import ChartSize, use_chart_style
from reports.charts.gallery import build_gallery_panel
from reports.charts.layout import compose_figure, render_panels
from reports.charts.selection import build_comparison_panels
from reports.charts.timeline import build_sustained_panel, build_trend_panels
from tests.reports.charts.chart_fixtures import create_runtime_rows, create_sustained_run_with_power, create_trend
from tests.reports.row_fixtures import create_row

COLUMN_SIZE = ChartSize(3.3, 2.5)


def create_gallery_panel():
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, "PNG")
    thumbnail = base64.b64encode(buffer.getvalue())
    hit = SimpleNamespace(
        predicted="a long class name", similarity=0.9, name="train/cat/0001234.png", picture=thumbnail
    )
    costs = SimpleNamespace(build_notes=lambda: ["A note."])
    return build_gallery_panel(
        SimpleNamespace(query="q.png", title="Hits", hits=[hit] * 5, costs=costs), buffer.getvalue()
    )


def collect_drawn_texts(figure, monkeypatch):
    """Return the texts that drawing `figure` renders; unused tick labels are not among them."""
    texts, draw_text = [], Text.draw
    monkeypatch.setattr(Text, "draw", lambda text, renderer: (texts.append(text), draw_text(text, renderer)))
    figure.canvas.draw()
    return [text for text in dict.fromkeys(texts) if text.get_text() and text.get_visible()]


def assert_legible(figure, monkeypatch):
    texts = collect_drawn_texts(figure, monkeypatch)
    boxes = {text: text.get_window_extent().padded(-0.3) for text in texts}
    assert min(text.get_fontsize() for text in texts) >= 6
    assert [text for text, box in boxes.items() if figure.bbox.count_contains(box.corners()) < 4] == []
    upright_texts = [text for text in texts if text.get_rotation() % 90 == 0]  # a slanted text's box is too large
    assert [pair for pair in combinations(upright_texts, 2) if boxes[pair[0]].overlaps(boxes[pair[1]])] == []


@pytest.mark.parametrize("size", [COLUMN_SIZE, pytest.param(ChartSize(7, 3.5), marks=pytest.mark.slow)])
def test_every_chart_has_requested_size_and_no_clipped_or_overlapping_text(size, monkeypatch):
    panels = [
        *build_comparison_panels(compare_rows(create_runtime_rows())),
        *build_trend_panels(create_trend()),
        build_sustained_panel(create_sustained_run_with_power()),
        create_gallery_panel(),
    ]
    with use_chart_style(size):
        figure = compose_figure(panels, size)
        assert figure.get_size_inches() == pytest.approx((size.width, 7 * size.height), rel=0.02)
        assert_legible(figure, monkeypatch)


def test_long_names_and_many_bars_stay_legible_and_report_larger_height(monkeypatch):
    rows = [
        create_row(f"{'long-model-name-' * 5}{index}", 1 + index, runtime=runtime, label="long device label " * 5)
        for index in range(8)
        for runtime in ("onnxruntime", "ncnn")
    ]
    panels, notices = build_comparison_panels(compare_rows(rows), "runtimes"), []
    render_panels(panels, "svg", COLUMN_SIZE, notices.append)
    with use_chart_style(COLUMN_SIZE):
        figure = compose_figure(panels, COLUMN_SIZE)
        assert_legible(figure, monkeypatch)
    (notice,) = notices
    assert f"3.3x{figure.get_figheight():.2f} inches: a height of 2.5 is too small" in notice


def test_narrow_scatter_states_how_many_points_are_labelled(monkeypatch):
    rows = [create_row(f"model-{index}", index * (1 + index % 3), flops=index * 1000) for index in range(1, 45)]
    with use_chart_style(COLUMN_SIZE):
        figure = compose_figure(build_comparison_panels(compare_rows(rows)), COLUMN_SIZE)
        assert_legible(figure, monkeypatch)
    note, *labels = (text.get_text() for text in figure.axes[0].texts)
    assert labels and note == f"{len(labels)} of 44 points are labelled"
