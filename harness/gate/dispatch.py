"""The entry point of `bench check`. It compares two results files, a baseline with the current build, or two models."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from devices.inventory import LOCAL_DEVICE_NAME, Inventory
from devices.runtimes.catalog import RuntimeSpec
from harness.cases import selection, suites
from harness.cases.case import Case
from harness.cases.suites import SuiteEntry
from harness.context import Context
from harness.errors import UsageError
from harness.gate import baseline, case_matching, entry_selection, live_check, results_check
from harness.gate.baseline_schema import BaselineManifest
from harness.gate.case_matching import RunSettings
from harness.gate.disclosure import add_limit_warnings
from harness.gate.live_check import CasePair
from harness.gate.model_changes import ModelChanges, find_changes
from harness.gate.policy import Policy, validate_budget_devices
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from reports.views.verdicts import Verdict


@dataclass(frozen=True)
class MeasurementOptions:
    """The options that apply only when models are timed. None or an empty collection selects the default."""

    device_names: Sequence[str] = ()
    batch: int | None = None
    threads: int | None = None
    runtime: RuntimeSpec | None = None
    old_runtime: RuntimeSpec | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    weights: Path | None = None

    def apply_overrides(self, entry: SuiteEntry) -> SuiteEntry:
        return selection.apply_overrides(entry, self.shapes, self.values, self.weights)


@dataclass(frozen=True)
class CheckRequest:
    old: str  # a model, a baseline directory or a results file
    new: str | None = None  # the same kinds, or a suite file if `old` is a baseline; None rebuilds the baseline
    suite: str | None = None
    policy: Policy = field(default_factory=Policy)
    options: MeasurementOptions = field(default_factory=MeasurementOptions)
    allow_changes: bool = False  # models may have been added, removed or renamed since the baseline
    results_path: Path | None = None  # a new results file for the new models


@dataclass(frozen=True)
class _CheckPlan:
    pairs: list[CasePair]
    old_entries: dict[str, SuiteEntry]  # by model name, to detect limits that were loosened
    skipped_entries: dict[str, SuiteEntry] = field(default_factory=dict)  # in the suite, but not compared
    changes: ModelChanges = field(default_factory=ModelChanges)


def run_check(request: CheckRequest, inventory: Inventory, context: Context) -> list[Verdict]:
    """Return one verdict per model and device. Raises UsageError if the fields of `request` conflict."""
    if request.allow_changes and not baseline.is_baseline(Path(request.old)):
        raise UsageError(f"--allow-changes needs a baseline as OLD, but {request.old} contains none")
    if _is_results_path(request.old) or _is_results_path(request.new):
        return _check_results(request, inventory)
    devices = inventory.select_devices(request.options.device_names or [LOCAL_DEVICE_NAME])
    plan_check = _plan_baseline_check if baseline.is_baseline(Path(request.old)) else _plan_model_check
    plan = plan_check(request, context)
    entries = {pair.name: pair.entry for pair in plan.pairs if pair.entry}
    request.policy.validate_model_names([*(pair.name for pair in plan.pairs), *plan.changes.removed])
    validate_budget_devices(entries.values(), inventory.devices)
    verdicts = live_check.check_pairs(plan.pairs, devices, request.policy, context)
    add_limit_warnings(verdicts, request.policy, plan.skipped_entries | entries, plan.old_entries)
    new_cases = [pair.cases[1] for pair in plan.pairs if not isinstance(pair.cases, str)]
    if request.results_path and new_cases:
        measure_cases(new_cases, devices, context, open_journal(request.results_path, ["check"], False, False))
        context.progress.log_message(f"saved {request.results_path}")
    return plan.changes.annotate_verdicts(verdicts)


def _is_results_path(argument: str | None) -> bool:
    return argument is not None and argument.lower().endswith(".json")


def _check_results(request: CheckRequest, inventory: Inventory) -> list[Verdict]:
    if not (request.new and _is_results_path(request.old) and _is_results_path(request.new)):
        raise UsageError("a results file can only be compared with another: bench check OLD.json NEW.json")
    if any(vars(request.options).values()) or request.results_path:
        raise UsageError(
            "results files are not measured again; "
            "omit --device, --batch, --threads, --runtime, --old-runtime, --shape, --input, --weights and --save"
        )
    entries = entry_selection.load_entries_by_name(request.suite) if request.suite else {}
    verdicts = results_check.check_results_files(Path(request.old), Path(request.new), request.policy, entries)
    validate_budget_devices(entries.values(), {*inventory.devices, *(verdict.device for verdict in verdicts)})
    add_limit_warnings(verdicts, request.policy, entries, {})
    return verdicts


def _plan_baseline_check(request: CheckRequest, context: Context) -> _CheckPlan:
    options, directory = request.options, Path(request.old)
    if options.old_runtime:
        raise UsageError("a baseline uses the runtime that it was stored with; omit --old-runtime")
    manifest = baseline.load_baseline(directory)
    settings = _select_new_settings(manifest, request.new, options)

    def load_current_entries(manifest: BaselineManifest) -> dict[str, SuiteEntry]:
        entries = entry_selection.load_current_entries(manifest, request.new, request.suite)
        return {name: options.apply_overrides(entry) for name, entry in entries.items()}

    changes, added_pairs = ModelChanges(), {}
    if request.allow_changes:
        # A baseline of part of a suite ignores the other models, but one of them may be a stored model's new name.
        entries = load_current_entries(manifest.model_copy(update={"whole_suite": True}))
        stored_names = {model.name for model in manifest.models}
        new_entries = {name: entry for name, entry in entries.items() if name not in stored_names}
        built_cases = settings.build_cases([entry.request for entry in new_entries.values()], context)
        new_cases = dict(zip(new_entries, built_cases, strict=True))
        for name, case in new_cases.items():
            pair_cases = (case, case) if isinstance(case, Case) else f"new: {case.reason}"
            added_pairs[name] = CasePair(name, new_entries[name], pair_cases)
        if request.new and baseline.is_baseline(Path(request.new)):  # match the original sources, not the snapshots
            original_entries = entry_selection.get_stored_entries(baseline.load_baseline(Path(request.new)))
            new_entries = {name: original_entries[name] for name in new_entries}
        changes = find_changes(
            [model for model in manifest.models if model.name not in entries], new_entries, new_cases
        )
        manifest = changes.apply_to_manifest(manifest)
    pairs = case_matching.build_baseline_pairs(directory, manifest, load_current_entries(manifest), settings, context)
    pairs = [added_pairs[pair.name] if pair.name in changes.added else pair for pair in pairs]
    return _CheckPlan(pairs, entry_selection.get_stored_entries(manifest), changes=changes)


def _select_new_settings(manifest: BaselineManifest, new: str | None, options: MeasurementOptions) -> RunSettings:
    """Return `options` with defaults from the baseline `new`, or else from `manifest` without its runtime version."""
    if new and baseline.is_baseline(Path(new)):
        new_manifest = baseline.load_baseline(Path(new))
        runtime = baseline.to_runtime_spec(new_manifest.runtime)
        return RunSettings(options.batch, options.threads or new_manifest.threads, options.runtime or runtime)
    runtime = dataclasses.replace(baseline.to_runtime_spec(manifest.runtime), version=None, ceiling=None)
    return RunSettings(options.batch or manifest.batch, options.threads or manifest.threads, options.runtime or runtime)


def _plan_model_check(request: CheckRequest, context: Context) -> _CheckPlan:
    options = request.options
    if not (request.new or options.old_runtime):
        raise UsageError(f"{request.old} contains no baseline; store it with `bench baseline`, or specify a NEW model")
    suite_entries = suites.load_suite(request.suite) if request.suite else []
    selected_entries = entry_selection.select_model_entries(request.old, request.new or request.old, suite_entries)
    old_entry, new_entry = map(options.apply_overrides, selected_entries)
    settings = RunSettings(options.batch, options.threads, options.runtime or RuntimeSpec(origin="default"))
    old_runtime = options.old_runtime or settings.runtime
    pair = case_matching.build_model_pair(old_entry, new_entry, old_runtime, settings, context)
    skipped_entries = {
        baseline.get_suite_name(entry): entry for entry in suite_entries if entry not in selected_entries
    }
    return _CheckPlan([pair], {pair.name: old_entry} if old_entry.threshold else {}, skipped_entries)
