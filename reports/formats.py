"""Serialization of rows in each output format of `bench report`."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from reports.rendering.latex import to_latex
from reports.rendering.tables import make_printable, to_markdown, to_text
from reports.results.estimates.derivation import derive_figures
from reports.results.health import get_valid_slices
from reports.results.records import Health, Machine, Published, Row
from reports.views import formatting
from reports.views.comparison import Comparison
from reports.views.notes import EMULATED_WARNING
from reports.views.table14 import build_table14
from reports.views.table14.options import TableOptions, sort_by_keys

FORMATS_WITH_SAMPLES = ("html", "pytest-benchmark")
_DEFAULT_OPTIONS = TableOptions()
_LEADING_KEYS = (
    *("model", "device", "runtime", "variant", "batch", "threads", "status", "message", "warnings", "spoiled"),
    *("emulated", "macs", "flops", "params", "ms_per_image", "ms_low", "ms_high", "memory_mb", "accuracy"),
)
_SAMPLE_KEYS = {"processes", "steady_call_ms"}
# Scripts read CSV columns by position, so a new key goes at the end of these, which follow the nested keys.
_TRAILING_KEYS = (
    *("relative", "relative_low", "relative_high", "ms_best", "process_count", "images_per_second", "call_ms_p50"),
    *("call_ms_p95", "call_ms_p99", "steady_call_count", "load_ms", "first_call_ms", "file_mb", "power_w"),
    *("idle_power_w", "mj_per_image", "power_source", "health_power_w", "optional"),
)
_NESTED_FIELDS = {"machine": Machine.model_fields, "health": Health.model_fields, "published": Published.model_fields}


def render_rows(
    rows: Sequence[Row],
    output_format: str,
    include_published: bool = False,
    comparison: Comparison | None = None,
    reference_model: str | None = None,
    options: TableOptions = _DEFAULT_OPTIONS,
) -> str:
    """Return `rows` as text in `output_format`. `comparison` adds the `bench compare` analysis to the HTML page."""
    rows = derive_figures(rows, reference_model)
    if output_format in ("json", "csv"):
        rows = sort_by_keys(rows, options.sort_keys, lambda _, row: row)
    match output_format:
        case "table" | "md" | "latex":
            table = build_table14(rows, include_published, reference_model, options)
            return (
                to_text(table)
                if output_format == "table"
                else to_markdown(table)
                if output_format == "md"
                else to_latex(table)
            )
        case "json":
            return "[\n" + ",\n".join(json.dumps(_summarize_row(row, include_published)) for row in rows) + "\n]\n"
        case "csv":
            return _render_csv([_summarize_row(row, include_published) for row in rows])
        case "pytest-benchmark":
            return _render_pytest_benchmark(rows)
        case "html":
            from reports.html import render_page  # importing matplotlib takes longer than a whole text report

            return render_page(rows, include_published, comparison, reference_model)
    raise ValueError(f"unknown output format {output_format!r}")


def _summarize_row(row: Row, include_published: bool) -> dict[str, Any]:
    """Return `row` without samples. `warnings` repeats the spoiled and emulated flags for scripts that read only it."""
    flag_warnings = [f"spoiled by {', '.join(row.spoiled)}"] * bool(row.spoiled) + [
        EMULATED_WARNING
    ] * formatting.is_emulated(row)
    if include_published:
        row = row.model_copy(update={"published": formatting.get_comparable_published(row)})
    return (
        dict.fromkeys(_LEADING_KEYS)
        | row.model_dump(exclude=_SAMPLE_KEYS if include_published else {*_SAMPLE_KEYS, "published"})
        | {"warnings": flag_warnings + row.warnings, "accuracy": formatting.get_accuracy(row)}
        | {"emulated": row.machine.emulated if row.machine else None}
    )


def _render_csv(summaries: list[dict[str, Any]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for index, summary in enumerate(summaries):
        for name, fields in _NESTED_FIELDS.items():
            if name in summary:
                nested_values = summary.pop(name) or {}
                summary |= {f"{name}_{field}": nested_values.get(field) for field in fields}
        for key in _TRAILING_KEYS:
            summary[key] = summary.pop(key)
        if index == 0:
            writer.writerow(summary)
        writer.writerow(map(_format_csv_cell, summary.values()))
    return buffer.getvalue()


def _format_csv_cell(value: object) -> object:
    if isinstance(value, dict):
        value = [f"{name}={setting}" for name, setting in value.items()]
    if isinstance(value, list):
        value = "; ".join(value)
    if not isinstance(value, str):
        return value
    text = make_printable(value)
    # A spreadsheet evaluates a cell with one of these prefixes as a formula. The apostrophe prevents that.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _render_pytest_benchmark(rows: Sequence[Row]) -> str:
    """Return `rows` as a pytest-benchmark saved run. Each round is one sample: seconds per call of the whole batch."""
    import pytest_benchmark
    from pytest_benchmark.stats import Stats

    benchmarks, untimed_rows = [], []
    groups = defaultdict(list)  # names are unique per group, so a case's name does not depend on other groups
    for device, group in formatting.group_by_device(rows).items():
        for row in group:
            groups[device, row.batch, row.threads].append(row)
    for (device, _, _), group in groups.items():
        for row, case_name in zip(group, formatting.build_case_names(group), strict=True):
            stats = Stats()  # type: ignore[no-untyped-call]
            stats.data = [sample for time_slice in get_valid_slices(row.processes) for sample in time_slice.samples]
            if row.status == "failed" or not stats.data:
                untimed_rows.append(_summarize_row(row, include_published=False))
                continue
            param = make_printable(f"{device}-batch{row.batch}-threads{row.threads}")
            name = f"{make_printable(case_name)}[{param}]" + " SPOILED" * bool(row.spoiled)
            benchmarks.append(
                {
                    "group": make_printable(device),
                    "name": name,
                    "fullname": name,
                    "params": {"model": row.model, "device": row.device, "batch": row.batch, "threads": row.threads},
                    "param": param,
                    "extra_info": _summarize_row(row, include_published=False),
                    "options": {},
                    "stats": stats.as_dict() | {"iterations": 1, "data": stats.data},  # type: ignore[no-untyped-call]
                }
            )
    newest_row = max(rows, key=lambda row: row.date)
    document = {
        "machine_info": {"node": ", ".join(dict.fromkeys(row.device for row in rows))},
        "commit_info": {"id": newest_row.commit or "unversioned"},
        "benchmarks": benchmarks,
        "not_timed": untimed_rows,
        "datetime": newest_row.date,
        "version": pytest_benchmark.__version__,
    }
    return json.dumps(document, indent=1) + "\n"
