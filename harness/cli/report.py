"""`bench report`, `bench compare` and `bench trend`: the commands that only read saved results."""

import gc
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options, output
from harness.cli.api.capture import captured
from harness.errors import UsageError


class ReportFormat(StrEnum):
    TABLE = "table"
    MD = "md"
    CSV = "csv"
    JSON = "json"
    LATEX = "latex"
    HTML = "html"
    PYTEST_BENCHMARK = "pytest-benchmark"


class NoteLevel(StrEnum):
    NONE = "none"
    SHORT = "short"
    FULL = "full"


class CostMetric(StrEnum):
    FLOPS = "flops"
    MACS = "macs"


class ChartKind(StrEnum):
    LATENCY = "latency"
    ACCURACY = "accuracy"
    ENERGY = "energy"
    RUNTIMES = "runtimes"


FORMAT_BY_SUFFIX = {
    "txt": "table",
    "md": "md",
    "csv": "csv",
    "json": "json",
    "tex": "latex",
    "html": "html",
    "htm": "html",
}
_TABLE_FORMATS = ("table", "md", "latex")
_FORMATS_BY_OPTION = {
    "--columns": _TABLE_FORMATS,
    "--sort": (*_TABLE_FORMATS, "csv", "json"),
    "--caption": _TABLE_FORMATS,
    "--label": ("latex",),
    "--notes": _TABLE_FORMATS,
}

ResultsPaths = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[RESULTS]...", help="Results files or directories.  [default: ./results]", show_default=False
    ),
]
ChartPath = Annotated[
    Path | None, typer.Option("--out", metavar="CHART", help="Also write a chart to a .png, .svg or .pdf file.")
]


def report_results(
    results_paths: ResultsPaths = None,
    requested_format: Annotated[
        ReportFormat | None, options.declare_format_option("from the suffix of --out, or table")
    ] = None,
    include_published: options.Published = False,
    reference_model: options.Reference = None,
    model_names: Annotated[str | None, typer.Option("--model", metavar="NAMES", help="Show only these models.")] = None,
    device_names: Annotated[
        str | None, typer.Option("--device", metavar="NAMES", help="Show only these devices.")
    ] = None,
    runtime_names: Annotated[
        str | None, typer.Option("--runtime", metavar="NAMES", help="Show only these runtimes.")
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option("--columns", metavar="KEYS", help="Show these figures, such as accuracy,call_ms_p99,memory_mb."),
    ] = None,
    sort: Annotated[
        str | None, typer.Option("--sort", metavar="KEYS", help="Sort by these keys; -accuracy is descending.")
    ] = None,
    caption: Annotated[str | None, typer.Option("--caption", metavar="TEXT", help="The title of the table.")] = None,
    label: Annotated[str | None, typer.Option("--label", metavar="NAME", help="The LaTeX label of the table.")] = None,
    note_level: Annotated[
        NoteLevel | None, typer.Option("--notes", case_sensitive=False, help="Notes below the table.  [default: short]")
    ] = None,
    output_path: options.OutputFile = None,
    force: options.Force = False,
) -> None:
    """Show saved results as Table 14, or write them in another format."""
    from reports.formats import FORMATS_WITH_SAMPLES, render_rows
    from reports.results.estimates.derivation import requires_samples, validate_reference
    from reports.results.store import load_merged_rows
    from reports.views.table14 import build_table14
    from reports.views.table14.filters import filter_rows
    from reports.views.table14.options import parse_table_options

    if output_path and not requested_format and output.get_suffix(output_path) not in FORMAT_BY_SUFFIX:
        raise UsageError(
            f"cannot infer the format of {output_path}. Add --format, or use one of .{', .'.join(FORMAT_BY_SUFFIX)}."
        )
    output_format = str(
        requested_format or (FORMAT_BY_SUFFIX[output.get_suffix(output_path)] if output_path else ReportFormat.TABLE)
    )
    option_values = (columns, sort, caption, label, note_level)
    for (option, formats), value in zip(_FORMATS_BY_OPTION.items(), option_values, strict=True):
        if value is not None and output_format not in formats:
            raise UsageError(
                f"{option} does not apply to {output_format} output. Remove it, or use --format {'|'.join(formats)}."
            )
    table_options = parse_table_options(*option_values)
    file_format = ReportFormat.JSON if output_format == ReportFormat.PYTEST_BENCHMARK else output_format
    output.check_suffix(output_path, [suffix for suffix, name in FORMAT_BY_SUFFIX.items() if name == file_format])
    output.check_output_path(output_path, force, results_paths or [])
    rows, notices = load_merged_rows(results_paths or [], include_samples=output_format in FORMATS_WITH_SAMPLES)
    filters = {"model": model_names, "device": device_names, "runtime": runtime_names}
    rows = filter_rows(rows, filters)
    validate_reference(reference_model, [row.model for row in rows])
    if output_format not in FORMATS_WITH_SAMPLES and requires_samples(rows, reference_model):
        rows = filter_rows(load_merged_rows(results_paths or [])[0], filters)
    captured.rows = rows
    gc.freeze()  # the rows live until exit; exclude them from garbage collection
    if output_format == ReportFormat.PYTEST_BENCHMARK:
        notices += [
            f"omitted failed row: {row.model} on {row.device}: {row.message}" for row in rows if row.status == "failed"
        ]
    _print_messages(notices)
    if output_format == ReportFormat.TABLE and not output_path:
        return output.print_tables([build_table14(rows, include_published, reference_model, table_options)])
    comparison = None
    if output_format == ReportFormat.HTML:
        from reports import analysis

        comparison = analysis.compare_rows(rows)
    content = render_rows(rows, output_format, include_published, comparison, reference_model, table_options).encode()
    if output_path:
        output.write_file(output_path, content)
    else:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()  # a write error must be raised here, not at interpreter exit


