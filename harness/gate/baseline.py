"""Saves and loads a baseline directory. It contains the model files, so that a check can time them again."""

import dataclasses
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from devices.runtimes.catalog import DEFAULT_PRECISION, RUNTIMES, RuntimeSpec
from exporters.errors import ExportError, ModelError
from exporters.graph import onnx_file
from exporters.inputs.values import is_file
from exporters.model import HashedFile, ModelRequest
from harness.cases import suites, tuned_directory
from harness.cases.case import Case, FailedCase
from harness.cases.output_directory import OutputDirectory
from harness.cases.snapshot import Snapshot, copy_file
from harness.cases.suites import Budget, SuiteEntry
from harness.errors import UsageError
from harness.gate.baseline_schema import (
    BaselineBudget,
    BaselineManifest,
    BaselineModel,
    BaselineRequest,
    BaselineRuntime,
)
from harness.gate.paths import make_relative
from harness.run import rows
from reports.errors import ResultsError
from reports.results.versioned_file import load_versioned_file

MANIFEST_FILENAME = "baseline.json"
_GIT_ATTRIBUTES_PATH = "models/.gitattributes"


def is_baseline(path: Path) -> bool:
    return (path / MANIFEST_FILENAME).is_file()


def load_baseline(directory: Path) -> BaselineManifest:
    """Return the migrated manifest of `directory`. Raises UsageError if it is invalid or of a newer version."""
    path = directory / MANIFEST_FILENAME
    try:
        manifest = load_versioned_file(path, BaselineManifest, "baseline", "bench baseline")
    except ResultsError as error:
        raise UsageError(str(error)) from error
    if manifest.runtime.name not in RUNTIMES:
        raise UsageError(
            f"{path} names the unknown runtime {manifest.runtime.name!r}; upgrade edge-bench, or restore the file"
        )
    for model in manifest.models:
        _migrate_default_inputs(model, directory)
    return manifest


def _migrate_default_inputs(model: BaselineModel, directory: Path) -> None:
    """Add the snapshot's range for each input that controls timing, since version 1 may omit `--input` for it."""
    if "" in model.request.values:
        return
    with suppress(ModelError, OSError):  # a damaged model file is reported when the check loads it
        inputs = onnx_file.read_onnx_file(directory / model.plain.path, model.name).signature.inputs
        timing_input_names = {signature.name for signature in inputs if signature.controls_timing}
        ranges = {name: text for name, text in model.plain.ranges.items() if name in timing_input_names}
        model.request.values = ranges | model.request.values


def list_files(directory: Path) -> set[str]:
    """Return the relative paths of the files that `bench baseline` wrote in `directory`."""
    paths = {MANIFEST_FILENAME, _GIT_ATTRIBUTES_PATH}
    for model in load_baseline(directory).models:
        paths |= model.plain.list_files(directory)
        if model.tuned:
            paths |= {f"{model.tuned}/{name}" for name in tuned_directory.list_files(directory / model.tuned)}
    return paths


def get_suite_name(entry: SuiteEntry) -> str:
    """Return the name under which a suite lists `entry`."""
    return entry.request.name or entry.request.source


def to_suite_entry(model: BaselineModel) -> SuiteEntry:
    """Return the entry that rebuilds `model` from the checkout, with its stored threshold and budgets."""
    stored_request = model.request
    request = ModelRequest(
        stored_request.source,
        stored_request.name,
        stored_request.batch,
        stored_request.shapes,
        stored_request.values,
        Path(stored_request.weights) if stored_request.weights else None,
    )
    budgets = {device: Budget(**budget.model_dump()) for device, budget in model.budgets.items()}
    return SuiteEntry(request, model.threshold, budgets)


def to_runtime_spec(runtime: BaselineRuntime) -> RuntimeSpec:
    return RuntimeSpec(runtime.name, runtime.version, runtime.ceiling, runtime.precision)


def create_snapshot_request(model: BaselineModel, directory: Path) -> ModelRequest:
    """Return the request that loads the copy of `model` in the baseline `directory`."""
    request = model.plain.to_request(directory, model.name)
    return dataclasses.replace(request, source=str(directory / model.tuned)) if model.tuned else request


