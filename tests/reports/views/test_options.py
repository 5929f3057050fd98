import json

import pytest
from typer.testing import CliRunner

from harness.cli import app
from harness.errors import UsageError
from reports.errors import ResultsError
from reports.formats import render_rows
from reports.rendering.tables import to_markdown, to_text
from reports.views.table14 import build_table14
from reports.views.table14.options import COLUMN_KEYS, SORT_KEYS, TableOptions, parse_table_options
from tests.reports.row_fixtures import (
    BOARD,
    create_board_row,
    create_failed_row,
    create_row,
    create_table14_rows,
    write_results,
)
from tests.reports.views.test_table14 import get_columns


def build_table(rows, columns=None, sort=None, note_level=None, include_published=False):
    return build_table14(rows, include_published, options=parse_table_options(columns, sort, None, None, note_level))


def create_flagged_rows():
    emulated_board = BOARD.model_copy(update={"emulated": True})
    return [
        create_failed_row("a", message="the worker ran out of memory " * 40),
        create_row("b", spoiled=["under-voltage"], published=create_table14_rows()[0].published),
        create_board_row("b", machine=emulated_board, warnings=["outputs unchecked, since the model did not run"]),
    ]


def test_columns_follow_the_requested_order_for_each_device():
    rows = [create_row(call_ms_p99=4.5), create_board_row(call_ms_p99=60, memory_mb=9)]
    columns = get_columns(build_table(rows, "Runtime, call_ms_p99,memory_mb,params,time_ratio"))
    assert list(columns.items()) == [
        ("Model", ["net"]),
        ("Runtime", ["onnxruntime"]),
        ("pc: p99 (ms)", ["4.50"]),
        ("pc: Memory (MB)", ["12.5"]),
        ("board: p99 (ms)", ["60.0"]),
        ("board: Memory (MB)", ["9.0"]),
        ("Parameters (k)", ["5.0"]),
        ("Time ratio: board / pc", ["30.0 ±2.9%"]),
    ]


def test_every_key_is_accepted_with_failed_and_unknown_values():
    table = build_table(create_flagged_rows(), ",".join(COLUMN_KEYS), ",".join(SORT_KEYS))
    assert get_columns(table)["pc: Time (ms/image)"] == ["failed", "1.00 SPOILED", "-"]  # the threads differ


def test_marks_stay_in_the_table_without_time_column_and_notes():
    table = build_table(create_flagged_rows(), "memory_mb", note_level="none")
    assert get_columns(table)["pc: Status"] == ["failed", "SPOILED"]
    assert get_columns(table)["board (emulated): Status"] == ["-", "ok*"]
    assert table.notes == table.closing_lines == []


@pytest.mark.parametrize(
    ("sort", "expected_order"),
    [("ms_per_image", "cbad"), ("-ms_per_image", "abcd"), ("-accuracy,ms_per_image", "bacd"), ("-model", "dcba")],
)
def test_sort_is_numeric_with_unknown_values_last(sort, expected_order):
    rows = [
        create_failed_row("d"),
        create_row("a", 100, accuracy=80),
        create_row("c", 9, accuracy=99, trained=False),
        create_row("b", 20, accuracy=80),
    ]
    assert get_columns(build_table(rows, sort=sort))["Model"] == list(expected_order)
    summaries = json.loads(render_rows(rows, "json", options=TableOptions(sort_keys=tuple(sort.split(",")))))
    assert [summary["model"] for summary in summaries] == list(expected_order)


def test_sort_uses_the_first_device():
    rows = [create_board_row("a", 30), create_board_row("b", 20), create_row("a", 1), create_row("b", 2)]
    assert get_columns(build_table(rows, sort="ms_per_image"))["Model"] == ["b", "a"]


@pytest.mark.parametrize("width", [40, 60, 80, 120, None])
@pytest.mark.parametrize("rows", [[create_row()], create_table14_rows(), create_flagged_rows()])
def test_short_notes_are_never_taller_than_the_table(rows, width):
    table = build_table(rows, include_published=True)
    _, *parts, notes = to_text(table, width).split("\n\n")
    assert 0 < len(notes.splitlines()) <= sum(len(part.splitlines()) for part in parts)
    _, body, notes = to_markdown(table).split("\n\n")
    assert 0 < len(notes.splitlines()) <= len(body.splitlines())


@pytest.mark.parametrize("output_format", ["terminal", "table", "md", "latex"])
def test_short_notes_keep_every_reason_for_distrust(output_format):
    rows = create_flagged_rows()
    if output_format == "terminal":
        notes = to_text(build_table(rows, include_published=True), 80).split("\n\n")[-1]
        assert "--notes full" in " ".join(notes.split())
    else:
        text = render_rows(rows, output_format, include_published=True)
        notes = text.split("\\bottomrule" if output_format == "latex" else "\n\n")[-1]
    for flag in ("FAILED", "SPOILED", "EMULATED", "unchecked", "not measured"):
        assert flag in " ".join(notes.split())


def test_full_notes_are_not_truncated():
    text = " ".join(to_text(build_table(create_flagged_rows(), note_level="full"), 80).split())
    assert text.count("the worker ran out of memory") == 40 and "target precision" in text


def test_report_applies_options_and_escapes_the_caption(tmp_path):
    path = str(write_results(tmp_path / "run.json", [create_row("a", 2), create_row("b", 1)]))
    options = ["--caption", "50% of a_b", "--label", "tab:my_times", "--sort", "-model", "--columns", "memory_mb"]
    text = CliRunner().invoke(app, ["report", path, "--format", "latex", *options], catch_exceptions=False).stdout
    assert r"\caption{50\% of a\_b}\label{tab:my_times}" in text and "b & 12.5 \\\\\na & 12.5" in text
    assert "Device pc" in text and "target precision" not in text
    assert "target precision" in CliRunner().invoke(app, ["report", path, "--notes", "full"]).stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--columns", "p99"], "no key 'p99'. Choose from: .*call_ms_p99"),
        (["--sort", ""], "--sort has no key"),
        (["--columns", "time_ratio"], "needs 2 devices"),
        (["--format", "latex", "--label", "a}b"], "not a LaTeX label"),
        (["--format", "csv", "--columns", "flops"], "--columns does not apply to csv output"),
    ],
)
def test_invalid_option_is_refused(tmp_path, arguments, expected_message):
    path = str(write_results(tmp_path / "run.json", [create_row()]))
    with pytest.raises((ResultsError, UsageError), match=expected_message):
        CliRunner().invoke(app, ["report", path, *arguments], catch_exceptions=False)
