"""Builds the old and the new case of each model that `bench check` compares."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from devices.runtimes.catalog import RuntimeSpec
from exporters import sources
from exporters.errors import ModelError
from exporters.graph import onnx_file
from exporters.model import ModelRequest
from harness.cases import selection
from harness.cases.case import Case, FailedCase
from harness.cases.suites import SuiteEntry
from harness.context import Context
from harness.errors import UsageError
from harness.gate import baseline
from harness.gate.baseline_schema import BaselineManifest, BaselineModel
from harness.gate.live_check import CasePair
from harness.gate.policy import combine_budgets


@dataclass(frozen=True)
class RunSettings:
    """The settings of the old or the new cases. None selects the default."""

    batch: int | None
    threads: int | None
    runtime: RuntimeSpec

    def build_cases(self, requests: Sequence[ModelRequest], context: Context) -> list[Case | FailedCase]:
        return selection.build_cases(requests, context, [self.batch], [self.threads], [self.runtime])


def build_model_pair(
    old_entry: SuiteEntry, new_entry: SuiteEntry, old_runtime: RuntimeSpec, settings: RunSettings, context: Context
) -> CasePair:
    """Build both entries with `settings`, except that `old_entry` uses `old_runtime`."""
    # The requests are built together, so that an input option needs to match only one of the models.
    requests = [old_entry.request, new_entry.request]
    shared_settings = dataclasses.replace(settings, runtime=RuntimeSpec())
    cases = shared_settings.build_cases(requests, context)
    if len(batches := {case.model.batch for case in cases if isinstance(case, Case)}) > 1:  # a file has a static batch
        cases = dataclasses.replace(shared_settings, batch=min(batches)).build_cases(requests, context)
    old_case = selection.set_runtime(cases[0], old_entry.request, old_runtime, context)
    new_case = selection.set_runtime(cases[1], new_entry.request, settings.runtime, context)
    names = (case.name if isinstance(case, FailedCase) else case.model.name for case in cases)
    budgets = {
        device: combine_budgets([entry.budgets[device] for entry in (old_entry, new_entry) if device in entry.budgets])
        for device in old_entry.budgets | new_entry.budgets
    }
    combined_entry = SuiteEntry(new_entry.request, new_entry.threshold or old_entry.threshold, budgets)
    return _create_pair(" -> ".join(dict.fromkeys(names)), combined_entry, old_case, new_case)


def build_baseline_pairs(
    directory: Path,
    manifest: BaselineManifest,
    current_entries: Mapping[str, SuiteEntry],
    new_settings: RunSettings,
    context: Context,
) -> list[CasePair]:
    """Return a pair for each model in `manifest` or `current_entries`. A model missing from either has no cases."""
    missing_reasons = {
        model.name: reason
        for model in manifest.models
        if (reason := _describe_missing_model(current_entries.get(model.name), directory))
    }
    models = [model for model in manifest.models if model.name not in missing_reasons]
    old_settings = RunSettings(None, manifest.threads, baseline.to_runtime_spec(manifest.runtime))
    snapshot_requests = {model.name: baseline.create_snapshot_request(model, directory) for model in models}
    for model, case in zip(models, old_settings.build_cases(list(snapshot_requests.values()), context), strict=True):
        _verify_hashes(model, case, directory)
    # Time per image decreases as the batch size grows, so both cases always use the same batch size.
    batches = {
        model.name: new_settings.batch or current_entries[model.name].request.batch or model.plain.batch
        for model in models
    }
    old_cases = old_settings.build_cases(
        [dataclasses.replace(snapshot_requests[name], batch=batch) for name, batch in batches.items()], context
    )
    new_cases = new_settings.build_cases(
        [dataclasses.replace(current_entries[name].request, batch=batch) for name, batch in batches.items()], context
    )
    cases = dict(zip(batches, zip(old_cases, new_cases, strict=True), strict=True))
    no_baseline_reason = (
        f"the model has no baseline in {directory}; store it with `bench baseline --force`, or add --allow-changes"
    )
    return [
        _create_pair(name, current_entries[name], *cases[name])
        if name in cases
        else CasePair(name, current_entries.get(name), missing_reasons.get(name, no_baseline_reason))
        for name in dict.fromkeys([*(model.name for model in manifest.models), *current_entries])
    ]


def _describe_missing_model(entry: SuiteEntry | None, directory: Path) -> str | None:
    """Return the failure reason if `entry` is None or its files are unreadable, and None otherwise."""
    remedy = "if the removal is intended, run `bench baseline --force`"
    if entry is None:
        return f"the model is in {directory} but missing from the current models; {remedy}, or add --allow-changes"
    try:
        source = sources.locate_source(entry.request.source)
        if isinstance(source, Path) and not sources.find_native_file(source):
            path = source / onnx_file.MODEL_FILENAME if source.is_dir() else source
            onnx_file.read_onnx_file(path, str(path))
        elif entry.request.weights:
            sources.require_weights(entry.request.weights)
    except ModelError as error:
        return f"the current model is missing or unreadable ({error}); {remedy}"
    return None


def _verify_hashes(model: BaselineModel, case: Case | FailedCase, directory: Path) -> None:
    if isinstance(case, Case) and not baseline.has_stored_hashes(case, model):
        raise UsageError(
            f"{model.name} in {directory} has changed since it was stored; restore it, or store a new baseline"
        )


def _create_pair(name: str, entry: SuiteEntry, old_case: Case | FailedCase, new_case: Case | FailedCase) -> CasePair:
    if isinstance(old_case, FailedCase):
        return CasePair(name, entry, f"old: {old_case.reason}")
    if isinstance(new_case, FailedCase):
        return CasePair(name, entry, f"new: {new_case.reason}")
    return CasePair(name, entry, (old_case, new_case))
