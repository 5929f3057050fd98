from reports.views.table14 import build_table14
from reports.views.table14.options import TableOptions
from tests.reports.row_fixtures import create_board_row, create_row
from tests.reports.views.test_table14 import get_columns

POWER_FIELDS = {"power_w": 4.2, "idle_power_w": 1.9, "mj_per_image": 126, "power_source": "PMIC, without USB"}


def test_power_columns_and_source_appear_only_for_the_device_with_readings():
    rows = [create_board_row("a", **POWER_FIELDS), create_board_row("b"), create_row("a")]
    for note_level in ("short", "full"):
        table = build_table14(rows, options=TableOptions(note_level=note_level))
        assert {header: cells for header, cells in get_columns(table).items() if "(W)" in header or "mJ" in header} == {
            "board: Power (W)": ["4.20", "unknown"],
            "board: Idle (W)": ["1.90", "unknown"],
            "board: Energy (mJ/image)": ["126", "unknown"],
        }
        assert "Power: PMIC, without USB [a on board]." in " ".join(table.notes)


def test_notes_omit_figures_that_are_not_shown():
    rows = [create_row(batch=1, **POWER_FIELDS)]
    notes = " ".join(build_table14(rows, options=TableOptions(column_keys=("call_ms_p99",))).notes)
    assert "p99 needs" in notes and "p95 needs" not in notes and "PMIC" not in notes
