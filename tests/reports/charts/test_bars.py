import pytest

from reports.analysis import compare_rows
from reports.charts.bars import MAX_LINES_PER_PANEL, build_runtime_panels
from reports.charts.canvas import SPOILED_MARKER
from reports.charts.layout import compose_figure
from reports.charts.selection import build_comparison_panels
from tests.reports.row_fixtures import BOARD, create_board_row, create_failed_row, create_row


def test_bars_show_times_and_intervals_and_mark_spoiled_and_emulated_rows():
    emulator = BOARD.model_copy(update={"emulated": True})
    rows = [
        create_row(ms=2),
        create_row(ms=1, runtime="ncnn"),
        create_failed_row(runtime="litert"),
        create_board_row(ms=50, runtime="ncnn", machine=emulator, spoiled=["throttling"]),
    ]
    panels = build_runtime_panels(compare_rows(rows))
    assert [panel.title for panel in panels] == ["Latency by runtime on pc", "Latency by runtime on board (emulated)"]
    pc_axes, board_axes = compose_figure(panels).axes
    assert [label.get_text() for label in pc_axes.get_yticklabels()] == ["ncnn", "onnxruntime"]
    assert [bar.get_width() for bar in pc_axes.patches] == [1, 2] and pc_axes.get_xlim()[0] == 0
    assert [x for line in pc_axes.lines for x in line.get_xdata()] == pytest.approx([0.98, 1.02, 1.96, 2.04])
    assert [text.get_text() for text in board_axes.texts] == ["net", "50.0 SPOILED"]
    assert [line.get_marker() for line in board_axes.lines] == [SPOILED_MARKER]


def test_groups_separate_batches_and_variants_and_name_runtime_versions():
    rows = [create_row(), create_row(ms=2, runtime_version="1.20.0"), create_row(batch=1), create_row(variant="int8")]
    assert {group.name: [case.name for case in group.cases] for group in compare_rows(rows).runtime_groups["pc"]} == {
        "net (batch 128)": ["onnxruntime (1.32.0)", "onnxruntime (1.20.0)"],
        "net (batch 1)": ["onnxruntime"],
        "net (int8)": ["onnxruntime"],
    }


def test_many_models_are_split_into_panels_without_loss():
    rows = [create_row(f"n{index}", 1 + index) for index in range(MAX_LINES_PER_PANEL // 2 + 1)]
    first_axes, second_axes = compose_figure(build_runtime_panels(compare_rows(rows))).axes
    assert [bar.get_width() for bar in (*first_axes.patches, *second_axes.patches)] == [
        row.ms_per_image for row in rows
    ]


@pytest.mark.parametrize(("model", "expected"), [("net", True), ("other", False)])
def test_bars_are_drawn_by_default_only_if_a_model_has_several_runtimes(model, expected):
    panels = build_comparison_panels(compare_rows([create_row(), create_row(model, runtime="ncnn")]))
    assert any("by runtime" in panel.title for panel in panels) is expected
