import random
import re

import pytest
from rich.cells import cell_len

from reports.formats import render_rows
from reports.rendering.tables import Column, Table, to_text
from reports.results.merge import merge_runs
from reports.results.records import Health, Published
from reports.views import formatting
from reports.views.table14 import build_table14
from tests.reports.row_fixtures import BOARD, PC, create_board_row, create_failed_row, create_row, create_table14_rows


def get_columns(table):
    return {column.full_header: [line[index] for line in table.rows] for index, column in enumerate(table.columns)}


def test_table14_has_paper_columns_and_settings_notes():
    table = build_table14(create_table14_rows())
    assert {header: cells[2] for header, cells in get_columns(table).items()} == {
        "Model": "IoTNet-3-5",
        "Widening factor": "0.14",
        "Data set": "SVHN",
        "kFLOPs": "499.8",
        "board: Memory (MB)": "12.5",
        "board: Time (ms/image)": "4.50 ±2.0%",
        "pc: Memory (MB)": "12.5",
        "pc: Time (ms/image)": "0.0100 ±2.0%",
        "Time ratio: board / pc": "450 ±2.9%",
    }
    notes = "\n".join(table.notes)
    assert "Test board, Cortex-A53, Debian 13; onnxruntime 1.32.0; threads 4; batch 128; clock 1200 MHz" in notes
    assert "clock unknown, temperature unknown, throttle flags unknown" in notes
    assert notes.count("Untrained weights [all rows]") == notes.count("target precision") == 1


def test_two_device_table_fits_80_columns_unsplit():
    rows = create_table14_rows()
    for row in rows[:5]:
        row.machine = BOARD.model_copy(update={"emulated": True})
    for row in rows:
        row.warnings = ["the machine was busy"]
    text = to_text(build_table14(rows), 80)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert re.search(r"IoTNet-3-2 +0.18 GTSRB +301.6 +7.5 +2.71 ±2.0%\* +7.5 0.00603 ±2.0%\*", text)


@pytest.mark.parametrize("width", [20, 60, 80, None])
def test_cells_are_not_truncated_at_any_width(width):
    table = build_table14(
        [*create_table14_rows(), create_row("a-model-with-a-very-long-name-" * 2)], include_published=True
    )
    text = to_text(table, width)
    assert all(cell in text for line in table.rows for cell in line)


def test_wide_characters_preserve_column_alignment():
    text = to_text(Table("", [Column("Model"), Column("ms", True)], [["模型", "1"], ["net", "22"]]))
    assert len(set(map(cell_len, text.splitlines()))) == 1


def test_each_case_has_own_cell_and_unique_line_key():
    choices = {
        "model": ["a", "b"],
        "model_hash": ["1" * 64, "2" * 64],
        "inputs": ["x=1", "x=2"],
        "device": ["pc", "pi"],
        "machine": [PC, BOARD],
        "batch": [1, 128],
        "threads": [1, 2],
        "runtime_version": ["1.31", "1.32"],
        "variant": ["plain", "tuned"],
        "settings": [{}, {"tile": 4}],
        "stopped": ["precise", "sustained"],
    }
    rng = random.Random(0)
    for _ in range(200):
        varied_fields = rng.sample(sorted(choices), 3)
        rows = merge_runs(
            [
                [
                    create_row(ms=100 + index, **{name: rng.choice(choices[name]) for name in varied_fields})
                    for index in range(6)
                ]
            ]
        )
        table = build_table14(rows)
        times = [cells for header, cells in get_columns(table).items() if header.endswith("Time (ms/image)")]
        cells = [cell for column in times for cell in column if "±" in cell]
        assert sorted(cells) == sorted(map(formatting.format_latency, rows))
        assert len({tuple(line[: table.key_column_count]) for line in table.rows}) == len(table.rows)


def test_two_machines_with_same_name_get_separate_columns():
    columns = get_columns(build_table14([create_row(), create_row(ms=5, day=2, machine=BOARD)]))
    assert (columns["pc #1: Time (ms/image)"], columns["pc #2: Time (ms/image)"]) == (["1.00 ±2.0%"], ["5.00 ±2.0%"])


