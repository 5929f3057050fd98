"""Builds the cases to measure from the models and options on the command line."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from devices.agent import images
from devices.runtimes.catalog import DEFAULT_PRECISION, RUNTIMES, RuntimeSpec, list_runtime_names
from exporters import prepare
from exporters.errors import ExportError
from exporters.model import Model, ModelRequest
from exporters.pytorch.torchscript import export_torchscript
from exporters.sources import is_zoo_name, list_directory_models
from exporters.spelling import find_closest_match
from harness.cases import suites, tuned_directory
from harness.cases.batch_estimate import describe_slow_default_batch
from harness.cases.case import Case, FailedCase, RunnableFiles, TunedModel, select_own_runtime
from harness.cases.suites import SuiteEntry
from harness.context import Context
from harness.errors import UsageError

DEFAULT_SUITE = "table14"


def parse_runtime(text: str) -> RuntimeSpec:
    """Parse NAME[:PRECISION][==VERSION]."""
    label, separator, version = (part.strip() for part in text.lower().partition("=="))
    name, _, precision = label.partition(":")
    if name not in RUNTIMES:
        raise UsageError(f"--runtime: unknown runtime {text!r}; did you mean {find_closest_match(name, RUNTIMES)}?")
    if separator and not re.fullmatch(r"[0-9]+(\.[0-9]+){1,3}", version):
        raise UsageError(f"--runtime: {version!r} is not a version; write it as {name}==1.23.2")
    precisions = RUNTIMES[name].precisions
    if precision and precision not in precisions:
        valid_values = f"one of {', '.join(precisions)}" if precisions else "no precision"
        raise UsageError(f"--runtime: {name} takes {valid_values}, not {precision!r}")
    return RuntimeSpec(name, version or None, precision=precision or DEFAULT_PRECISION)


def select_entries(
    models: Sequence[str],
    suite: str | None,
    shapes: dict[str, tuple[int, ...]],
    values: dict[str, str],
    weights: Path | None,
) -> list[SuiteEntry]:
    """Return the suite's entries followed by `models`, with the other arguments as overrides.

    If the suite lists all of `models`, only those entries are returned.
    """
    entries = suites.load_suite(suite or DEFAULT_SUITE) if suite or not models else []
    entry_by_name = {entry.request.name or entry.request.source: entry for entry in entries}
    if models and all(model in entry_by_name for model in models):
        entries = [entry_by_name[model] for model in dict.fromkeys(models)]
    else:
        models = [model for text in models for model in list_directory_models(text)]
        entries += [SuiteEntry(ModelRequest(model)) for model in dict.fromkeys(models) if model not in entry_by_name]
    return [apply_overrides(entry, shapes, values, weights) for entry in entries]


def apply_overrides(
    entry: SuiteEntry, shapes: dict[str, tuple[int, ...]], values: dict[str, str], weights: Path | None
) -> SuiteEntry:
    request = entry.request
    return replace_request(
        entry, shapes=request.shapes | shapes, values=request.values | values, weights=weights or request.weights
    )


def replace_request(entry: SuiteEntry, **changes: object) -> SuiteEntry:
    return dataclasses.replace(entry, request=dataclasses.replace(entry.request, **changes))  # type: ignore[arg-type]


def build_cases(
    requests: Sequence[ModelRequest],
    context: Context,
    batches: Sequence[int | None] = (None,),
    threads: Sequence[int | None] = (None,),
    runtimes: Sequence[RuntimeSpec] = (RuntimeSpec(),),
) -> list[Case | FailedCase]:
    """Return one case per combination of the arguments, ordered by model. Uncached models are exported."""
    resolved = [
        tuned_directory.resolve_request(dataclasses.replace(request, batch=batch or request.batch))
        for request in requests
        for batch in batches
    ]
    log_message = context.progress.log_message
    for source in (request.source for request in requests):
        if is_zoo_name(source) and Path(source, tuned_directory.GRAPH_FILENAME).is_file():
            log_message(f"{source} is the zoo's model; write ./{source} for the directory of that name")
    if any(threads) and any(tuning for _, tuning in resolved):
        log_message("--threads does not apply to a tuned directory, which uses the threads in its settings.json")
    plain_requests = [request for request, _ in resolved]
    models = prepare.prepare_models(
        plain_requests, lambda text: context.progress.update_status("models", text), images.decode_image
    )
    for request, model in zip(plain_requests, models, strict=True):
        if isinstance(model, Model) and (estimate := describe_slow_default_batch(request, model)):
            log_message(estimate)
    return [
        _create_case(request, model, tuning, runtime, thread_count, context)
        for (request, tuning), model in zip(resolved, _disambiguate_names(models, plain_requests), strict=True)
        for runtime in _select_runtimes(model, tuning, runtimes)
        for thread_count in ([None] if tuning else threads)
    ]


def build_case(
    request: ModelRequest, context: Context, batch: int | None, threads: int | None, runtime: RuntimeSpec
) -> Case:
    """Return the case of a command that reads the ONNX graph. Raises ExportError if it cannot be prepared."""
    (case,) = build_cases([request], context, [batch], [threads], [runtime])
    if isinstance(case, FailedCase):
        raise ExportError(f"{case.name}: {case.reason}")
    if case.model.native_format:
        raise UsageError(
            f"{request.source} is not an ONNX model; `bench run`, `baseline`, `check` and `models` take it"
        )
    return case


def set_runtime(
    case: Case | FailedCase, request: ModelRequest, runtime: RuntimeSpec, context: Context
) -> Case | FailedCase:
    """Return `case`, which was built from `request`, with the model file that `runtime` loads."""
    if isinstance(case, FailedCase):
        return dataclasses.replace(case, runtime=runtime)
    request = dataclasses.replace(request, batch=case.model.batch)
    runtime = select_own_runtime(case.model, [runtime]) if case.model.native_format else runtime
    return _create_case(request, case.model, case.tuning, runtime, case.threads, context)


def _select_runtimes(
    model: Model | ExportError, tuning: TunedModel | None, runtimes: Sequence[RuntimeSpec]
) -> Sequence[RuntimeSpec]:
    """A native file or a tuned directory runs only on its own runtime, beside other models on any."""
    if isinstance(model, Model) and model.native_format:
        own_name = select_own_runtime(model).name
        return [select_own_runtime(model, [spec]) for spec in runtimes if spec.name == own_name] or [
            select_own_runtime(model)
        ]
    return (tuning and [spec for spec in runtimes if spec.description.supports_tuning]) or runtimes


def _disambiguate_names(
    models: Sequence[Model | ExportError], requests: Sequence[ModelRequest]
) -> list[Model | ExportError]:
    """Name a model by its source path if two sources have one short name, as a/model.onnx and b/model.onnx do."""
    sources_by_name: dict[str, set[str]] = {}
    for model, request in zip(models, requests, strict=True):
        if isinstance(model, Model) and request.name is None:
            sources_by_name.setdefault(model.name, set()).add(request.source)
    return [
        dataclasses.replace(model, name=_shorten_source(request.source, sources_by_name[model.name]))
        if isinstance(model, Model) and request.name is None and len(sources_by_name[model.name]) > 1
        else model
        for model, request in zip(models, requests, strict=True)
    ]


def _shorten_source(source: str, other_sources: Iterable[str]) -> str:
    """Names are stored in results files, so an absolute path keeps only the part that differs from `other_sources`."""
    if not os.path.isabs(source):
        return source
    return os.path.relpath(source, os.path.commonpath([Path(other).absolute().parent for other in other_sources]))


def _create_case(
    request: ModelRequest,
    model: Model | ExportError,
    tuning: TunedModel | None,
    runtime: RuntimeSpec,
    threads: int | None,
    context: Context,
) -> Case | FailedCase:
    if isinstance(model, ExportError):
        name = request.name or _shorten_source(request.source, [request.source])
        return FailedCase(name, request.batch, runtime, threads, str(model))
    if tuning and not runtime.description.supports_tuning:
        names = list_runtime_names(lambda description: description.supports_tuning)
        return FailedCase(model.name, model.batch, runtime, threads, f"a tuned directory runs only on {names}")
    try:
        return Case(model, runtime, threads, tuning, _convert_model(request, model, runtime, context))
    except ExportError as error:
        return FailedCase(model.name, model.batch, runtime, threads, str(error))


def _convert_model(request: ModelRequest, model: Model, runtime: RuntimeSpec, context: Context) -> RunnableFiles | None:
    """Return the model in the format that `runtime` loads, or None if that is derived from the ONNX file."""
    model_format = runtime.description.model_format
    if runtime.description.accepts_onnx_source:
        return None
    context.progress.update_status("models", f"converting {model.name} to {model_format.value}")
    file = export_torchscript(request)
    return RunnableFiles({file.path.name: file}, file.path.name)
