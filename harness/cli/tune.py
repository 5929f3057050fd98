"""`bench tune`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options
from harness.errors import UsageError


class TuningGoal(StrEnum):
    SPEED = "speed"
    MEMORY = "memory"


def tune_model(
    model: options.SingleModel,
    output_path: Annotated[Path, typer.Option("--out", metavar="DIR", help="Output directory.")],
    device_name: options.SingleDevice = None,
    goal: Annotated[
        TuningGoal, typer.Option("--goal", case_sensitive=False, help="Metric to optimize.")
    ] = TuningGoal.SPEED,
    max_memory_mb: options.MaxMemory = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize to int8, calibrated on --data (images or a .npy file).")
    ] = False,
    data_path: options.Data = None,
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
    """Find the fastest graph and runtime settings for a device, and write a deployable directory."""
    import dataclasses

    from harness.cases import output_directory, selection, tuned_directory
    from harness.cli.console import print_message, print_table
    from harness.tuning import tuner
    from harness.tuning.search import TuningObjective
    from reports.views.tuning import build_tuning_table

    device = options.select_single_device(device_name, inventory_path)
    request = options.load_request(model, suite, shapes, input_values, weights_path)
    batch_size = options.parse_count(batch, "--batch")
    thread_count = options.parse_count(threads, "--threads")
    runtime_spec = options.parse_single_runtime(runtime)
    objective = TuningObjective(goal is TuningGoal.MEMORY, options.require_positive(max_memory_mb, "--max-memory"))
    if not runtime_spec.description.supports_tuning:
        raise UsageError("`bench tune` supports only onnxruntime; compare other runtimes with `bench run --runtime`")
    if int8 != (data_path is not None):
        raise UsageError("--int8 and --data must be used together: quantization is calibrated on --data")
    directory = output_directory.claim_directory(
        output_path, tuned_directory.MANIFEST_FILENAME, tuned_directory.list_files, force
    )
    with options.open_context(max_seconds, lock_timeout_seconds) as context:
        case = dataclasses.replace(
            selection.build_case(request, context, batch_size, thread_count, runtime_spec),
            tuning=None,
            threads=thread_count,
        )
        result = tuner.tune_model(tuner.TuningRequest(case, objective, directory, data_path), device, context)
    print_table(build_tuning_table(result))
    print_message(
        f"saved {output_path}; `bench run {output_path}` measures it, and its run.py needs only numpy and onnxruntime"
    )