def test_unreachable_device_fails_on_existing_model_line():
    table = build_table14([create_failed_row(device="pi"), create_row(threads=1), create_row(threads=2)])
    assert get_columns(table)["pi: Time (ms/image)"] == ["failed", "-"]
    assert "FAILED: no route [all rows on pi]." in table.notes


@pytest.mark.parametrize(
    ("low", "high", "text"), [(0.99, 1.0301, "1.00 ±3.1%"), (0.5, 1.1, "1.00 ±50%"), (None, None, "1.00 ±?")]
)
def test_formatted_interval_contains_actual_interval(low, high, text):
    assert formatting.format_latency(create_row(ms_low=low, ms_high=high)) == text


def test_clock_column_appears_when_clocks_differ():
    columns = get_columns(build_table14([create_board_row("a"), create_board_row("b", health=Health(clock_mhz=1400))]))
    assert columns["board: Clock (MHz)"] == ["1200", "1400"]


def test_accuracy_requires_trained_model_and_splits_by_device_when_different():
    rows = [create_row("a", accuracy=80.25), create_row("b", accuracy=10, trained=False)]
    assert get_columns(build_table14(rows))["Accuracy (%)"] == ["80.25", "-"]
    columns = get_columns(build_table14([*rows, create_board_row("a", accuracy=80.1)]))
    assert (columns["pc: Accuracy (%)"][0], columns["board: Accuracy (%)"][0]) == ("80.25", "80.10")


def test_int8_note_reports_output_error_and_agreement():
    table = build_table14([create_row(), create_row(variant="int8", output_error=0.012, top1_agreement=98.4)])
    assert get_columns(table)["Variant"] == ["plain", "int8"]
    expected_note = (
        "int8 against float32: worst-channel output error 1.2% of the channel's scale, top-1 agreement 98.4%"
    )
    assert f"{expected_note} [net (int8)]." in table.notes


def test_int8_note_explains_null_output_error():
    notes = build_table14([create_row(variant="int8")]).notes
    assert any("output error unknown (output shapes differ)" in note for note in notes)


def test_published_figures_are_labelled_with_one_column_per_unit():
    rows = [create_row(unit, published=Published(paper="P", flops=5000, flops_unit=unit)) for unit in ("MAC", "2*MAC")]
    assert not any("Published" in header for header in get_columns(build_table14(rows)))
    columns = get_columns(build_table14(rows, include_published=True))
    assert columns["Published, not measured: kFLOPs, unit 1"] == ["5.0", "-"]
    assert columns["Published, not measured: kFLOPs, unit 2"] == ["-", "5.0 (ours 1800.0)"]


def test_published_count_shares_our_prefix_and_has_our_count_in_its_unit():
    paper = Published(paper="MUNet", flops=40_300_000, flops_unit="mult + add + if")
    table = build_table14([create_row(flops=20_017_800, macs=19_311_232, published=paper)], include_published=True)
    assert get_columns(table)["MFLOPs"] == ["20.0"]
    assert get_columns(table)["Published, not measured: MFLOPs"] == ["40.3 (ours >38.6)"]
    assert "Published MFLOPs: mult + add + if (ours is 2*MAC, a lower bound)." in table.notes


@pytest.mark.parametrize("output_format", ["table", "md", "latex", "html"])
def test_wide_interval_shows_both_bounds_and_footer_names_estimator(output_format):
    text = " ".join(render_rows([create_row(ms=0.298, ms_low=0.116, ms_high=0.766)], output_format).split())
    assert "0.298 (0.116 to 0.766)" in text and "Times are pseudo-medians" in text


@pytest.mark.parametrize("output_format", ["table", "md", "latex", "json", "csv"])
@pytest.mark.parametrize("batch", [1, 128, 256])
def test_published_times_and_memory_require_published_batch(output_format, batch):
    paper = Published(paper="IoTNet", accuracy=89.91, memory_mb=392.5, pi_ms=87.5, pc_ms=1.375)
    text = render_rows([create_row(batch=batch, published=paper)], output_format, include_published=True)
    assert "89.91" in text
    assert [value in text for value in ("392.5", "87.5", "1.375")] == [batch == 128] * 3
