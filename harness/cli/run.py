"""`bench run`."""

import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli import options, output
from harness.cli.api.capture import captured
from harness.errors import ExitCode, UsageError

if TYPE_CHECKING:
    from harness.run.journal import Journal

RESUME_OPTION = "--resume"


class RunFormat(StrEnum):
    TABLE = "table"
    MD = "md"
    CSV = "csv"
    JSON = "json"
    LATEX = "latex"


def run_benchmarks(
    typer_context: typer.Context,
    models: options.Models = None,
    suite: options.Suite = None,
    device_names: options.Devices = None,
    batch: options.Batch = None,
    threads: options.Threads = None,
    runtime: options.Runtime = None,
    shapes: options.Shape = None,
    input_values: options.InputValue = None,
    weights_path: options.Weights = None,
    data_path: options.Data = None,
    max_seconds: options.MaxTime = None,
    sustained_seconds: Annotated[
        float | None, typer.Option("--sustained", metavar="SECONDS", help="Duration of a sustained-load run per model.")
    ] = None,
    measures_power: Annotated[
        bool, typer.Option("--power", help="Measure power and energy per image, from a sensor or a meter.")
    ] = False,
    inventory_path: options.InventoryFile = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="[default: a new file in ./results]")
    ] = None,
    resume: Annotated[
        bool, typer.Option(RESUME_OPTION, help="Measure the remaining cases of an interrupted run.")
    ] = False,
    include_published: options.Published = False,
    reference_model: options.Reference = None,
    output_format: Annotated[RunFormat, options.declare_format_option()] = RunFormat.TABLE,
    force: options.Force = False,
    lock_timeout_seconds: options.LockTimeout = options.DEFAULT_LOCK_TIMEOUT_SECONDS,
) -> None:
    """Measure latency and memory, and print Table 14.

    The default suite is table14. --batch, --threads and --runtime take lists such as 1,16,128.
    """
    from harness.cases import evaluation, selection
    from harness.cases.case import FailedCase
    from harness.cli.console import print_message
    from harness.run.journal import check_results_path
    from harness.run.measure import measure_cases
    from harness.run.suite_options import apply_suite_options
    from reports.formats import render_rows
    from reports.results.estimates.derivation import validate_reference
    from reports.views.history import build_sustained_table, collect_sustained_runs
    from reports.views.notes import is_skipped
    from reports.views.table14 import build_table14
    from reports.views.table14.options import TableOptions

    command = [argument for argument in sys.argv[1:] if argument not in (RESUME_OPTION, "--force")]
    if resume and (previous_command := _load_resumed_command(command, output_path)):
        print_message(f"resuming: bench {shlex.join(previous_command)}")
        sys.argv[1:] = [*previous_command, RESUME_OPTION]
        typer_context.find_root().command.main(sys.argv[1:], prog_name="bench")

    devices = options.select_devices(device_names, inventory_path)
    entries = options.load_entries(models, suite, shapes, input_values, weights_path)
    requests = [entry.request for entry in entries]
    batch_sizes = options.parse_counts(batch, "--batch")
    thread_counts = options.parse_counts(threads, "--threads")
    runtimes = options.parse_runtimes(runtime)
    options.require_positive(sustained_seconds, "--sustained")
    if output_path and output.get_suffix(output_path) in output.RESERVED_SUFFIXES - {"json"}:
        raise UsageError(
            f"--out is the JSON results file, so it cannot be {output_path}; `bench report --out` writes tables"
        )
    if output_path:
        check_results_path(output_path, resume or force)
    with options.open_context(max_seconds, lock_timeout_seconds) as context:
        cases = selection.build_cases(requests, context, batch_sizes, thread_counts, runtimes)
        cases = apply_suite_options(cases, entries)
        if data_path:
            cases = evaluation.attach_evaluation_sets(cases, data_path, context.progress)
        validate_reference(
            reference_model, [case.name if isinstance(case, FailedCase) else case.model.name for case in cases]
        )
        journal = _open_journal(command, output_path, resume, force)
        try:
            rows = measure_cases(cases, devices, context, journal, sustained_seconds, measures_power)
        except KeyboardInterrupt:
            resume_command = shlex.join(
                ["bench", "run", RESUME_OPTION, *(["--out", str(output_path)] if output_path else [])]
            )
            print_message(f"interrupted; completed rows are in {journal.path}; run `{resume_command}` to continue")
            raise typer.Exit(ExitCode.INTERRUPTED) from None
        captured.rows, captured.results_path = rows, journal.path
    if output_format == RunFormat.TABLE:
        table = build_table14(rows, include_published, reference_model, TableOptions())
        output.print_tables([table, *map(build_sustained_table, collect_sustained_runs(rows))])
    else:
        output.write_stdout(render_rows(rows, output_format, include_published, reference_model=reference_model))
        sys.stdout.flush()
    print_message(f"saved {journal.path}")
    measured = {(row.model, row.device) for row in rows if row.status == "ok"}
    if any(row.status == "failed" and not (is_skipped(row) and (row.model, row.device) in measured) for row in rows):
        raise typer.Exit(ExitCode.FAILED)


def _load_resumed_command(command: list[str], output_path: Path | None) -> list[str] | None:
    """Return the interrupted run's arguments if `command` selects no cases itself, else None."""
    from harness.run.resume import PACING_OPTIONS, find_resumable_file, load_command, remove_options

    has_arguments = remove_options(command, (*PACING_OPTIONS, "--out")) != ["run"]
    path = None if has_arguments else output_path or find_resumable_file(None)
    if path is None or not path.exists():
        return None
    previous_command = remove_options(load_command(path), ["--out"])
    if previous_command[:1] != ["run"] or remove_options(previous_command) == ["run"]:
        return None
    return [*previous_command, *command[1:]]  # the last value of a repeated option takes effect


def _open_journal(command: list[str], output_path: Path | None, resume: bool, force: bool) -> "Journal":
    from harness.cli.console import print_message
    from harness.run.journal import open_journal
    from harness.run.resume import create_results_path, find_resumable_file

    path = output_path or (find_resumable_file(command) if resume else None) or create_results_path()
    if resume and not path.exists():
        print_message("nothing to resume, so starting a new run")
    return open_journal(path, command, resume, force)
