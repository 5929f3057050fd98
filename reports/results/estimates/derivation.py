"""Fills the row keys that follow from the samples, both when a run is saved and when a file lacks them."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from reports.errors import ResultsError
from reports.results.comparability import get_machine_key
from reports.results.estimates.paired import TimeRatio, estimate_time_ratio, is_paired
from reports.results.health import get_valid_slices
from reports.results.percentiles import compute_percentile
from reports.results.records import Row

PERCENTILE_KEYS = {"call_ms_p50": 50, "call_ms_p95": 95, "call_ms_p99": 99}


def is_comparable(row: Row) -> bool:
    """Return True if the time of `row` may enter a ratio."""
    return row.status == "ok" and bool(row.ms_per_image) and not row.spoiled and row.stopped != "sustained"


def get_time(row: Row) -> float:
    return row.ms_per_image or 0.0


def derive_figures(rows: Sequence[Row], reference_model: str | None = None) -> list[Row]:
    """Return copies of `rows` with the derived keys. A row that was loaded without samples keeps its stored values."""
    derived_rows = []
    for row, reference in zip(rows, select_references(rows, reference_model), strict=True):
        ratio = _get_relative_time(row, reference) if reference else (None, None, None)
        relative_keys = dict(zip(("relative", "relative_low", "relative_high"), ratio, strict=True))
        derived_rows.append(row.model_copy(update=_derive_own_figures(row) | relative_keys))
    return derived_rows


def requires_samples(rows: Sequence[Row], reference_model: str | None = None) -> bool:
    """Return True if the stored keys of `rows` do not suffice for their ratios, or a row lacks the derived keys."""
    references = select_references(rows, reference_model)
    return (
        any(row.status == "ok" and row.process_count is None for row in rows)
        or any(
            reference and is_paired(row, reference) and not _has_stored_ratio(row, reference)
            for row, reference in zip(rows, references, strict=True)
        )
        or len({(row.comparison, row.runtime) for row in rows if row.comparison})
        > len({row.comparison for row in rows if row.comparison})
    )


def validate_reference(reference_model: str | None, model_names: Sequence[str]) -> None:
    if reference_model is not None and reference_model not in model_names:
        names = ", ".join(dict.fromkeys(model_names))
        raise ResultsError(f"--reference {reference_model} is not among the models. Choose one of: {names}.")


def select_references(rows: Sequence[Row], reference_model: str | None = None) -> list[Row | None]:
    """Return the row that each of `rows` is relative to, on the same device.

    That is the row of `reference_model` with the most similar settings. Without `reference_model`, it is the fastest
    row that has the same batch or was timed side by side, provided that the device has rows timed side by side.
    """
    indices_by_device: dict[object, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if is_comparable(row):
            indices_by_device[row.device, get_machine_key(row)].append(index)
    references: dict[int, Row] = {}
    for indices in indices_by_device.values():
        device_rows = [rows[index] for index in indices]
        comparisons = [row.comparison for row in device_rows if row.comparison]
        if reference_model is not None:
            if candidates := [row for row in device_rows if row.model == reference_model]:
                references |= {index: _select_closest_row(rows[index], candidates) for index in indices}
        elif len(set(comparisons)) < len(comparisons):
            slowest_first = sorted(device_rows, key=get_time, reverse=True)
            by_batch = {row.batch: row for row in slowest_first}
            by_comparison = {row.comparison: row for row in slowest_first if row.comparison}
            for index, row in zip(indices, device_rows, strict=True):
                references[index] = min(by_batch[row.batch], by_comparison.get(row.comparison or "", row), key=get_time)
    return [references.get(index) for index in range(len(rows))]


def _select_closest_row(row: Row, candidates: Sequence[Row]) -> Row:
    return min(
        candidates,
        key=lambda other: (
            other.batch != row.batch,
            other.threads != row.threads,
            other.runtime != row.runtime,
            other.variant != "plain",
            not is_paired(row, other),
            get_time(other),
        ),
    )


def _has_stored_ratio(row: Row, reference: Row) -> bool:
    return row.relative == get_time(row) / get_time(reference)


def _get_relative_time(row: Row, reference: Row) -> TimeRatio:
    if row is reference:
        return TimeRatio(1.0, 1.0, 1.0)
    if row.relative and not row.processes and is_paired(row, reference) and _has_stored_ratio(row, reference):
        return TimeRatio(row.relative, row.relative_low, row.relative_high)
    return estimate_time_ratio(row, reference)


def _derive_own_figures(row: Row) -> dict[str, float | None]:
    if row.status != "ok" or not row.ms_per_image:
        return {}
    figures: dict[str, float | None] = {"images_per_second": 1000 / row.ms_per_image}
    if slices := get_valid_slices(row.processes):
        best_seconds = min(statistics.median(time_slice.samples) for time_slice in slices)
        figures["ms_best"] = 1000 * best_seconds / (row.batch or 1)
        figures["process_count"] = sum(bool(process.valid_slices) for process in row.processes)
        if row.steady_call_count is None:  # no steady loop was run, so the slices are the only evidence
            calls_ms = sorted(1000 * sample for time_slice in slices for sample in time_slice.samples)
            figures |= {key: compute_percentile(calls_ms, percent) for key, percent in PERCENTILE_KEYS.items()}
    return figures
