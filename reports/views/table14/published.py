"""The columns of Table 14 that quote the papers."""

from collections.abc import Sequence

from reports.rendering.tables import Column
from reports.results.records import PUBLISHED_BATCH, Row
from reports.views import formatting

_DOUBLE_MAC_UNIT = "2*MAC"
_OPERATION_UNIT = "mult + add + if"  # rows store no count of comparisons, so 2 * `Row.macs` is a lower bound
_METRIC_FIELDS = {"Accuracy (%)": "accuracy", "Memory (MB)": "memory_mb", "Pi (ms)": "pi_ms", "PC (ms)": "pc_ms"}


def build_published_columns(rows: Sequence[Row], prefix: str) -> tuple[list[tuple[Column, list[str]]], list[str]]:
    """Return the columns and notes for `rows`, with counts in the SI `prefix`. Each FLOP unit has its own column."""
    publications = list(map(formatting.get_comparable_published, rows))
    records = [record for record in publications if record]
    if not records:
        return [], ["No paper has published figures for these models."]
    sources = "; ".join(dict.fromkeys(record.paper for record in records))
    notes = [f"Published figures are the papers' own, on their hardware and software, not measured here ({sources})."]
    columns: dict[str, list[str | None]] = {}
    units = list(dict.fromkeys(record.flops_unit for record in records if record.flops))
    for unit_number, unit in enumerate(units, 1):
        header = f"{prefix}FLOPs" + f", unit {unit_number}" * (len(units) > 1)
        columns[header] = [_format_published_count(row, unit, prefix) for row in rows]
        remark = " (ours is 2*MAC, a lower bound)" if unit == _OPERATION_UNIT else ""
        notes.append(f"Published {header}: {unit or 'unit unknown'}{remark}.")
    for header, name in _METRIC_FIELDS.items():
        values = (record and getattr(record, name) for record in publications)
        columns[header] = [None if value is None else f"{value:g}" for value in values]
    if publications != [row.published for row in rows]:
        notes.append(f"Published times and memory are for batch {PUBLISHED_BATCH}, and are omitted at other batches.")
    return [
        (Column(header, True, "Published, not measured"), [cell or formatting.EMPTY_CELL for cell in cells])
        for header, cells in columns.items()
        if any(cells)
    ], notes


def _format_published_count(row: Row, unit: str | None, prefix: str) -> str | None:
    if not (row.published and row.published.flops and row.published.flops_unit == unit):
        return None
    text = formatting.format_count(row.published.flops, prefix)
    if unit in (_DOUBLE_MAC_UNIT, _OPERATION_UNIT) and row.macs:
        return f"{text} (ours {'>' * (unit == _OPERATION_UNIT)}{formatting.format_count(2 * row.macs, prefix)})"
    return text
