"""Statistics for `bench compare`: pure functions from rows to the records of reports.views.comparison."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from scipy import stats

from reports.results.comparability import WORKLOAD_KEYS, get_case_key
from reports.results.estimates.paired import MIN_PROCESS_COUNT, compute_unshared_drift
from reports.results.ratio import compute_ratio_interval
from reports.results.records import Row
from reports.views import formatting
from reports.views.comparison import (
    COST_NAMES,
    Comparison,
    CostMetric,
    CostPoint,
    DeviceRatio,
    EnergySeries,
    Frontier,
    FrontierPoint,
    LatencySeries,
    PowerLawFit,
    Reversal,
    RuntimeGroup,
    TimedCase,
)
from reports.views.notes import group_notes

MIN_FIT_POINTS = 3  # any two points lie on a line
MAX_LISTED_PAIRS = 30  # about one screen; the full zoo has hundreds of pairs
LOCAL_DEVICE = "pc"

T = TypeVar("T")


def compare_rows(rows: Sequence[Row], cost_metric: CostMetric = "flops", *, all_pairs: bool = False) -> Comparison:
    """Analyze latency against `cost_metric` and accuracy. If `all_pairs` is True, list every reversal."""
    devices = formatting.group_by_device(rows)
    timed_cases = []
    for device, device_rows in devices.items():
        timed_rows = [row for row in device_rows if not _get_exclusion_reason(row)]
        names = formatting.build_case_names(timed_rows)
        timed_cases += [
            TimedCase(device, name, row, row.ms_per_image or 0) for name, row in zip(names, timed_rows, strict=True)
        ]

    series: dict[str, list[LatencySeries]] = defaultdict(list)
    for group in _group_by(
        (case for case in timed_cases if getattr(case.row, cost_metric)),
        lambda case: (case.device, _describe_settings(case.row)),
    ):
        series[group[0].device].append(_build_series(group, cost_metric, all_pairs))

    def describe_exclusion(row: Row) -> list[str]:
        if reason := _get_exclusion_reason(row):
            return [f"Excluded, {reason}"]
        if not getattr(row, cost_metric):
            return [f"Excluded from latency against {COST_NAMES[cost_metric]}: the count is unknown or zero"]
        return ["Excluded from fits, pairs, ratios and frontiers: the time is spoiled"] if row.spoiled else []

    clean_cases = [case for case in timed_cases if not case.row.spoiled]
    return Comparison(
        cost_metric,
        devices,
        dict(series),
        _compute_device_ratios(clean_cases),
        _compute_frontiers(clean_cases),
        _collect_energy_series(timed_cases),
        {group[0].device: _group_runtimes(group) for group in _group_by(timed_cases, lambda case: case.device)},
        group_notes(devices, describe_exclusion),
    )


def _get_exclusion_reason(row: Row) -> str | None:
    """Return why `row` has no comparable time, or None if it has one."""
    if row.status == "failed" or not row.ms_per_image:
        return f"failed: {row.message or 'no time'}"
    return "timed under sustained load (see `bench trend`)" if row.stopped == "sustained" else None


def _group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _describe_settings(row: Row) -> str:
    variant = "" if row.variant == "plain" else f", {row.variant}"
    return f"{formatting.describe_runtime(row)}, batch {row.batch}, threads {row.threads}{variant}"


def _build_series(cases: list[TimedCase], cost_metric: CostMetric, all_pairs: bool) -> LatencySeries:
    points = []
    for case, name in zip(cases, formatting.build_case_names([case.row for case in cases]), strict=True):
        row = case.row
        gmacs = None if row.macs is None or row.spoiled else row.macs / case.ms / 1e6
        share_of_peak = gmacs / row.peak_gmacs if gmacs is not None and row.peak_gmacs else None
        points.append(CostPoint(name, row, getattr(row, cost_metric), case.ms, gmacs, share_of_peak))
    points.sort(key=lambda point: point.cost)
    clean_points = [point for point in points if not point.row.spoiled]
    return LatencySeries(
        _describe_settings(cases[0].row),
        points,
        _fit_power_law(clean_points),
        *_find_reversals(clean_points, all_pairs),
    )


def _fit_power_law(points: list[CostPoint]) -> PowerLawFit | None:
    costs, times = [float(point.cost) for point in points], [point.ms for point in points]
    if len(points) < MIN_FIT_POINTS or len(set(costs)) < 2 or len(set(times)) < 2:
        return None
    regression = stats.linregress(np.log(costs), np.log(times))
    if abs(regression.intercept) > 300:  # nearly equal costs give a slope whose powers overflow a float
        return None
    return PowerLawFit(
        count=len(points),
        spearman=float(stats.spearmanr(costs, times).statistic),
        scale=math.exp(regression.intercept),
        exponent=float(regression.slope),
        exponent_error=float(regression.stderr * stats.t.ppf(0.975, len(points) - 2)),
        r_squared=float(regression.rvalue**2),
    )


def _find_reversals(points: list[CostPoint], all_pairs: bool) -> tuple[list[Reversal], int]:
    """Return the pairs in which the lower-cost model is significantly slower, and their total count.

    `points` must be sorted by cost. The narrower, drift-corrected interval applies only between rows that were
    timed interleaved. An unknown bound is NaN, so every comparison with it is False.
    """
    rows = [point.row for point in points]
    ms, low, high, error = (
        np.array([getattr(row, name) for row in rows], dtype=float)
        for name in ("ms_per_image", "ms_low", "ms_high", "levelled_error")
    )
    comparison_ids = {name: index for index, name in enumerate({row.comparison for row in rows} - {None})}
    point_comparison_ids = np.array([comparison_ids.get(row.comparison) for row in rows], dtype=float) + 0 * error
    drift_corrected_high = ms * (1 + error)
    costs = np.array([point.cost for point in points], dtype=float)

    starts = np.searchsorted(costs, costs, side="right")
    # Bonferroni's correction: the chance of any false pair stays at that of a single one-sided comparison.
    significance = 0.025 / max(1, int((len(points) - starts).sum()))
    freedom = np.array([max(row.process_count or 0, MIN_PROCESS_COUNT) - 1 for row in rows])
    critical_values = stats.t.isf(significance, np.arange(freedom.max(initial=0) * 2 + 1))
    quantiles = stats.t.isf(0.025, freedom)
    paired_variance = (np.hypot(error, [compute_unshared_drift(row) for row in rows]) / quantiles) ** 2
    unpaired_variance = (np.log(high / low) / 2 / quantiles) ** 2

    all_reversals: list[Reversal] = []
    worst_reversals, reversal_count = [], 0
    for index, start in enumerate(starts):
        is_interleaved = point_comparison_ids[start:] == point_comparison_ids[index]
        is_faster = np.where(
            is_interleaved, drift_corrected_high[start:] < ms[index] * (1 - error[index]), high[start:] < low[index]
        )
        own = np.where(is_interleaved, paired_variance[index], unpaired_variance[index])
        other = np.where(is_interleaved, paired_variance[start:], unpaired_variance[start:])
        with np.errstate(invalid="ignore"):  # Welch's degrees of freedom; NaN for a row without an interval
            pair_freedom = (own + other) ** 2 / (own**2 / freedom[index] + other**2 / freedom[start:])
        pair_critical_values = critical_values[np.nan_to_num(pair_freedom + 1e-9, nan=1).astype(int)]
        is_faster &= np.log(ms[index] / ms[start:]) > pair_critical_values * np.sqrt(own + other)
        faster_indices = start + np.flatnonzero(is_faster)
        reversal_count += len(faster_indices)
        if len(faster_indices):
            worst_reversals.append(Reversal(points[index], points[faster_indices[ms[faster_indices].argmin()]]))
        if all_pairs or reversal_count <= MAX_LISTED_PAIRS:
            all_reversals += [Reversal(points[index], points[faster_index]) for faster_index in faster_indices]
    listed_reversals = all_reversals if len(all_reversals) == reversal_count else worst_reversals
    return sorted(listed_reversals, key=lambda pair: pair.faster.ms / pair.slower.ms), reversal_count


def _compute_device_ratios(cases: list[TimedCase]) -> list[DeviceRatio]:
    """Compare each device with LOCAL_DEVICE or, if that has no row, with the fastest device for the model."""
    ratios = []
    for group in _group_by(cases, lambda case: get_case_key(case.row, WORKLOAD_KEYS)):
        reference = min(group, key=lambda case: (case.row.device != LOCAL_DEVICE, case.ms)).device
        reference_cases = [case for case in group if case.device == reference]
        for case in group:
            if case.device != reference:
                ratios.append(_compute_device_ratio(case, reference_cases))
    return ratios


def _compute_device_ratio(case: TimedCase, reference_cases: list[TimedCase]) -> DeviceRatio:
    """Divide the time of `case` by that of the closest of `reference_cases`: same runtime first, then threads."""
    row = case.row
    reference_case = min(
        reference_cases,
        key=lambda candidate: (
            formatting.describe_runtime(candidate.row) != formatting.describe_runtime(row),
            candidate.row.threads != row.threads,
            candidate.ms,
        ),
    )
    reference_row = reference_case.row
    runtime, reference_runtime = formatting.describe_runtime(row), formatting.describe_runtime(reference_row)
    name_suffix = "" if runtime == reference_runtime else f" ({runtime} / {reference_runtime})"
    return DeviceRatio(
        case.name + name_suffix,
        case.device,
        reference_case.device,
        (row, reference_row),
        case.ms / reference_case.ms,
        compute_ratio_interval(row, reference_row),
    )


def _compute_frontiers(cases: list[TimedCase]) -> list[Frontier]:
    cases_with_accuracy = (case for case in cases if formatting.get_accuracy(case.row) is not None)
    frontiers = []
    for group in _group_by(cases_with_accuracy, lambda case: (case.device, case.row.accuracy_data, case.row.batch)):
        points, best_point = [], (-math.inf, 0.0)
        group.sort(key=lambda case: (case.ms, -(case.row.accuracy or 0)))
        for case, name in zip(group, formatting.build_case_names([case.row for case in group]), strict=True):
            accuracy = case.row.accuracy or 0
            if accuracy > best_point[0]:
                best_point = accuracy, case.ms
            points.append(
                FrontierPoint(name, case.row, case.ms, accuracy, is_optimal=best_point == (accuracy, case.ms))
            )
        device, row = group[0].device, group[0].row
        title = f"Accuracy against latency on {device}: {row.accuracy_data or 'unknown data'}, batch {row.batch}"
        frontiers.append(Frontier(title, points))
    return frontiers


def _collect_energy_series(cases: list[TimedCase]) -> list[EnergySeries]:
    groups = _group_by(
        (case for case in cases if case.row.mj_per_image), lambda case: (case.device, case.row.power_source)
    )
    return [
        EnergySeries(
            group[0].device, group[0].row.power_source or formatting.UNKNOWN, sorted(group, key=lambda case: case.ms)
        )
        for group in groups
    ]


def _group_runtimes(cases: list[TimedCase]) -> list[RuntimeGroup]:
    """Group one device's `cases` that have the same model, variant, inputs, batch and threads."""
    groups = _group_by(
        cases, lambda case: (case.row.model, case.row.variant, case.row.inputs, case.row.batch, case.row.threads)
    )
    group_names = formatting.build_case_names(
        [group[0].row.model_copy(update={"runtime": "", "runtime_version": None}) for group in groups]
    )
    runtime_groups = []
    for group_name, group in zip(group_names, groups, strict=True):
        group.sort(key=lambda case: case.ms)
        names = formatting.build_case_names(
            [
                case.row.model_copy(update={"model": case.row.runtime, "runtime": "", "variant": "plain"})
                for case in group
            ]
        )
        renamed_cases = [replace(case, name=name) for case, name in zip(group, names, strict=True)]
        runtime_groups.append(RuntimeGroup(group_name, renamed_cases))
    return runtime_groups
