"""The report as a self-contained HTML page."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
import numpy as np

from reports.charts import call_histogram
from reports.charts.canvas import Panel
from reports.charts.layout import MAX_PANELS, render_panels
from reports.charts.selection import build_comparison_panels
from reports.charts.timeline import build_sustained_panel
from reports.rendering.tables import Column, Table, group_columns, make_printable
from reports.results.estimates.derivation import PERCENTILE_KEYS
from reports.results.health import get_valid_slices
from reports.results.records import Row
from reports.views import formatting
from reports.views.comparison import Comparison, build_comparison_tables
from reports.views.history import collect_sustained_runs
from reports.views.notes import RowsByDevice, describe_sensors, group_notes
from reports.views.table14 import build_table14
from reports.views.table14.ratios import format_relative

BIN_COUNT = 40
HISTOGRAM_HEIGHT = 20
# All histograms share one range, relative to the row's median, so that they are visually comparable.
MIN_RELATIVE_TIME, MAX_RELATIVE_TIME = 2 / 3, 3 / 2
_DEPLOYMENT_HEADERS = {
    **{key: f"p{percent} (ms)" for key, percent in PERCENTILE_KEYS.items()},
    "load_ms": "Load (ms)",
    "first_call_ms": "First call (ms)",
    "file_mb": "File (MB)",
    "power_w": "Power (W)",
    "mj_per_image": "Energy (mJ/image)",
}


class _EmbeddedChart(NamedTuple):
    title: str
    svg: str  # base64


class _Histogram(NamedTuple):
    name: str
    time: str
    outline: str  # SVG path data
    min_ms: str
    max_ms: str
    sample_summary: str
    health: str


def render_page(
    rows: Sequence[Row], include_published: bool, comparison: Comparison | None, reference_model: str | None
) -> str:
    template_directory = resources.files("reports") / "templates"
    template, style, script = (
        (template_directory / f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = make_printable
    environment.globals["group_columns"] = lambda table: group_columns(table, list(range(len(table.columns))))
    devices = formatting.group_by_device(rows)
    panels = build_comparison_panels(comparison) if comparison else []
    panels += [build_sustained_panel(run) for run in collect_sustained_runs(rows)]
    return environment.from_string(template).render(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        table=build_table14(rows, include_published, reference_model),
        charts=[_embed_chart(panel) for panel in panels[:MAX_PANELS]],
        omitted_chart_count=max(0, len(panels) - MAX_PANELS),
        comparison_tables=build_comparison_tables(comparison) if comparison else [],
        exclusion_notes=comparison.exclusion_notes if comparison else [],
        histograms={
            device: histograms
            for device, device_rows in devices.items()
            if (histograms := _build_histograms(device_rows))
        },
        deployment_tables=[
            table for device, device_rows in devices.items() if (table := _build_deployment_table(device, device_rows))
        ],
        call_histograms={
            device: call_histograms
            for device, device_rows in devices.items()
            if (call_histograms := call_histogram.build_call_histograms(device_rows))
        },
        call_bin_count=call_histogram.BIN_COUNT,
        bin_count=BIN_COUNT,
        height=HISTOGRAM_HEIGHT,
        environment=_build_environment_table(devices),
    )


def _embed_chart(panel: Panel) -> _EmbeddedChart:
    return _EmbeddedChart(panel.title, base64.b64encode(render_panels([panel], "svg")).decode())


def _build_deployment_table(device: str, device_rows: Sequence[Row]) -> Table | None:
    """Return the deployment figures of one device at any batch size, or None if no row has one."""
    without_percentiles = dict.fromkeys(PERCENTILE_KEYS)  # those of a row without a steady loop are from its slices
    rows = [
        row if row.steady_call_count else row.model_copy(update=without_percentiles)
        for row in device_rows
        if row.status == "ok"
    ]
    keys = [key for key in _DEPLOYMENT_HEADERS if any(getattr(row, key) is not None for row in rows)]
    if not keys:
        return None
    headers = ["Batch", "Time (ms/image)", "Relative", *(_DEPLOYMENT_HEADERS[key] for key in keys)]
    cells = [
        [name, str(row.batch or formatting.UNKNOWN), formatting.format_latency(row), format_relative(row)]
        + [formatting.format_significant(getattr(row, key)) for key in keys]
        for row, name in zip(rows, formatting.build_case_names(rows), strict=True)
    ]
    notes = group_notes({device: rows}, lambda row: [f"Power: {row.power_source}"] if row.power_source else [])
    return Table(device, [Column("Model"), *(Column(header, True) for header in headers)], cells, notes)


def _build_histograms(rows: Sequence[Row]) -> list[_Histogram]:
    named_rows = zip(rows, formatting.build_case_names(rows), strict=True)
    return [
        _build_histogram(row, name)
        for row, name in named_rows
        if row.status == "ok" and row.ms_per_image and get_valid_slices(row.processes)
    ]


def _build_histogram(row: Row, name: str) -> _Histogram:
    valid_slices = get_valid_slices(row.processes)
    samples_ms = (
        np.array([sample for time_slice in valid_slices for sample in time_slice.samples]) * 1000 / (row.batch or 1)
    )
    relative_times = np.clip(samples_ms / (row.ms_per_image or 1), MIN_RELATIVE_TIME, MAX_RELATIVE_TIME)
    positions = np.log(relative_times / MIN_RELATIVE_TIME) / np.log(MAX_RELATIVE_TIME / MIN_RELATIVE_TIME)
    counts = np.bincount(np.clip((positions * BIN_COUNT).astype(int), 0, BIN_COUNT - 1), minlength=BIN_COUNT)
    bar_tops = HISTOGRAM_HEIGHT - np.ceil(counts / counts.max() * HISTOGRAM_HEIGHT).astype(int)
    outline = f"M0 {HISTOGRAM_HEIGHT}" + "".join(f"V{top}h1" for top in bar_tops.tolist()) + f"V{HISTOGRAM_HEIGHT}z"
    dropped_count = sum(bool(time_slice.dropped) for process in row.processes for time_slice in process.slices)
    sample_summary = f"{len(samples_ms)} in {len(row.processes)}" + (
        f", {dropped_count} slices dropped" if dropped_count else ""
    )
    health = "; ".join([*(f"SPOILED by {fault}" for fault in row.spoiled), describe_sensors([row])])
    return _Histogram(
        name,
        formatting.format_latency(row),
        outline,
        formatting.format_significant(samples_ms.min()),
        formatting.format_significant(samples_ms.max()),
        sample_summary,
        health,
    )


def _build_environment_table(devices: RowsByDevice) -> Table:
    machine_fields = {
        "Board": "board",
        "CPU": "cpu",
        "Cores": "cores",
        "Bits": "bits",
        "System": "os",
        "Python": "python",
    }
    columns = [Column(header) for header in ("Device", *machine_fields, "Memory (MB)", "Runtime", "Commits")]
    cells = []
    for device, rows in devices.items():
        machine = max(rows, key=lambda row: (row.machine is not None, row.date)).machine
        values = [machine and getattr(machine, name) for name in machine_fields.values()]
        values.append(machine and formatting.format_fixed(machine.memory_mb, 0))
        values.append(", ".join(dict.fromkeys(formatting.describe_runtime(row) for row in rows if row.runtime_version)))
        values.append(", ".join(dict.fromkeys(row.commit[: formatting.HASH_DIGITS] for row in rows if row.commit)))
        cells.append([device, *(str(value or formatting.UNKNOWN) for value in values)])
    return Table("Environment", columns, cells)
