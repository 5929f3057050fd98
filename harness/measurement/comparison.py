"""The paired sequential comparison of two jobs, which the gate and the tuner share."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from devices.errors import WorkerError
from harness.measurement import health, sequential, stats
from harness.measurement.jobs import ProbedJob
from harness.measurement.scheduler import Generation, Scheduler
from harness.measurement.timing import SampleSet, TimingResult
from reports.results.estimates.paired import compute_paired_log_ratios, to_series
from reports.results.records import Health

OLD, NEW = "old", "new"
MAX_ROUND_COUNT = 7  # per pair, reached only if its rounds disagree


class ComparisonError(WorkerError):
    """A job of a comparison failed. `role` is OLD or NEW."""

    def __init__(self, role: str, error: WorkerError) -> None:
        super().__init__(str(error), error.cause)
        self.role = role


@dataclass(frozen=True)
class PairedComparison:
    """The evidence after some number of process pairs."""

    old: TimingResult | None  # None: the new job is timed alone
    new: TimingResult
    ratio: stats.Estimate | None  # new time / old time; None if the jobs never ran at the same clock
    pair_count: int
    elapsed_seconds: float

    def aggregate_health(self) -> Health:
        return health.aggregate_health([*(self.old.valid_slices if self.old else []), *self.new.valid_slices])


def iter_comparisons(
    scheduler: Scheduler, old_job: ProbedJob | None, new_job: ProbedJob, alpha: float
) -> Iterator[PairedComparison]:
    """Time one new pair of processes after another, and yield the accumulated evidence after each.

    The caller may stop at any point: the probability that the ratio's interval ever excludes the true value is at
    most `alpha`. Raises ComparisonError if a worker fails.
    """
    samples = SampleSet({OLD: old_job, NEW: new_job} if old_job else {NEW: new_job})
    start_seconds = scheduler.get_elapsed_seconds()
    while True:
        samples.add_generation(_time_pair(scheduler, samples.jobs))
        for role in (NEW, OLD):
            if role in samples.failures:
                raise ComparisonError(role, samples.failures[role])
        results = samples.summarize_jobs()
        old, new = results.get(OLD), results[NEW]
        log_ratios = compute_paired_log_ratios(to_series(old.processes), to_series(new.processes)) if old else []
        ratio = sequential.estimate_sequential_ratio(log_ratios, alpha) if log_ratios else None
        elapsed_seconds = scheduler.get_elapsed_seconds() - start_seconds
        yield PairedComparison(old, new, ratio, samples.count_processes(), elapsed_seconds)


def _time_pair(scheduler: Scheduler, jobs: Mapping[str, ProbedJob]) -> Generation[str]:
    """Run rounds until their ratios agree."""
    if OLD not in jobs:
        return scheduler.run_generation(jobs)
    with scheduler.start_generation(jobs) as generation:
        for _ in range(scheduler.choose_round_count(jobs.values(), MAX_ROUND_COUNT)):
            scheduler.run_round(generation)
            if generation.failures:
                break
            (old_seconds,), (new_seconds,) = (to_series([generation.processes[role]]) for role in (OLD, NEW))
            log_ratios = [math.log(new_seconds[number] / seconds) for number, seconds in old_seconds.items()]
            if sequential.are_rounds_consistent(log_ratios):
                break
    return generation