def has_stored_hashes(case: Case, model: BaselineModel) -> bool:
    """Return True if the files of `case` have the hashes that the manifest records for `model`."""
    return (case.model.sha256, case.tuning and case.tuning.sha256) == (model.plain.sha256, model.tuned_sha256)


def save_baseline(
    output_directory: OutputDirectory,
    entries: Sequence[SuiteEntry],
    cases: Sequence[Case | FailedCase],
    suite: str | None,
    batch: int | None,
) -> BaselineManifest:
    """Store `cases`, which were built from `entries`, and return the manifest.

    Nothing is stored if any case failed, since a baseline without that model could not detect its regressions.
    """
    suite_file = suite if suite and Path(suite).is_file() else None
    suite_names = {get_suite_name(entry) for entry in suites.load_suite(suite_file)} if suite_file else set()
    with output_directory.stage_files() as staging_directory:
        models: list[BaselineModel] = []
        for number, (entry, case) in enumerate(zip(entries, cases, strict=True), start=1):
            if isinstance(case, FailedCase):
                raise ExportError(f"no baseline was stored, since {case.name} failed: {case.reason}")
            relative_path = f"models/{number:02}-{re.sub(r'[^A-Za-z0-9.-]+', '_', case.model.name)[:60].rstrip('.')}"
            model = _store_model(entry, case, staging_directory, relative_path, get_suite_name(entry) in suite_names)
            if any(other_model.name == model.name for other_model in models):
                raise UsageError(f"two models are named {model.name}; assign distinct names in a suite file")
            models.append(model)
        # A native file selects its own runtime, so it must not decide the runtime of the other models.
        runtime = min(cases, key=lambda case: isinstance(case, Case) and bool(case.model.native_format)).runtime
        precision = runtime.precision if runtime.precision in runtime.description.precisions else DEFAULT_PRECISION
        manifest = BaselineManifest(
            commit=rows.get_git_commit(),
            suite_file=suite_file and make_relative(suite_file),
            whole_suite=sum(model.in_suite for model in models) == len(suite_names),
            batch=batch,
            threads=next((case.threads for case in cases if case.threads), None),
            runtime=BaselineRuntime(
                name=runtime.name, version=runtime.version, ceiling=runtime.max_version, precision=precision
            ),
            models=models,
        )
        (staging_directory / MANIFEST_FILENAME).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        # Git on Windows would otherwise convert line endings, which changes the hashes of the files.
        (staging_directory / _GIT_ATTRIBUTES_PATH).write_text("* -text\n")
    return manifest


def _store_model(
    entry: SuiteEntry, case: Case, staging_directory: Path, relative_path: str, in_suite: bool
) -> BaselineModel:
    """Copy the files of `case` to `relative_path` in `staging_directory`, and return its manifest record."""
    request, snapshot_path = entry.request, relative_path
    if case.tuning:
        tuning_manifest = HashedFile.from_path(Path(request.source, tuned_directory.MANIFEST_FILENAME))
        for filename, file in (case.tuning.files | {tuned_directory.MANIFEST_FILENAME: tuning_manifest}).items():
            copy_file(file, staging_directory / relative_path / filename)
        snapshot_path = f"{relative_path}/{tuned_directory.PLAIN_DIRECTORY_NAME}"
    name = f"{case.model.name} ({case.tuning.variant})" if case.tuning and not in_suite else case.model.name
    return BaselineModel(
        name=name,
        plain=Snapshot.from_model(case.model, staging_directory, snapshot_path),
        tuned=relative_path if case.tuning else None,
        tuned_sha256=case.tuning.sha256 if case.tuning else None,
        request=BaselineRequest(
            source=make_relative(request.source),
            name=get_suite_name(entry) if in_suite else name,
            batch=request.batch,
            shapes=request.shapes,
            values={key: make_relative(value) if is_file(value) else value for key, value in request.values.items()},
            weights=Path(make_relative(str(request.weights))).as_posix() if request.weights else None,
        ),
        in_suite=in_suite,
        threshold=entry.threshold,
        budgets={device: BaselineBudget(**vars(budget)) for device, budget in entry.budgets.items()},
    )
