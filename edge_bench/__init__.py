"""The Python API of edge-bench.

Each function runs the `bench` command of the same name in a new process. Keyword arguments are that command's
options: `max_time=5` is `--max-time 5`. Progress goes to `sys.stderr` unless `quiet` is set.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edge_bench._command import run_command
from edge_bench._models import ModelArgument
from edge_bench.errors import BenchError, InvalidArgumentError, InvalidModelError, MeasurementError
from edge_bench.results import CheckResults, CheckVerdict, ResultRow, RunResults, TuningSummary

__all__ = [
    "BenchError",
    "CheckResults",
    "CheckVerdict",
    "InvalidArgumentError",
    "InvalidModelError",
    "MeasurementError",
    "ModelArgument",
    "ResultRow",
    "RunResults",
    "TuningSummary",
    "check",
    "load_results",
    "run",
    "tune",
]


def run(
    models: "ModelArgument | list[ModelArgument] | Mapping[str, ModelArgument] | None" = None,
    *,
    example_input: object = None,
    quiet: bool = False,
    **options: Any,
) -> RunResults:
    """Measure `models`, as `bench run` does. The keys of a mapping are the models' names.

    `example_input` is the input of each `torch.nn.Module` in `models`. Raises MeasurementError if a case fails.
    """
    names = None
    if isinstance(models, Mapping):
        names, model_list = list(map(str, models)), list(models.values())
    elif isinstance(models, list):
        model_list = list(models)
    else:
        model_list = [] if models is None else [models]
    if models is not None and not model_list:
        raise InvalidArgumentError("`models` is empty; pass at least one model, or omit it to measure Table 14")
    reply = run_command("run", model_list, options, names=names, example_input=example_input, quiet=quiet)
    results = RunResults(reply, [Path(reply.results_path)] if reply.results_path else [])
    if reply.exit_code:
        failures = [f"{row.model} on {row.device}: {row.message}" for row in results.rows if row.status == "failed"]
        raise MeasurementError("\n".join(failures) or reply.stdout, results)
    return results


def check(
    old: ModelArgument,
    new: "ModelArgument | None" = None,
    *,
    example_input: object = None,
    quiet: bool = False,
    **options: Any,
) -> CheckResults:
    """Compare `new` with `old`, as `bench check` does. The result is true only if the check passed.

    Raises MeasurementError if a model or a device fails.
    """
    models = [old] if new is None else [old, new]
    results = CheckResults(run_command("check", models, options, example_input=example_input, quiet=quiet))
    if failures := [verdict for verdict in results.verdicts if verdict.verdict == "failed"]:
        lines = (f"{verdict.model} on {verdict.device}: {'; '.join(verdict.reasons)}" for verdict in failures)
        raise MeasurementError("\n".join(lines), results)
    return results


def tune(
    model: ModelArgument,
    *,
    out: str | os.PathLike[str],
    example_input: object = None,
    quiet: bool = False,
    **options: Any,
) -> TuningSummary:
    """Tune `model` and write the directory `out`, as `bench tune` does."""
    reply = run_command("tune", [model], options | {"out": out}, example_input=example_input, quiet=quiet)
    manifest = json.loads(Path(out, "tuning.json").read_bytes())
    return TuningSummary(reply, manifest["result"], Path(out).absolute())


def load_results(*paths: str | os.PathLike[str], quiet: bool = False, **options: Any) -> RunResults:
    """Load and merge results files or directories, as `bench report` does. The default is ./results."""
    reply = run_command("report", paths, options, quiet=quiet)
    return RunResults(reply, [Path(path).absolute() for path in paths or ["results"]])
