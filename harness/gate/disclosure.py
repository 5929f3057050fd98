"""Adds to verdicts the budgets that were not checked and the limits that are looser than the baseline's."""

from collections.abc import Iterator, Mapping, Sequence

from harness.cases.suites import ANY_DEVICE, BUDGET_KEYS, SuiteEntry
from harness.gate.policy import ANY_MODEL, Policy
from harness.gate.rules import PAIRED_THRESHOLD
from reports.views.verdicts import Verdict


def add_limit_warnings(
    verdicts: Sequence[Verdict],
    policy: Policy,
    entries: Mapping[str, SuiteEntry],
    old_entries: Mapping[str, SuiteEntry],
) -> None:
    """Append warnings to `verdicts`. `entries` and `old_entries` are keyed by model name.

    The budgets of models that have no verdict are reported on the first verdict.
    """
    for verdict in verdicts:
        entry = entries.get(verdict.model)
        devices = {other_verdict.device for other_verdict in verdicts if other_verdict.model == verdict.model}
        for device, description in _list_budgets(entry):
            if device != ANY_DEVICE and device not in devices:
                verdict.warnings.append(f"{description} was not checked, since {device} is not in this check")
        if verdict.verdict == "failed":
            limits = policy.get_limits(verdict.model, entry, verdict.device, PAIRED_THRESHOLD)
            verdict.warnings += [
                f"budget {key}={value:g} was not checked" for key in BUDGET_KEYS if (value := getattr(limits, key))
            ]
        if entry and verdict.model in old_entries:
            verdict.warnings += _describe_looser_limits(verdict, policy, entry, old_entries[verdict.model])
    models = {verdict.model for verdict in verdicts}
    for verdict in verdicts[:1]:
        verdict.warnings += [
            f"{description} of model {name} was not checked, since that model is not in this check"
            for name, entry in entries.items()
            if name not in models
            for _, description in _list_budgets(entry)
        ]


def _list_budgets(entry: SuiteEntry | None) -> Iterator[tuple[str, str]]:
    for device, budget in entry.budgets.items() if entry else ():
        for key in BUDGET_KEYS:
            if value := getattr(budget, key):
                yield device, f"budget {key}={value:g}{_describe_device(device)}"


def _describe_device(device: str) -> str:
    return "" if device == ANY_DEVICE else f" for {device}"


def _describe_looser_limits(
    verdict: Verdict, policy: Policy, entry: SuiteEntry, old_entry: SuiteEntry
) -> Iterator[str]:
    old_threshold = 100 * (old_entry.threshold or policy.thresholds.get(ANY_MODEL, PAIRED_THRESHOLD))
    if verdict.threshold > old_threshold:
        yield f"threshold {verdict.threshold:g}% is looser than the baseline's {old_threshold:g}%"
    for device, budget in old_entry.budgets.items():
        limits = policy.get_limits(
            verdict.model, entry, verdict.device if device == ANY_DEVICE else device, PAIRED_THRESHOLD
        )
        for key in BUDGET_KEYS:
            old_value, value = getattr(budget, key), getattr(limits, key)
            if old_value and (value is None or value > old_value):
                value_text = "none" if value is None else f"{value:g}"
                yield f"budget {key}={value_text}{_describe_device(device)} is looser than the baseline's {old_value:g}"
