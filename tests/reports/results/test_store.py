import codecs
import json
import random
import subprocess
import sys
import time

import pytest

from reports.errors import ResultsError
from reports.results.store import load_merged_rows, load_results
from tests.reports.row_fixtures import (
    BOARD,
    add_samples,
    create_board_row,
    create_failed_row,
    create_row,
    create_sustained_row,
    write_results,
)
from tests.support import ROOT


def merge_saved_runs(directory, *runs):
    for index, rows in enumerate(runs):
        write_results(directory / f"{9 - index}.json", rows)  # file name order is the reverse of date order
    return load_merged_rows([], directory)[0]


def test_saved_file_round_trips_with_bom(tmp_path):
    rows = [add_samples(create_row("模型")), create_failed_row()]
    path = write_results(tmp_path / "new" / "run.json", rows)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert load_results(path).rows == rows
    summary_row = load_results(path, include_samples=False).rows[0]
    assert (summary_row.processes, summary_row.ms_per_image) == ([], 1.0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b"\x08\x07onnx", "not JSON"),
        (b'{"format": "edge-bench-results", "rows": [', "truncated"),
        (b"[1]", "not an edge-bench results file"),
        (b'{"tool_version": "1", "rows": []}', "not an edge-bench results file"),
        (b'{"format": "edge-bench-results", "version": 2, "rows": 7}', "newer format version 2"),
        (b'{"format": "edge-bench-results", "version": 2, "tool_version": "9", "rows": []}', "newer format"),
        (b'{"format": "edge-bench-results", "version": 1, "tool_version": "1", "rows": [{}]}', "rows.0.model"),
    ],
)
def test_load_error_names_file_and_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ResultsError, match=rf"bad\.json.*{cause}"):
        load_results(tmp_path / "bad.json")


def test_invalid_file_is_skipped_in_directory_but_raises_when_named(tmp_path):
    write_results(tmp_path / "good.json", [create_row()])
    (tmp_path / "bad.json").write_text("{")
    rows, notices = load_merged_rows([tmp_path])
    assert len(rows) == len(notices) == 1 and "bad.json" in notices[0]
    with pytest.raises(ResultsError, match=r"bad\.json"):
        load_merged_rows([tmp_path / "good.json", tmp_path / "bad.json"])


SAVE_LOOP_SCRIPT = """
import resource, sys
from pathlib import Path
from reports.results.store import load_results, save_results
path = Path(sys.argv[1])
results = load_results(path)
results.rows *= 30
if sys.argv[2] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
while True:
    save_results(results, path)
    print(flush=True)
"""


def test_failed_write_preserves_existing_content(tmp_path):
    path = write_results(tmp_path / "run.json", [add_samples(create_row())])
    original_content = path.read_bytes()
    result = subprocess.run(
        [sys.executable, "-c", SAVE_LOOP_SCRIPT, path, "full"], cwd=ROOT, capture_output=True, timeout=60
    )
    assert b"ResultsError: cannot write" in result.stderr
    assert path.read_bytes() == original_content and list(tmp_path.iterdir()) == [path]


def test_kill_during_save_leaves_valid_file(tmp_path):
    rng = random.Random(0)
    for _ in range(3):
        path = write_results(tmp_path / "run.json", [add_samples(create_row())])
        with subprocess.Popen(
            [sys.executable, "-c", SAVE_LOOP_SCRIPT, path, "loop"], cwd=ROOT, stdout=subprocess.PIPE
        ) as process:
            process.stdout.readline()
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
        assert len(json.loads(path.read_bytes())["rows"]) == 30
        assert load_merged_rows([tmp_path])[1] == []


def test_merge_selects_newest_row_and_preserves_order(tmp_path):
    rows = merge_saved_runs(
        tmp_path,
        [create_row("a", 3)],
        [create_row("z", day=2), create_row("a", day=2), create_row("m", day=2)],
        [create_row("a", 2, day=3)],
    )
    assert [(row.model, row.ms_per_image) for row in rows] == [("z", 1), ("a", 2), ("m", 1)]


@pytest.mark.parametrize(
    "change",
    [
        {"model": "alias", "model_hash": create_row().model_hash},
        {"model_hash": "other"},
        {"inputs": "image=3x64x64"},
        {"machine": BOARD},
        {"runtime": "openvino"},
        {"runtime_version": "1.31.0"},
        {"provider": "XnnpackExecutionProvider"},
        {"batch": 1},
        {"threads": 1},
        {"variant": "int8"},
        {"settings": {"tile": 4}},
        {"stopped": "sustained"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_merge_keeps_distinct_cases(tmp_path, change):
    assert len(merge_saved_runs(tmp_path, [create_row()], [create_row(day=2, **change)])) == 2


def test_merge_follows_device_rename_and_keeps_aliases_of_one_run(tmp_path):
    rows = merge_saved_runs(
        tmp_path, [create_row(device="old")], [create_row(day=2), create_row(day=2, device="loopback")]
    )
    assert [row.device for row in rows] == ["pc", "loopback"]


def test_later_failure_adds_warning_only_on_same_device(tmp_path):
    pc_row, board_row = merge_saved_runs(
        tmp_path,
        [create_row(), create_board_row()],
        [create_failed_row(day=2)],
        [create_failed_row(day=3, message="disk full")],
    )
    assert (pc_row.status, pc_row.warnings) == ("ok", ["a later run (2027-01-03) failed: disk full"])
    assert board_row.warnings == []


def test_merge_keeps_newest_failure_without_success(tmp_path):
    rows = merge_saved_runs(tmp_path, [create_failed_row()], [create_failed_row(day=2, message="disk full", batch=128)])
    assert [(row.status, row.message) for row in rows] == [("failed", "disk full")]


@pytest.mark.parametrize("known_fields", [{}, {"model_hash": "broken", "batch": 128}, {"runtime_version": "1.33.0"}])
def test_later_success_supersedes_failure(tmp_path, known_fields):
    rows = merge_saved_runs(tmp_path, [create_failed_row(**known_fields)], [create_row(day=2)])
    assert [(row.status, row.warnings) for row in rows] == [("ok", [])]


def test_merge_keeps_failure_with_different_batch_or_hash(tmp_path):
    rows = merge_saved_runs(
        tmp_path,
        [create_failed_row(batch=4096)],
        [create_row(day=2)],
        [create_failed_row(day=3, model_hash="wider", batch=128)],
    )
    assert [(row.status, row.batch) for row in rows] == [("failed", 4096), ("ok", 128), ("failed", 128)]


def test_spoiled_run_adds_warning_and_keeps_clean_row(tmp_path):
    (row,) = merge_saved_runs(tmp_path, [create_row()], [create_row(ms=2, day=2, spoiled=["under-voltage"])])
    assert row.ms_per_image == 1 and "spoiled by under-voltage" in row.warnings[0]


def test_merge_preserves_accuracy_of_retimed_case(tmp_path):
    (row,) = merge_saved_runs(
        tmp_path, [create_row(accuracy=80.5, accuracy_data="test set")], [create_row(ms=2, day=2)]
    )
    assert (row.ms_per_image, row.accuracy, row.accuracy_data) == (2, 80.5, "test set")


def test_merge_treats_sustained_run_as_separate_case(tmp_path):
    assert {row.stopped for row in merge_saved_runs(tmp_path, [create_board_row()], [create_sustained_row()])} == {
        "precise",
        "sustained",
    }
