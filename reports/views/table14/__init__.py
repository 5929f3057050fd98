"""The IoTNet paper's Table 14: one line per model, with memory and latency for each device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from reports.rendering.tables import Column, Table
from reports.results.comparability import format_settings
from reports.results.estimates.derivation import derive_figures
from reports.results.records import Row
from reports.views import formatting
from reports.views.formatting import EMPTY_CELL
from reports.views.notes import RowsByDevice, build_short_notes, build_table_notes, is_skipped, summarize_flags
from reports.views.table14 import deployment, ratios
from reports.views.table14.columns import ColumnBuilder, ColumnData, TableLine
from reports.views.table14.figures import DEVICE_FIGURES
from reports.views.table14.options import TableOptions, sort_by_keys
from reports.views.table14.published import build_published_columns

_FULL_TABLE = TableOptions(note_level="full")


class _KeyColumn(NamedTuple):
    """A column that distinguishes cases of one model. `get_value` returns None if a failed row lacks the value."""

    column: Column
    get_value: Callable[[Row], str | None]


def _format_optional(value: object) -> str | None:
    return None if value is None else str(value)


_VARIANT = _KeyColumn(Column("Variant"), lambda row: row.variant)
_LOAD = _KeyColumn(
    Column("Load"), lambda row: "sustained" if row.stopped == "sustained" else "bursts" if row.status == "ok" else None
)
_BATCH = _KeyColumn(Column("Batch", True), lambda row: _format_optional(row.batch))
_THREADS = _KeyColumn(Column("Threads", True), lambda row: _format_optional(row.threads))
_RUNTIME = _KeyColumn(Column("Runtime"), lambda row: formatting.describe_runtime(row) if row.runtime_version else None)
_RUNTIME_NAME = _KeyColumn(Column("Runtime"), lambda row: row.runtime)
_INPUTS = _KeyColumn(Column("Inputs"), lambda row: row.inputs or None)
_HASH = _KeyColumn(Column("Hash"), lambda row: row.model_hash and row.model_hash[: formatting.HASH_DIGITS])
_SETTINGS = _KeyColumn(Column("Settings"), format_settings)
_KEY_COLUMNS_BY_KEY = {"variant": _VARIANT, "batch": _BATCH, "threads": _THREADS, "runtime": _RUNTIME_NAME}


def build_table14(
    rows: Sequence[Row],
    include_published: bool = False,
    reference_model: str | None = None,
    options: TableOptions = _FULL_TABLE,
) -> Table:
    rows = derive_figures(rows, reference_model)
    all_devices = formatting.group_by_device(rows)
    rows = [row for row in rows if not is_skipped(row)] or rows
    devices = formatting.group_by_device(rows)
    key_columns = _select_key_columns(rows, devices, options.column_keys)
    first_heading = next(iter(devices), "")
    lines = sort_by_keys(
        _assign_lines(rows, key_columns),
        options.sort_keys,
        lambda key, line: line.cells.get(first_heading) if key in DEVICE_FIGURES else line.row,
    )
    builder = ColumnBuilder(devices, lines, include_published)
    if options.column_keys:
        builder.add_requested_columns(options.column_keys)
    else:
        builder.add_default_columns()
    name_columns = _build_name_columns(lines, key_columns)
    published_columns, published_notes = (
        build_published_columns([line.row for line in lines], builder.flops_prefix) if include_published else ([], [])
    )
    column_data = name_columns + builder.column_data + published_columns
    batches = {row.batch for row in rows if row.status == "ok"}
    subject = "Measurements" if options.column_keys else "Time per image and memory"
    table = Table(
        options.caption or subject + (f", batch {batches.pop()}" if len(batches) == 1 else ""),
        [column for column, _ in column_data],
        [list(line) for line in zip(*(cells for _, cells in column_data), strict=True)],
        key_column_count=len(name_columns),
        label=options.label,
    )
    if options.note_level == "none":
        return table
    table = replace(table, closing_lines=ratios.build_closing_lines(devices, reference_model))
    shown_keys = set().union(*builder.shown_keys.values())
    figure_notes = ratios.build_relative_notes(devices, reference_model) if "relative" in shown_keys else []
    if "ms_best" in shown_keys:
        figure_notes.append("Best is the median of the fastest slice: the time when least disturbed.")
    deployment_notes = deployment.build_deployment_notes(devices, builder.shown_keys)
    if options.note_level == "full":
        return replace(table, notes=build_table_notes(all_devices) + figure_notes + deployment_notes + published_notes)
    return replace(
        table,
        notes=build_short_notes(all_devices, published_notes, deployment_notes, figure_notes),
        note_summary=summarize_flags(rows, has_published=bool(published_columns)),
    )


def _select_key_columns(rows: Sequence[Row], devices: RowsByDevice, requested_keys: Sequence[str]) -> list[_KeyColumn]:
    """Return the key columns that distinguish `rows`, and those in `requested_keys`.

    Threads and runtime need no column if they differ only between devices, since the notes state them.
    """
    selected = [_VARIANT] if any(row.variant != "plain" for row in rows) else []
    selected += [
        key_column for key_column in (_LOAD, _BATCH) if formatting.has_distinct_values(key_column.get_value, rows)
    ]
    selected += [
        key_column
        for key_column in (_THREADS, _RUNTIME)
        if any(formatting.has_distinct_values(key_column.get_value, device_rows) for device_rows in devices.values())
    ]
    if _RUNTIME not in selected and any(len({row.runtime for row in group}) > 1 for group in devices.values()):
        selected.append(_RUNTIME_NAME)
    for key_column in (_INPUTS, _HASH, _SETTINGS):
        groups = defaultdict(list)
        for row in rows:
            runtime = row.runtime if key_column is _SETTINGS else None  # each runtime has its own settings
            groups[row.model, runtime, *(other.get_value(row) for other in selected)].append(row)
        if any(
            formatting.has_distinct_values(key_column.get_value, group) for group in groups.values() if len(group) > 1
        ):
            selected.append(key_column)
    columns = [key_column.column for key_column in selected]
    requested = [_KEY_COLUMNS_BY_KEY[key] for key in requested_keys if key in _KEY_COLUMNS_BY_KEY]
    return selected + [key_column for key_column in requested if key_column.column not in columns]


def _assign_lines(rows: Sequence[Row], key_columns: list[_KeyColumn]) -> list[TableLine]:
    """Assign each of `rows` to an empty cell of a line with matching key values, or else to a new line."""
    headings = formatting.get_device_headings(rows)
    lines_by_key: dict[tuple[str | None, ...], list[TableLine]] = defaultdict(list)
    lines_by_model: dict[str, list[TableLine]] = {row.model: [] for row in rows}
    for heading, row in sorted(zip(headings, rows, strict=True), key=lambda item: item[1].status == "failed"):
        values = tuple(key_column.get_value(row) for key_column in key_columns)
        candidates = lines_by_key[row.model, *values]
        if row.status == "failed" and None in values:
            candidates = [
                line
                for line in lines_by_model[row.model]
                if all(
                    row_value in (None, line_value)
                    for row_value, line_value in zip(values, line.key_values, strict=True)
                )
            ]
        line = next((line for line in candidates if heading not in line.cells), None)
        if line is None:
            line = TableLine(values, {})
            lines_by_key[row.model, *values].append(line)
            lines_by_model[row.model].append(line)
        line.cells[heading] = row
    return [line for lines in lines_by_model.values() for line in lines]


def _build_name_columns(lines: list[TableLine], key_columns: list[_KeyColumn]) -> list[ColumnData]:
    rows = [line.row for line in lines]
    # Use the paper's model name only if the width and data set columns complete it unambiguously.
    paper_names = {row.model: (row.family, row.width, row.dataset) for row in rows if _has_paper_name(row)}
    if len(set(paper_names.values())) < len(paper_names):
        paper_names = {}
    column_data = [
        (Column("Model"), [row.family if row.family and row.model in paper_names else row.model for row in rows])
    ]
    if any(row.width is not None for row in rows):
        widths = [EMPTY_CELL if row.width is None else f"{row.width:g}" for row in rows]
        column_data.append((Column("Widening factor", True), widths))
    if any(row.dataset for row in rows):
        column_data.append((Column("Data set"), [row.dataset or EMPTY_CELL for row in rows]))
    return column_data + [
        (key_column.column, [line.key_values[index] or EMPTY_CELL for line in lines])
        for index, key_column in enumerate(key_columns)
    ]


def _has_paper_name(row: Row) -> bool:
    if row.family is None or row.width is None:
        return False
    stem = f"{row.family}-k{row.width:g}".lower()
    return row.model in (stem, f"{stem}-{(row.dataset or '').lower().replace('-', '')}")
