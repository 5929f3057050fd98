"""The statistics of timing, as pure functions.

The process is the unit of evidence: each has its own bias, so more calls in one process add little information.
Times are handled as logarithms, since drift and the variation between processes are multiplicative.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reports.results.estimates.paired import DRIFT_SECONDS as DRIFT_SECONDS
from reports.results.estimates.paired import MIN_PROCESS_COUNT as MIN_PROCESS_COUNT
from reports.results.estimates.paired import Series
from reports.results.estimates.student_t import compute_t_quantile

Floats = NDArray[np.float64]

POLISH_PASSES = 4
MAD_TO_SD = 1.4826
MAX_CORRELATION = 0.8  # between successive processes; a short series cannot support a higher estimate


@dataclass(frozen=True)
class Estimate:
    """A value with its confidence interval, which is None if there are too few samples."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def error(self) -> float:
        """Half the interval's width, relative to the value."""
        return math.inf if self.low is None or self.high is None else (self.high - self.low) / (2 * self.value)

    def scale_by(self, factor: float) -> "Estimate":
        low, high = (None if bound is None else bound * factor for bound in (self.low, self.high))
        return Estimate(self.value * factor, low, high)


@dataclass(frozen=True)
class Summary:
    seconds: Estimate  # of one call; the 95% interval includes the drift between rounds
    drift_corrected_error: float | None  # relative 95% half-width without that drift


def summarize_series(cases: Sequence[Series], span_seconds: float = 0.0) -> list[Summary]:
    """Estimate the call time of `cases`, which were timed in shared rounds over `span_seconds`."""
    rounds = {number: index for index, number in enumerate(sorted({r for case in cases for p in case for r in p}))}
    logs = np.full((len(cases), len(rounds)), np.nan)
    for row, case in zip(logs, cases, strict=True):
        for process in case:
            row[[rounds[number] for number in process]] = np.log(list(process.values()))
    effects, levels = _run_median_polish(logs)
    summaries = []
    for index, case in enumerate(cases):
        columns = [[rounds[number] for number in process] for process in case]
        raw = _compute_process_medians(logs[index], columns)
        center = compute_pseudo_median(_compute_process_medians(logs[index] - levels, columns))
        # For the error, the level of each round is computed without this case, which would otherwise reduce it.
        others = np.delete(logs - effects[:, None], index, axis=0)
        corrected = _compute_process_medians(logs[index] - _compute_column_medians(others), columns)
        has_interval = len(corrected) >= MIN_PROCESS_COUNT
        error = (
            _get_t_quantile(len(corrected)) * float(corrected.std(ddof=1)) / math.sqrt(len(corrected))
            if has_interval
            else None
        )
        summaries.append(
            Summary(
                _compute_interval(center, raw, _estimate_round_deviation(logs[index], columns, raw), span_seconds),
                error,
            )
        )
    return summaries


def _compute_column_medians(table: Floats) -> Floats:
    """Return the median of each column, ignoring NaN. An empty column gives NaN."""
    if not len(table):
        return np.full(table.shape[1], np.nan)
    ordered, counts = np.sort(table, axis=0), np.count_nonzero(~np.isnan(table), axis=0)
    middle = np.take_along_axis(ordered, np.stack([np.maximum(counts - 1, 0) // 2, counts // 2]), axis=0)
    return np.asarray(middle.mean(axis=0))


def _run_median_polish(logs: Floats) -> tuple[Floats, Floats]:
    """Tukey's median polish: an effect per case, and a common level per round whose median is zero."""
    levels = np.zeros(logs.shape[1])
    for _ in range(POLISH_PASSES):
        effects = _compute_column_medians((logs - levels).T)
        levels = _compute_column_medians(logs - effects[:, None])
        levels -= np.median(levels)
    return _compute_column_medians((logs - levels).T), levels


def _compute_process_medians(values: Floats, columns: list[list[int]]) -> Floats:
    parts = (values[indices][~np.isnan(values[indices])] for indices in columns)
    return np.array([np.median(part) for part in parts if part.size])


def compute_pseudo_median(values: Floats) -> float:
    """Return the median of all pairwise means (Hodges-Lehmann), which varies less than the median of a few values."""
    return float(np.median((values[:, None] + values)[np.triu_indices(len(values))]) / 2)


def _estimate_round_deviation(values: Floats, columns: list[list[int]], medians: Floats) -> float:
    """Return the standard deviation of the slices within a process, from their median absolute deviation."""
    distances = np.concatenate([values[indices] - median for indices, median in zip(columns, medians, strict=True)])
    return MAD_TO_SD * float(np.median(np.abs(distances)))


def _compute_interval(center: float, processes: Floats, round_deviation: float, span_seconds: float) -> Estimate:
    if len(processes) < MIN_PROCESS_COUNT:
        return Estimate(math.exp(center))
    count = max(1.0, min(_compute_effective_count(processes), span_seconds / DRIFT_SECONDS))
    spread = math.hypot(processes.std(ddof=1), round_deviation)
    half_width, mean = _get_t_quantile(len(processes)) * spread / math.sqrt(count), float(processes.mean())
    return Estimate(
        math.exp(center), math.exp(min(center, mean) - half_width), math.exp(max(center, mean) + half_width)
    )


def _compute_effective_count(values: Floats) -> float:
    """Return the effective sample size of a series whose successive values are correlated by drift."""
    count, deviations = len(values), values - values.mean()
    if not deviations.any():
        return count
    lag_1 = float(deviations[1:] @ deviations[:-1] / (deviations @ deviations))
    correlation = min(max(lag_1 + (2 + 4 * lag_1) / count, 0.0), MAX_CORRELATION)  # corrects the small-sample bias
    return count * (1 - correlation) / (1 + correlation)


def _get_t_quantile(count: int) -> float:
    return compute_t_quantile(count - 1)
