"""`bench baseline` and `bench check`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli import options, output
from harness.cli.api.capture import captured
from harness.errors import UsageError

if TYPE_CHECKING:
    from reports.views.verdicts import Verdict


def store_baseline(
    models: options.Models = None,
    suite: options.Suite = None,
    output_path: Annotated[Path, typer.Option("--out", metavar="DIR", help="The output directory.")] = Path("baseline"),
    batch: options.Batch = None,
    threads: options.Threads = None,
    runtime: options.Runtime = None,
    shapes: options.Shape = None,
    input_values: options.InputValue = None,
    weights: options.Weights = None,
    force: options.Force = False,
) -> None:
    """Store models, settings and the runtime's version, for `bench check` to time again."""
    from harness.cases import selection
    from harness.cases.output_directory import claim_directory
    from harness.cli.console import print_message
    from harness.gate.baseline import MANIFEST_FILENAME, list_files, save_baseline

    entries = options.load_entries(models, suite, shapes, input_values, weights)
    batch_size = options.parse_count(batch, "--batch")
    thread_count = options.parse_count(threads, "--threads")
    runtime_spec = options.parse_single_runtime(runtime)
    if not runtime_spec.description.accepts_onnx_source:
        raise UsageError(
            f"a baseline contains ONNX files, which {runtime_spec.name} cannot run; use onnxruntime or openvino"
        )
    output_directory = claim_directory(output_path, MANIFEST_FILENAME, list_files, force)
    requests = [entry.request for entry in entries]
    with options.open_context() as context:
        cases = selection.build_cases(requests, context, [batch_size], [thread_count], [runtime_spec])
    manifest = save_baseline(output_directory, entries, cases, suite, batch_size)
    model_names = ", ".join(model.name for model in manifest.models)
    print_message(f"stored {model_names} in {output_path}; `bench check {output_path}` compares with them")


def check_regressions(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A model, a baseline directory or a results file.")],
    new: Annotated[
        str | None,
        typer.Argument(
            metavar="NEW", help="The version to compare with OLD.  [default: the baseline's models, rebuilt]"
        ),
    ] = None,
    thresholds: Annotated[
        list[str] | None,
        typer.Option(
            "--threshold",
            metavar="[MODEL=]3%",
            help="The minimum slowdown to detect.  [default: 3%; 25% for results files]",
        ),
    ] = None,
    max_ms: Annotated[
        float | None, typer.Option("--max-ms", metavar="MS", help="A budget for each model's time per image.")
    ] = None,
    max_memory: options.MaxMemory = None,
    suite: options.Suite = None,
    device_names: options.Devices = None,
    batch: options.Batch = None,
    threads: options.Threads = None,
    runtime: options.Runtime = None,
    old_runtime: Annotated[
        str | None,
        typer.Option(
            "--old-runtime", metavar="NAME[==VERSION]", help="The runtime for an OLD model.  [default: --runtime]"
        ),
    ] = None,
    shapes: options.Shape = None,
    input_values: options.InputValue = None,
    weights: options.Weights = None,
    max_time: options.MaxTime = None,
    inventory_path: options.InventoryFile = None,
    output_format: Annotated[str | None, options.declare_format_option("table", "table|md|json|junit")] = None,
    output_paths: Annotated[
        list[Path] | None,
        typer.Option("--out", metavar="FILE", help="Also write a .md, .json or JUnit .xml file; repeatable."),
    ] = None,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Accept models added, removed or renamed since the baseline.")
    ] = False,
    save_results: Annotated[
        bool, typer.Option("--save", help="Also measure the new models into ./results, for `bench trend`.")
    ] = False,
    force: options.Force = False,
    lock_timeout_seconds: options.LockTimeout = options.DEFAULT_LOCK_TIMEOUT_SECONDS,
) -> None:
    """Time OLD and NEW in alternation, and fail on a slowdown.

    Exit code 0 is a pass, 1 a regression, 3 a failed model or device, and 4 inconclusive.
    """
    from devices.inventory import load_inventory
    from harness.cases import suites
    from harness.gate import dispatch, rules
    from harness.gate.baseline import MANIFEST_FILENAME
    from harness.gate.policy import Policy
    from harness.run.resume import create_results_path

    policy = Policy.from_options(
        thresholds or [],
        options.require_positive(max_ms, "--max-ms"),
        options.require_positive(max_memory, "--max-memory"),
    )
    input_paths = [old, new, suite, inventory_path, Path(old, MANIFEST_FILENAME)]
    format_by_path = _select_file_formats(output_paths or [], output_format, force, input_paths)
    devices = options.select_devices(device_names, inventory_path) if device_names else []
    measurement_options = dispatch.MeasurementOptions(
        device_names=[device.name for device in devices],
        batch=options.parse_count(batch, "--batch"),
        threads=options.parse_count(threads, "--threads"),
        runtime=options.parse_single_runtime(runtime) if runtime else None,
        old_runtime=options.parse_single_runtime(old_runtime) if old_runtime else None,
        shapes=suites.parse_shapes(shapes or []),
        values=suites.parse_values(input_values or []),
        weights=weights,
    )
    results_path = create_results_path() if save_results else None
    request = dispatch.CheckRequest(old, new, suite, policy, measurement_options, allow_changes, results_path)
    with options.open_context(max_time, lock_timeout_seconds) as context:
        verdicts = dispatch.run_check(request, load_inventory(inventory_path), context)
    captured.verdicts = verdicts
    _write_verdicts(verdicts, output_format, format_by_path)
    raise typer.Exit(rules.get_exit_code(verdicts))


def _select_file_formats(
    paths: list[Path], output_format: str | None, force: bool, input_paths: list[Path | str | None]
) -> dict[Path, str]:
    """Validate the --out `paths`, and return the format of each: that of its suffix, or else `output_format`."""
    from exporters.spelling import find_closest_match
    from reports.views.verdicts import FORMATS, SUFFIXES

    if output_format and output_format not in FORMATS:
        suggestion = find_closest_match(output_format, FORMATS)
        raise UsageError(f"--format: unknown format {output_format!r}; did you mean {suggestion}?")
    format_by_path = {}
    for path in paths:
        output.check_suffix(path, ("md", "json", "xml"))
        output.check_output_path(path, force, input_paths)
        file_format = SUFFIXES.get(path.suffix.lower(), output_format if output_format != "table" else None)
        if file_format is None:
            raise UsageError(f"--out {path}: use one of the suffixes {', '.join(SUFFIXES)}, or specify --format")
        format_by_path[path] = file_format
    return format_by_path


def _write_verdicts(verdicts: list["Verdict"], output_format: str | None, format_by_path: dict[Path, str]) -> None:
    """Write `verdicts` to the files, the GitHub step summary and finally stdout, which may be a closed pipe."""
    from harness.cli.console import print_table
    from reports.views.verdicts import build_verdict_table, render_verdicts

    for path, file_format in format_by_path.items():
        output.write_file(path, render_verdicts(verdicts, file_format).encode())
    if summary_path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary_path, "a", encoding="utf-8") as file:
            file.write("\n" + render_verdicts(verdicts, "md"))
    if output_format is None or output_format == "table":
        print_table(build_verdict_table(verdicts))
    else:
        output.write_stdout(render_verdicts(verdicts, output_format))
