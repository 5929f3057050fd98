"""Compares two results files. Only this mode can detect the effect of an OS or firmware change."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.cases.suites import SuiteEntry
from harness.errors import UsageError
from harness.gate import figure_budgets, rules
from harness.gate.policy import Policy
from harness.gate.rules import Limits
from harness.measurement.stats import Estimate
from reports.results import comparability, store
from reports.results.merge import select_latest_rows
from reports.results.ratio import compute_ratio_interval
from reports.results.records import Row
from reports.views.verdicts import ModelMeasurement, Verdict


def check_results_files(
    old_path: Path, new_path: Path, policy: Policy, entries: Mapping[str, SuiteEntry]
) -> list[Verdict]:
    """Return one verdict per case in either file. `entries` holds the suite's limits by model name."""
    old_rows, new_rows = (_load_rows(path) for path in (old_path, new_path))
    if entries and not any(row.model in entries for row in (*old_rows, *new_rows)):
        raise UsageError(f"--suite lists no model of {new_path}; use the suite that was measured, or omit --suite")
    policy.validate_model_names({row.model for row in old_rows})

    def get_limits(row: Row) -> Limits:
        return policy.get_limits(row.model, entries.get(row.model), row.device, rules.RESULTS_FILE_THRESHOLD)

    def create_missing_verdict(row: Row, path: Path) -> Verdict:
        return rules.create_failed_verdict(row.model, row.device, get_limits(row), f"the case is missing from {path}")

    verdicts, unmatched_rows = [], list(new_rows)
    for old_row in old_rows:
        new_row = _find_matching_row(old_row, unmatched_rows, old_path, new_path)
        if new_row is None:
            verdicts.append(create_missing_verdict(old_row, new_path))
        else:
            unmatched_rows.remove(new_row)
            verdicts.append(_compare_rows(old_row, new_row, get_limits(old_row)))
    return verdicts + [create_missing_verdict(row, old_path) for row in unmatched_rows]


def _load_rows(path: Path) -> list[Row]:
    runs, _ = store.load_runs([path], include_samples=False)
    return select_latest_rows([row for run in runs for row in run.rows])


def _find_matching_row(old: Row, new_rows: Sequence[Row], old_path: Path, new_path: Path) -> Row | None:
    """Return the most similar of `new_rows` with the model, variant and runtime of `old`.

    Raises UsageError if both rows succeeded but their times are not comparable.
    """
    candidates = [row for row in new_rows if comparability.is_same_case(old, row, ("model", "variant", "runtime"))]
    if not candidates:
        return None
    keys = (*comparability.ENVIRONMENT_KEYS, *comparability.COMPARABLE_KEYS)

    def compute_distance(row: Row) -> tuple[int, bool]:
        return len(comparability.find_differences(old, row, keys)), row.runtime_version != old.runtime_version

    new = min(candidates, key=compute_distance)
    if old.status == new.status == "ok" and (differences := comparability.find_differences(old, new, keys)):
        raise UsageError(comparability.describe_differences(old.model, differences, old_path, new_path))
    return new


def _compare_rows(old: Row, new: Row, limits: Limits) -> Verdict:
    for role, row in (("old", old), ("new", new)):
        if row.status == "failed" or row.ms_per_image is None or row.memory_mb is None:
            reason = f"{role}: {row.message or 'the row has no time or memory measurement'}"
            return rules.create_failed_verdict(old.model, old.device, limits, reason)
    assert old.ms_per_image is not None and new.ms_per_image is not None
    assert old.memory_mb is not None and new.memory_mb is not None
    ms_per_image = Estimate(new.ms_per_image, new.ms_low, new.ms_high)
    ratio = Estimate(new.ms_per_image / old.ms_per_image, *(compute_ratio_interval(new, old) or (None, None)))
    time_findings = rules.evaluate_faults(old.spoiled + new.spoiled, limits.ms_per_image) or [
        *rules.evaluate_slowdown(ratio, limits.threshold),
        *rules.evaluate_time_budget(ms_per_image, limits.ms_per_image),
    ]
    memory_findings = rules.evaluate_memory(old.memory_mb, new.memory_mb, limits.memory_mb)
    verdict = Verdict(
        model=new.model,
        device=new.device,
        verdict="pass",
        threshold=100 * limits.threshold,
        warnings=_describe_changes(old, new),
        emulated=bool(new.machine and new.machine.emulated),
        old=_to_measurement(old),
        new=_to_measurement(new),
    )
    return rules.apply_findings(
        verdict, time_findings + memory_findings + figure_budgets.evaluate_row(new, limits), ratio
    )


def _describe_changes(old: Row, new: Row) -> list[str]:
    """Return a warning for each change of the CPU clock, the OS or the model file."""
    warnings = []
    if old.health.clock_mhz != new.health.clock_mhz:
        warnings.append(f"the clock in MHz changed from {old.health.clock_mhz} to {new.health.clock_mhz}")
    if old.machine and new.machine and old.machine.os != new.machine.os:
        warnings.append(f"the OS changed from {old.machine.os} to {new.machine.os}")
    if old.model_hash != new.model_hash:
        warnings.append("the model's hash changed")
    return warnings


def _to_measurement(row: Row) -> ModelMeasurement:
    shared_fields = {key: getattr(row, key) for key in ModelMeasurement.model_fields if key != "runtime"}
    return ModelMeasurement(runtime=f"{row.runtime} {row.runtime_version}", **shared_fields)
