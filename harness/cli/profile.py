"""`bench profile`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options, output
from harness.errors import UsageError


class ProfileFormat(StrEnum):
    TABLE = "table"
    MD = "md"
    JSON = "json"


SUFFIX_BY_FORMAT = {ProfileFormat.TABLE: "txt", ProfileFormat.MD: "md", ProfileFormat.JSON: "json"}


def profile_model(
    model: options.SingleModel,
    device_name: options.SingleDevice = None,
    layer_limit: Annotated[
        int, typer.Option("--top", min=0, metavar="N", help="List only the N slowest layers; 0 lists all.")
    ] = 40,
    output_format: Annotated[
        ProfileFormat | None, options.declare_format_option("from the suffix of --out, or table")
    ] = None,
    output_path: options.OutputFile = None,
    trace_path: Annotated[
        Path | None, typer.Option("--trace", metavar="FILE.json", help="Save a trace for ui.perfetto.dev.")
    ] = None,
    suite: options.Suite = None,
    batch: options.Batch = None,
    threads: options.Threads = None,
    runtime: options.Runtime = None,
    shapes: options.Shape = None,
    input_values: options.InputValue = None,
    weights_path: options.Weights = None,
    max_seconds: options.MaxTime = None,
    inventory_path: options.InventoryFile = None,
    force: options.Force = False,
    lock_timeout_seconds: options.LockTimeout = options.DEFAULT_LOCK_TIMEOUT_SECONDS,
) -> None:
    """Show the latency and the FLOP share of each layer and operator."""
    from harness.cases import selection, tuned_directory
    from harness.profiling import profiler
    from reports.rendering.tables import to_markdown, to_text
    from reports.views import layer_profile

    device = options.select_single_device(device_name, inventory_path)
    request = options.load_request(model, suite, shapes, input_values, weights_path)
    batch_size = options.parse_count(batch, "--batch")
    thread_count = options.parse_count(threads, "--threads")
    runtime_spec = options.parse_single_runtime(runtime)
    if not runtime_spec.description.has_profiler:
        raise UsageError("`bench profile` uses onnxruntime's profiler; omit --runtime")
    output_format = output_format or next(
        (key for key, name in SUFFIX_BY_FORMAT.items() if output_path and output.get_suffix(output_path) == name),
        ProfileFormat.TABLE,
    )
    if output_path and trace_path and output_path.resolve() == trace_path.resolve():
        raise UsageError(f"--out and --trace both name {output_path}; use two files")
    for path, suffix in ((output_path, SUFFIX_BY_FORMAT[output_format]), (trace_path, "json")):
        output.check_suffix(path, [suffix])
        output.check_output_path(path, force, output.iterate_input_paths(request, suite, inventory_path))
    with options.open_context(max_seconds, lock_timeout_seconds) as context:
        case = selection.build_case(request, context, batch_size, thread_count, runtime_spec)
        if case.tuning:
            plain_path = Path(request.source, tuned_directory.PLAIN_DIRECTORY_NAME)
            raise UsageError(
                f"a tuned graph does not contain the original layers; profile the plain model, in {plain_path}"
            )
        result = profiler.profile_case(case, device, context)
    if trace_path:
        output.write_file(trace_path, layer_profile.to_trace(result).encode())
    tables = layer_profile.build_profile_tables(result, layer_limit)
    if output_format is ProfileFormat.TABLE and not output_path:
        return output.print_tables(tables)
    render_table = to_text if output_format is ProfileFormat.TABLE else to_markdown
    text = (
        layer_profile.to_json(result) if output_format is ProfileFormat.JSON else "\n".join(map(render_table, tables))
    )
    if output_path:
        output.write_file(output_path, text.encode())
    else:
        output.write_stdout(text)
