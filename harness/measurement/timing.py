"""Times jobs until their estimates are precise enough or the time limit is reached."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal

from devices.errors import WorkerError
from harness.measurement import health, stats
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import Key, ProbedJob
from harness.measurement.scheduler import Generation, Scheduler, group_jobs
from reports.results.estimates.paired import to_series
from reports.results.health import get_valid_slices
from reports.results.records import Process, Slice

TARGET_RELATIVE_ERROR = 0.02  # half-width of the 95% interval
DEFAULT_PROCESS_COUNT = 4  # the minimum before stopping for precision, and what a default time limit allows for
SECONDS_PER_FORKED_CASE, SECONDS_PER_SPAWNED_CASE = 0.7, 1.35
MIN_TIME_LIMIT_SECONDS = stats.DRIFT_SECONDS
SLOW_GENERATION_SECONDS = 15.0  # per case; above it, the default limit allows only stats.MIN_PROCESS_COUNT processes
SUSTAINED_SLICE_COUNT = 120

StopReason = Literal["precise", "time limit", "sustained"]


@dataclass(frozen=True)
class TimingResult:
    """The estimate for one job, with the samples behind it."""

    job: ProbedJob
    processes: list[Process]
    summary: stats.Summary
    clock_mhz: int | None  # of the slices behind `summary`

    @property
    def ms_per_image(self) -> stats.Estimate:
        return self.summary.seconds.scale_by(1000 / self.job.case.model.batch)

    @property
    def valid_slices(self) -> list[Slice]:
        return get_valid_slices(self.processes)


@dataclass(frozen=True)
class SampleSet(Generic[Key]):
    """The samples of jobs that are timed side by side, accumulated over generations."""

    jobs: dict[Key, ProbedJob]  # a job that fails moves from here to `failures`
    processes: dict[Key, list[Process]] = field(default_factory=dict)
    failures: dict[Key, WorkerError] = field(default_factory=dict)

    def add_generation(self, generation: Generation[Key]) -> None:
        for key, process in generation.processes.items():
            self.processes.setdefault(key, []).append(process)
        for key, error in generation.failures.items():
            del self.jobs[key]
            self.processes.pop(key, None)
            self.failures[key] = error

    def count_processes(self) -> int:
        """Return the number of processes that every job has."""
        return min((len(self.processes.get(key, [])) for key in self.jobs), default=0)

    def summarize_jobs(self) -> dict[Key, TimingResult]:
        """Estimate the time of each job that has valid slices, using only those at the dominant clock."""
        slices = {key: get_valid_slices(self.processes.get(key, [])) for key in self.jobs}
        clock = health.select_dominant_clock(item for own_slices in slices.values() for item in own_slices)
        pooled = {key: health.filter_by_clock(self.processes[key], clock) for key in self.jobs if slices[key]}
        if not pooled:
            return {}
        offsets = [item.at for processes in pooled.values() for item in get_valid_slices(processes)]
        summaries = stats.summarize_series(list(map(to_series, pooled.values())), max(offsets) - min(offsets))
        return {
            key: TimingResult(self.jobs[key], processes, summary, _get_clock_mhz(processes))
            for (key, processes), summary in zip(pooled.items(), summaries, strict=True)
        }


def _get_clock_mhz(processes: Sequence[Process]) -> int | None:
    return health.select_dominant_clock(get_valid_slices(processes)).clock_mhz


@dataclass(frozen=True)
class GroupProgress(Generic[Key]):
    """The state of one group of jobs after a generation."""

    group_index: int
    samples: SampleSet[Key]
    stop_reason: StopReason | None  # None: the group needs more generations


@dataclass
class _JobGroup(Generic[Key]):
    """Jobs whose workers are alive at the same time."""

    index: int
    samples: SampleSet[Key]
    limit_seconds: float
    round_count: int  # per generation
    generation_count: int
    spent_seconds: float


def time_jobs(
    lease: DeviceLease, jobs: Mapping[Key, ProbedJob], resumed: Mapping[Key, list[Process]]
) -> Iterator[GroupProgress[Key]]:
    """Time `jobs` in groups that fit in memory, and yield after each generation. `resumed` holds earlier samples.

    The groups alternate, one generation each, so that each is spread over the whole run. Scaling one group to another
    through a shared job would be wrong: a change in the machine's speed affects some models far more than others.
    """
    rounds = [item.round for processes in resumed.values() for process in processes for item in process.slices]
    timer: _GroupTimer[Key] = _GroupTimer(lease, Scheduler(lease, first_round=max(rounds, default=0)))
    timer.add_groups(
        [
            SampleSet({key: jobs[key] for key in keys}, {key: list(resumed.get(key, [])) for key in keys})
            for keys in group_jobs(jobs, lease.session.get_available_mb())
        ]
    )
    return timer.run_groups()


class _GroupTimer(Generic[Key]):
    def __init__(self, lease: DeviceLease, scheduler: Scheduler) -> None:
        self._lease = lease
        self._scheduler = scheduler
        self._user_limit_seconds = lease.context.max_seconds
        self._limit_scale = 1.0  # from default limits to shares of the user's limit
        self._groups: list[_JobGroup[Key]] = []
        self._queue: deque[_JobGroup[Key]] = deque()

    @property
    def _total_limit_seconds(self) -> float:
        return sum(group.limit_seconds for group in self._groups)

    def add_groups(self, sample_sets: Sequence[SampleSet[Key]]) -> None:
        min_seconds = MIN_TIME_LIMIT_SECONDS / len(sample_sets)
        limits = [max(min_seconds, self._compute_default_limit(samples)) for samples in sample_sets]
        self._limit_scale = (self._user_limit_seconds or sum(limits)) / sum(limits)
        for samples, limit_seconds in zip(sample_sets, limits, strict=True):
            self._add_group(samples, limit_seconds)

    def run_groups(self) -> Iterator[GroupProgress[Key]]:
        scheduler = self._scheduler
        min_seconds = sum(
            scheduler.estimate_generation_seconds(group.samples.jobs.values(), 1) for group in self._groups
        )
        self._lease.announce_duration("timing", max(min_seconds, self._total_limit_seconds))
        scheduler.set_retry_budget(self._total_limit_seconds)
        while self._queue:
            group = self._queue.popleft()
            spent_seconds = sum(other.spent_seconds for other in self._groups)
            self._lease.update_status(f"timing, {spent_seconds:.0f} of {self._total_limit_seconds:.0f} s")
            start_seconds = scheduler.get_elapsed_seconds()
            self._run_generation(group)
            group.spent_seconds += scheduler.get_elapsed_seconds() - start_seconds
            stop_reason = self._find_stop_reason(group)
            if stop_reason is None:
                self._queue.append(group)
            yield GroupProgress(group.index, group.samples, stop_reason)

    def _compute_default_limit(self, samples: SampleSet[Key]) -> float:
        """Return a time limit that scales with the device, so that even a slow one gets an interval."""
        jobs = samples.jobs.values()
        generation_seconds = self._scheduler.estimate_generation_seconds(jobs)
        is_slow = generation_seconds > SLOW_GENERATION_SECONDS * len(jobs)
        process_count = stats.MIN_PROCESS_COUNT if is_slow else DEFAULT_PROCESS_COUNT
        case_seconds = sum(
            SECONDS_PER_FORKED_CASE if job.runtime.can_fork else SECONDS_PER_SPAWNED_CASE for job in jobs
        )
        return max(case_seconds, generation_seconds * process_count)

    def _add_group(self, samples: SampleSet[Key], default_limit_seconds: float) -> None:
        scheduler, jobs = self._scheduler, samples.jobs.values()
        limit_seconds = default_limit_seconds * self._limit_scale
        round_count = scheduler.choose_round_count(jobs)
        while (
            self._user_limit_seconds
            and round_count > 1
            and scheduler.estimate_generation_seconds(jobs, round_count) * stats.MIN_PROCESS_COUNT > limit_seconds
        ):
            round_count -= 1
        resumed_count = samples.count_processes()
        spent_seconds = resumed_count * scheduler.estimate_generation_seconds(jobs, round_count)
        group = _JobGroup(len(self._groups), samples, limit_seconds, round_count, resumed_count, spent_seconds)
        self._groups.append(group)
        self._queue.append(group)

    def _run_generation(self, group: _JobGroup[Key]) -> None:
        samples, jobs = group.samples, dict(group.samples.jobs)
        generation = self._scheduler.run_generation(jobs, group.round_count)
        samples.add_generation(generation)
        group.generation_count += 1
        for key, error in generation.failures.items():
            if error.cause == "pressure" and len(jobs) > 1:  # it passed the memory probe alone, so it fits alone
                del samples.failures[key]
                isolated = SampleSet({key: jobs[key]})
                self._add_group(isolated, self._compute_default_limit(isolated))

    def _find_stop_reason(self, group: _JobGroup[Key]) -> StopReason | None:
        samples = group.samples
        process_count = samples.count_processes()
        if not samples.jobs or (process_count >= DEFAULT_PROCESS_COUNT and _is_precise(samples)):
            return "precise"
        # A default limit is an estimate, so a slow start must not prevent an interval. The user's limit is strict.
        min_process_count = 1 if self._user_limit_seconds else stats.MIN_PROCESS_COUNT
        is_late = group.spent_seconds * (1 + 0.5 / group.generation_count) > group.limit_seconds
        return "time limit" if is_late and process_count >= min_process_count else None


def _is_precise(samples: SampleSet[Key]) -> bool:
    return all(result.summary.seconds.error <= TARGET_RELATIVE_ERROR for result in samples.summarize_jobs().values())


def time_sustained_load(
    lease: DeviceLease, job: ProbedJob, seconds: float, on_slice: Callable[[Process], None]
) -> TimingResult:
    """Keep one worker busy for `seconds`, without cooldown or retries, and estimate its time over the last third.

    Raises WorkerError if the worker fails.
    """
    scheduler, name = Scheduler(lease), job.case.model.name
    slice_seconds = max(0.2, seconds / SUSTAINED_SLICE_COUNT)
    timed_seconds = min(slice_seconds / 2, 0.1)
    warmup_seconds = slice_seconds - timed_seconds if job.probe.call_seconds < slice_seconds / 2 else 0.0
    with scheduler.start_generation({name: job}) as generation:
        start_seconds = scheduler.get_elapsed_seconds()
        while process := generation.processes.get(name):
            elapsed_seconds = scheduler.get_elapsed_seconds() - start_seconds
            if elapsed_seconds >= seconds and process.slices:
                break
            lease.update_status(f"{name} under sustained load, {elapsed_seconds:.0f} of {seconds:g} s")
            scheduler.run_slices(generation, {name: (warmup_seconds, timed_seconds)})
            on_slice(process)
    if process is None:
        raise generation.failures[name]
    steady_state = health.filter_by_clock([Process(slices=process.slices[len(process.slices) * 2 // 3 :])])
    (summary,) = stats.summarize_series([to_series(steady_state)])
    return TimingResult(job, [process], summary, _get_clock_mhz(steady_state))
