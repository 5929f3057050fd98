"""Selects the suite entries that `bench check` builds, from its arguments, a suite file and a baseline."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from exporters import sources
from exporters.model import ModelRequest
from harness.cases import selection, suites
from harness.cases.suites import SuiteEntry
from harness.errors import UsageError
from harness.gate import baseline
from harness.gate.baseline_schema import BaselineManifest
from harness.gate.paths import require_in_checkout


def select_model_entries(old: str, new: str, suite_entries: Sequence[SuiteEntry]) -> tuple[SuiteEntry, SuiteEntry]:
    """Return the entries of the models `old` and `new`. A model not in `suite_entries` uses the other's options."""
    old_entry, new_entry = (_find_entry(model, suite_entries) for model in (old, new))
    listed_entry = new_entry or old_entry
    if suite_entries and not listed_entry:
        raise UsageError(f"--suite lists neither {old} nor {new}; specify a model that it lists, or omit --suite")

    def create_entry(model: str) -> SuiteEntry:
        if listed_entry is None:
            return SuiteEntry(ModelRequest(model))
        return selection.replace_request(listed_entry, source=model, name=None, weights=None)

    return old_entry or create_entry(old), new_entry or create_entry(new)


def load_entries_by_name(suite: str) -> dict[str, SuiteEntry]:
    return {baseline.get_suite_name(entry): entry for entry in suites.load_suite(suite)}


def get_stored_entries(manifest: BaselineManifest) -> dict[str, SuiteEntry]:
    return {model.name: baseline.to_suite_entry(model) for model in manifest.models}


def load_current_entries(manifest: BaselineManifest, new: str | None, suite: str | None) -> dict[str, SuiteEntry]:
    """Return the entries to compare with `manifest`, keyed by its model names.

    `new` is a model, a suite file, another baseline, or None to rebuild the stored requests. The result omits models
    that were removed from the suite, and includes models that were added to it.
    """
    stored_entries = get_stored_entries(manifest)
    is_suite_file = new is not None and Path(new).suffix.lower() in (".yaml", ".yml")
    if new and suite and (is_suite_file or baseline.is_baseline(Path(new))):
        raise UsageError(f"{new} has its own thresholds and budgets; omit --suite")
    if new and baseline.is_baseline(Path(new)):
        return _load_snapshot_entries(Path(new))
    if is_suite_file:
        new, suite = None, new
    if new:
        if len(stored_entries) > 1:
            raise UsageError(
                f"the baseline has {len(stored_entries)} models, so NEW must be a suite file or another baseline"
            )
        return {
            name: selection.replace_request(
                _load_suite_entry(suite, entry, new) if suite else entry, source=new, weights=None
            )
            for name, entry in stored_entries.items()
        }
    if suite or manifest.suite_file:
        return _merge_suite_entries(manifest, suite)
    return {name: _require_portable_paths(entry) for name, entry in stored_entries.items()}


def _load_snapshot_entries(directory: Path) -> dict[str, SuiteEntry]:
    """Return the entries that load the model files stored in the baseline `directory`."""
    return {
        model.name: dataclasses.replace(
            baseline.to_suite_entry(model), request=baseline.create_snapshot_request(model, directory)
        )
        for model in baseline.load_baseline(directory).models
    }


def _merge_suite_entries(manifest: BaselineManifest, suite: str | None) -> dict[str, SuiteEntry]:
    """Return the entries of `suite`, or else of the manifest's suite file, merged with the stored requests."""
    if not suite:
        require_in_checkout(manifest.suite_file)
    unmatched_entries = load_entries_by_name(suite or str(manifest.suite_file))
    entries = {}
    for model in manifest.models:
        stored_entry = baseline.to_suite_entry(model)
        if entry := unmatched_entries.pop(str(model.request.name), None):
            if not entry.request.weights:
                require_in_checkout(stored_entry.request.weights)
                entry = selection.replace_request(entry, weights=stored_entry.request.weights)
            entries[model.name] = _inherit_input_options(entry, stored_entry.request)
        elif not model.in_suite and not suite:
            entries[model.name] = _require_portable_paths(stored_entry)
    return entries | (unmatched_entries if suite or manifest.whole_suite else {})


def _load_suite_entry(suite: str, stored_entry: SuiteEntry, new: str) -> SuiteEntry:
    """Return the entry of `suite` for the model `new`, or else for the name of `stored_entry`."""
    entries, name = suites.load_suite(suite), baseline.get_suite_name(stored_entry)
    entry = _find_entry(new, entries) or next((entry for entry in entries if entry.request.name == name), None)
    if entry is None:
        raise UsageError(f"--suite lists neither {name} nor {new}; add either to the suite, or omit --suite")
    return _inherit_input_options(entry, stored_entry.request)


def _inherit_input_options(entry: SuiteEntry, stored_request: ModelRequest) -> SuiteEntry:
    """Return `entry` with the --shape and --input options of `stored_request` for inputs that it does not set."""
    return selection.replace_request(
        entry, shapes=stored_request.shapes | entry.request.shapes, values=stored_request.values | entry.request.values
    )


def _require_portable_paths(entry: SuiteEntry) -> SuiteEntry:
    require_in_checkout(entry.request.source)
    require_in_checkout(entry.request.weights)
    return entry


def _find_entry(model: str, entries: Sequence[SuiteEntry]) -> SuiteEntry | None:
    """Return the entry whose name, or else whose source, is `model`."""
    matches = [entry for entry in entries if baseline.get_suite_name(entry) == model] or [
        entry for entry in entries if _resolve_source(entry.request.source) == _resolve_source(model)
    ]
    if len(matches) > 1:
        names = ", ".join(map(baseline.get_suite_name, matches))
        raise UsageError(f"--suite lists {model} more than once; use one of the names {names}")
    return matches[0] if matches else None


def _resolve_source(text: str) -> sources.Source:
    source = sources.locate_source(text)
    if isinstance(source, sources.FunctionSource | sources.ProgramSource):
        return dataclasses.replace(source, path=source.path.resolve())
    return source.resolve() if isinstance(source, Path) else source