def compare_results(
    results_paths: ResultsPaths = None,
    cost_metric: Annotated[
        CostMetric, typer.Option("--by", case_sensitive=False, help="Cost metric to compare with latency.")
    ] = CostMetric.FLOPS,
    all_pairs: Annotated[
        bool, typer.Option("--all-pairs", help="List all pairs in which the model with the lower cost is slower.")
    ] = False,
    device_names: Annotated[
        str | None, typer.Option("--device", metavar="NAMES", help="Compare only on these devices.")
    ] = None,
    output_path: ChartPath = None,
    chart_kind: Annotated[
        ChartKind | None, typer.Option("--chart", case_sensitive=False, help="Draw only this kind of chart.")
    ] = None,
    size_text: options.Size = None,
    force: options.Force = False,
) -> None:
    """Compare latency with FLOPs, accuracy and energy, and between runtimes."""
    from reports.results.estimates.derivation import derive_figures
    from reports.results.store import load_merged_rows
    from reports.views.comparison import build_comparison_tables
    from reports.views.table14.filters import filter_rows

    if chart_kind and not output_path:
        raise UsageError("--chart selects what --out draws. Add --out chart.png (or .svg, .pdf).")
    size = options.parse_chart_size(size_text, output_path)
    output.check_chart_path(output_path, force, results_paths or [])
    rows, notices = load_merged_rows(results_paths or [], include_samples=False)
    if any(row.status == "ok" and row.process_count is None for row in rows):
        rows = derive_figures(load_merged_rows(results_paths or [])[0])
    rows = filter_rows(rows, {"device": device_names})

    from reports import analysis

    comparison = analysis.compare_rows(rows, cost_metric.value, all_pairs=all_pairs)
    _print_messages(notices + comparison.exclusion_notes)
    if not (comparison.series or comparison.frontiers or comparison.energy_series or comparison.has_several_runtimes):
        raise UsageError(f"no row has both a latency and a count of {cost_metric}, so there is nothing to compare.")
    output.print_tables(build_comparison_tables(comparison))
    if output_path:
        from reports.charts.selection import CHART_REQUIREMENTS, build_comparison_panels

        panels = build_comparison_panels(comparison, chart_kind)
        if chart_kind and not panels:
            raise UsageError(
                f"--chart {chart_kind} needs {CHART_REQUIREMENTS[chart_kind]}; {output_path} was not written."
            )
        output.write_chart(panels, output_path, size)
    else:
        _print_messages(["For the chart, add --out chart.png (or .svg, .pdf)."])


def show_trend(
    results_paths: ResultsPaths = None,
    output_path: ChartPath = None,
    size_text: options.Size = None,
    force: options.Force = False,
) -> None:
    """Show latency by commit, and sustained runs over time."""
    from reports.results.store import load_runs
    from reports.views.history import build_sustained_table, build_trend_table, collect_sustained_runs, collect_trends

    size = options.parse_chart_size(size_text, output_path)
    output.check_chart_path(output_path, force, results_paths or [])
    runs, notices = load_runs(results_paths or [])
    _print_messages(notices)
    trends, sustained_runs = collect_trends(runs), collect_sustained_runs([row for run in runs for row in run.rows])
    output.print_tables([*map(build_trend_table, trends), *map(build_sustained_table, sustained_runs)])
    if output_path:
        from reports.charts.timeline import build_sustained_panel, build_trend_panels

        output.write_chart(
            [
                *(panel for device_trend in trends for panel in build_trend_panels(device_trend)),
                *map(build_sustained_panel, sustained_runs),
            ],
            output_path,
            size,
        )
    else:
        _print_messages(["For the chart, add --out trend.png (or .svg, .pdf)."])


def _print_messages(messages: Iterable[str]) -> None:
    from harness.cli.console import print_message
    from reports.rendering.tables import make_printable

    for message in messages:
        print_message(make_printable(message))
