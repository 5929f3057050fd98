"""The ratio of two cases that were timed in shared rounds. The process is the unit of evidence."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from reports.results.estimates.student_t import compute_t_quantile
from reports.results.health import get_valid_slices
from reports.results.records import Process, Row

Series = Sequence[dict[int, float]]  # for each process of one case: round -> median seconds of its slice

MIN_PROCESS_COUNT = 3  # for an interval
# A machine's speed is correlated over seconds, so a run this short is one sample of it, whatever its process count.
DRIFT_SECONDS = 4.0
# Drift affects models unequally, so pairing does not cancel this fraction of it. Between runs on a shared host, the
# ratio of two models varied by 3.5% while their times varied by 16.5%.
UNSHARED_DRIFT_FRACTION = 0.25
# A calm run on such a host sees few of its states, so drift up to this half-width (twice 3.5%) counts in full.
FULLY_COUNTED_DRIFT = 0.07


class TimeRatio(NamedTuple):
    """A ratio of times per image. Its 95% interval is None without enough pairs of processes."""

    value: float
    low: float | None = None
    high: float | None = None


def to_series(processes: Sequence[Process]) -> Series:
    """Reduce each valid slice to its median. Processes without a valid slice are left out."""
    medians = (
        {time_slice.round: statistics.median(time_slice.samples) for time_slice in process.valid_slices}
        for process in processes
    )
    return [by_round for by_round in medians if by_round]


def compute_paired_log_ratios(old: Series, new: Series) -> list[float]:
    """Return the median of log(new / old) over the shared rounds of each pair of processes."""
    old_seconds = {number: seconds for process in old for number, seconds in process.items()}
    pairs = (
        [math.log(seconds / old_seconds[number]) for number, seconds in process.items() if number in old_seconds]
        for process in new
    )
    return [statistics.median(pair) for pair in pairs if pair]


def is_paired(first: Row, second: Row) -> bool:
    """Return True if both rows were timed side by side."""
    return first.comparison is not None and first.comparison == second.comparison


def compute_unshared_drift(row: Row) -> float:
    """Return the 95% half-width, as a logarithm, of the drift in `row` that another model may not share."""
    drift = math.log(row.ms_high / row.ms_low) / 2 if row.ms_low and row.ms_high else 0.0
    return max(UNSHARED_DRIFT_FRACTION * drift, min(drift, FULLY_COUNTED_DRIFT))


def estimate_time_ratio(row: Row, reference: Row) -> TimeRatio:
    """Return the ratio of the rows' `ms_per_image`, with an interval if they were timed side by side.

    The interval has two parts: the spread between pairs of processes, and the drift that the run observed.
    """
    assert row.ms_per_image and reference.ms_per_image
    ratio = row.ms_per_image / reference.ms_per_image
    if not is_paired(row, reference):
        return TimeRatio(ratio)
    log_ratios = compute_paired_log_ratios(to_series(reference.processes), to_series(row.processes))
    if len(log_ratios) < MIN_PROCESS_COUNT:
        return TimeRatio(ratio)
    offsets = [time_slice.at for time_slice in get_valid_slices(row.processes)]
    effective_count = max(1.0, min(len(log_ratios), (max(offsets) - min(offsets)) / DRIFT_SECONDS))
    half_width = math.hypot(
        compute_t_quantile(len(log_ratios) - 1) * statistics.stdev(log_ratios) / math.sqrt(effective_count),
        max(compute_unshared_drift(row), compute_unshared_drift(reference)),
    )
    paired_ratio = math.exp(statistics.fmean(log_ratios)) * (reference.batch or 1) / (row.batch or 1)
    return TimeRatio(
        ratio, min(ratio, paired_ratio) * math.exp(-half_width), max(ratio, paired_ratio) * math.exp(half_width)
    )
