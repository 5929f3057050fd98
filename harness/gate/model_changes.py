"""Finds the models that were added, removed or renamed since a baseline, for `bench check --allow-changes`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.cases.case import Case, FailedCase
from harness.cases.suites import SuiteEntry
from harness.gate.baseline_schema import BaselineManifest, BaselineModel
from harness.gate.paths import make_relative
from reports.views.verdicts import Verdict


@dataclass(frozen=True)
class ModelChanges:
    added: Sequence[str] = ()
    removed: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)  # the new name by old name

    def apply_to_manifest(self, manifest: BaselineManifest) -> BaselineManifest:
        """Return a copy of `manifest` without the removed models, and with the new names."""
        manifest = manifest.model_copy(deep=True)
        manifest.models = [model for model in manifest.models if model.name not in self.removed]
        for model in manifest.models:
            if model.name in self.renamed:
                model.name = model.request.name = self.renamed[model.name]
        return manifest

    def annotate_verdicts(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Return `verdicts` with the changes noted, followed by a verdict per removed model and device."""
        old_names = {new_name: old_name for old_name, new_name in self.renamed.items()}
        for verdict in verdicts:
            if verdict.model in old_names:
                verdict.warnings.append(f"renamed from {old_names[verdict.model]}")
            elif verdict.model in self.added:  # it was compared with itself, which checks only its budgets
                verdict.old = None
                verdict.verdict = "added" if verdict.verdict == "unchanged" else verdict.verdict
                verdict.warnings.append("added since the baseline, so only its budgets apply")
        devices = dict.fromkeys(verdict.device for verdict in verdicts)
        removed_verdicts = [
            Verdict(model=name, device=device, verdict="removed", threshold=0)
            for name in self.removed
            for device in devices
        ]
        return [*verdicts, *removed_verdicts]


def find_changes(
    missing_models: Sequence[BaselineModel],
    new_entries: Mapping[str, SuiteEntry],
    new_cases: Mapping[str, Case | FailedCase],
) -> ModelChanges:
    """Pair each of `missing_models` with a new model: by file hash and source, else by hash, else by source."""

    def get_match_score(model: BaselineModel, name: str) -> tuple[bool, bool, bool]:
        case, request = new_cases[name], new_entries[name].request
        return (
            isinstance(case, Case) and case.model.sha256 == model.plain.sha256,
            Path(make_relative(request.source)) == Path(model.request.source),
            (request.batch, request.shapes) == (model.request.batch, model.request.shapes),
        )

    scores = {(model.name, name): get_match_score(model, name) for model in missing_models for name in new_entries}
    renamed: dict[str, str] = {}
    for (old_name, new_name), score in sorted(scores.items(), key=lambda item: item[1], reverse=True):
        if any(score[:2]) and old_name not in renamed and new_name not in renamed.values():
            renamed[old_name] = new_name
    added = [name for name in new_entries if name not in renamed.values()]
    return ModelChanges(added, [model.name for model in missing_models if model.name not in renamed], renamed)
