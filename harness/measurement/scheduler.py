"""The scheduler: workers run short slices in shuffled rounds, so that drift affects all jobs equally.

A *generation* is one new worker per job, timed over several rounds. Callers decide how many generations to run, and
identify their jobs by keys of their own choice.
"""

import contextlib
import random
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from devices.agent.messages import LoadResult, SliceResult
from devices.client.session import require_worker
from devices.client.worker import SliceRequest, WorkerClient
from devices.errors import WorkerError
from harness.measurement import health
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import Key, ProbedJob
from reports.results.records import Process, Slice

T = TypeVar("T")

SLICE_SECONDS = 0.02
WARMUP_CALL_COUNT = 2  # after loading; onnxruntime allocates again on the second call
RESUME_WARMUP_SECONDS = 0.004  # refills the caches and wakes the thread pool after a suspension
# Resuming slows a call by about 0.2 ms on a PC, so a long call needs no warm-up. The threshold grows with the
# start-up time of the runtime, which measures the device's speed.
MIN_LONG_CALL_SECONDS, MAX_LONG_CALL_SECONDS, LONG_CALL_START_FRACTION = 0.02, 0.05, 0.05
GENERATION_SECONDS = 4.0  # limits the round count when calls are slow
MIN_ROUND_COUNT, FORKED_ROUND_COUNT, MAX_ROUND_COUNT = 2, 4, 6
COOLDOWN_POLL_SECONDS = 1.0
MAX_CONTENDED_ROUNDS = 10  # after this many in a row the load is persistent, and retries cannot avoid it
LIVE_MEMORY_FRACTION = 0.75  # of the available memory, for the workers that are alive together
MAX_LIVE_WORKERS = 12  # more would make a round longer than the drift that interleaving cancels


@dataclass(frozen=True)
class LoadedWorker:
    """A worker that has loaded and warmed up its job's model."""

    job: ProbedJob
    client: WorkerClient
    load_result: LoadResult
    process: Process  # its slices so far


@dataclass(frozen=True)
class Generation(Generic[Key]):
    """The workers of one generation. A key is in `workers` or in `failures`, never in both."""

    workers: dict[Key, LoadedWorker]
    failures: dict[Key, WorkerError]

    def record_failure(self, key: Key, error: WorkerError) -> None:
        del self.workers[key]
        self.failures[key] = error

    @property
    def processes(self) -> dict[Key, Process]:
        return {key: worker.process for key, worker in self.workers.items()}


def group_jobs(
    jobs: Mapping[Key, ProbedJob], available_mb: float, reserved: ProbedJob | None = None
) -> list[list[Key]]:
    """Split `jobs`, in order, into groups whose workers fit in `available_mb` together with that of `reserved`."""
    groups: list[list[Key]] = []
    for key, job in jobs.items():
        if groups and _fit_in_memory([*(jobs[member] for member in groups[-1]), job, reserved], available_mb):
            groups[-1].append(key)
        else:
            groups.append([key])
    return groups


def _fit_in_memory(jobs: Sequence[ProbedJob | None], available_mb: float) -> bool:
    peaks_mb = [job.probe.peak_mb for job in jobs if job]
    return len(peaks_mb) <= MAX_LIVE_WORKERS and sum(peaks_mb) <= available_mb * LIVE_MEMORY_FRACTION


class Scheduler:
    """Runs generations on one device, and repeats the rounds that a health fault or CPU contention invalidates."""

    def __init__(self, lease: DeviceLease, first_round: int = 0) -> None:
        """The caller must have called `lease.begin_timing`."""
        self._lease = lease
        self._session = lease.session
        self._round_number = first_round
        self._start_time = time.monotonic()
        self._contended_round_count = 0
        self._is_cpu_bound = True
        self._retry_seconds = 0.0
        self._retry_budget_seconds = 0.0

    def set_retry_budget(self, seconds: float) -> None:
        """Allow `seconds` of cooldown and retries from now on. If equal to the time limit, a run at most doubles."""
        self._retry_budget_seconds = self._retry_seconds + seconds

    def get_elapsed_seconds(self) -> float:
        """Return the time spent so far, excluding cooldown and retries."""
        return time.monotonic() - self._start_time - self._retry_seconds

    def choose_round_count(self, jobs: Collection[ProbedJob], max_count: int | None = None) -> int:
        """Return the rounds per generation. Forked workers are cheap, and a new process adds more than a round."""
        max_count = max_count or (FORKED_ROUND_COUNT if all(job.runtime.can_fork for job in jobs) else MAX_ROUND_COUNT)
        round_count = int(GENERATION_SECONDS / self._estimate_round_seconds(jobs))
        return max(MIN_ROUND_COUNT, min(max_count, round_count))

    def estimate_generation_seconds(self, jobs: Collection[ProbedJob], round_count: int | None = None) -> float:
        """Estimate a generation's duration from the start-up, load and call times measured so far."""
        spawn_seconds = [job.runtime.start_seconds for job in jobs if not job.runtime.can_fork]
        start_seconds = sum(spawn_seconds) / max(1, min(len(spawn_seconds), self._session.machine.cores))
        load_seconds = sum(job.probe.load_seconds for job in jobs)
        round_count = self.choose_round_count(jobs) if round_count is None else round_count
        return start_seconds + load_seconds + round_count * self._estimate_round_seconds(jobs)

    def run_generation(self, jobs: Mapping[Key, ProbedJob], round_count: int | None = None) -> Generation[Key]:
        with self.start_generation(jobs) as generation:
            for _ in range(round_count or self.choose_round_count(jobs.values())):
                self.run_round(generation)
        return generation

    @contextlib.contextmanager
    def start_generation(self, jobs: Mapping[Key, ProbedJob], may_fork: bool = True) -> Iterator[Generation[Key]]:
        """Start and warm up one worker per job. The workers are stopped when the context exits."""
        keys = _shuffle_items(list(jobs))  # the start order determines where a worker's memory is allocated
        generation: Generation[Key] = Generation({}, {})
        with self._session.start_workers([jobs[key].runtime.location for key in keys], may_fork) as clients:
            for key, client in zip(keys, clients, strict=True):
                try:
                    generation.workers[key] = _load_worker(jobs[key], require_worker(client))
                except WorkerError as error:
                    generation.failures[key] = error
            yield generation

    def run_round(self, generation: Generation[Key], keys: Collection[Key] | None = None) -> None:
        """Run one slice in each worker, or in those of `keys`.

        An invalid round is repeated while the retry budget lasts, and is kept as it is after that.
        """
        while live_keys := _shuffle_items([key for key in generation.workers if keys is None or key in keys]):
            start_time = time.monotonic()
            jobs = {key: generation.workers[key].job for key in live_keys}
            durations = {key: (_get_warmup_seconds(job), SLICE_SECONDS) for key, job in jobs.items()}
            slices = self.run_slices(generation, durations)
            reason = self._find_retry_reason(slices, max(job.threads for job in jobs.values()))
            if reason is None:
                return
            for time_slice in slices:
                time_slice.dropped = reason
            self._retry_seconds += time.monotonic() - start_time
            if reason != health.CPU_CONTENTION:
                self._lease.update_status(f"{reason} invalidated a round; repeating it")
                self.wait_for_cooldown()

    def run_slices(self, generation: Generation[Key], durations: Mapping[Key, tuple[float, float]]) -> list[Slice]:
        """Run one slice per key, in order and without retries. `durations` holds warm-up seconds and timed seconds."""
        requests = []
        for key, (warmup_seconds, timed_seconds) in durations.items():
            worker = generation.workers[key]
            timeout_seconds = worker.job.get_timeout(4) + warmup_seconds + timed_seconds
            requests.append(SliceRequest(worker.client, warmup_seconds, timed_seconds, timeout_seconds))
        result = self._session.run_round(requests)
        self._round_number += 1
        self._is_cpu_bound = health.is_cpu_bound(result)
        other_load, offset = health.compute_other_load(result), round(time.monotonic() - self._start_time, 3)
        slices = []
        for key, turn in zip(durations, result.turns, strict=True):
            if isinstance(turn.result, SliceResult):
                slice_health = health.get_slice_health(turn, other_load)
                samples = list(turn.result.samples)
                slices.append(Slice(round=self._round_number, at=offset, samples=samples, health=slice_health))
                generation.workers[key].process.slices.append(slices[-1])
            else:
                generation.record_failure(key, WorkerError.from_failure(turn.result))
        return slices

    def wait_for_cooldown(self) -> list[str]:
        """Wait for a hot board to cool while the retry budget lasts, and return the faults that it has then."""
        board = self._session.machine.board
        while True:
            idle_health = health.get_idle_health(self._session.read_sensors())
            if not health.needs_cooldown(idle_health, board) or self._retry_seconds >= self._retry_budget_seconds:
                return health.detect_faults(idle_health, board)
            temperature = f" from {idle_health.temp_c:.0f} C" if idle_health.temp_c else ""
            self._lease.update_status(f"waiting for the board to cool{temperature}")
            start_time = time.monotonic()
            time.sleep(COOLDOWN_POLL_SECONDS)
            self._retry_seconds += time.monotonic() - start_time

    def _find_retry_reason(self, slices: Sequence[Slice], thread_count: int) -> str | None:
        machine = self._session.machine
        if faults := [fault for item in slices for fault in health.detect_faults(item.health, machine.board)]:
            return faults[0] if self._retry_seconds < self._retry_budget_seconds else None
        spare_cores = machine.cores - thread_count
        is_contended = any(health.has_cpu_contention(item.health.other_load, spare_cores) for item in slices)
        self._contended_round_count = self._contended_round_count + 1 if is_contended and self._is_cpu_bound else 0
        # Half of the budget is reserved for faults, which spoil a row; contention only adds a warning.
        has_budget = self._retry_seconds < self._retry_budget_seconds / 2
        return health.CPU_CONTENTION if has_budget and 0 < self._contended_round_count <= MAX_CONTENDED_ROUNDS else None

    def _estimate_round_seconds(self, jobs: Collection[ProbedJob]) -> float:
        total_seconds = 0.0
        for job in jobs:
            warmup_seconds, call_seconds = _get_warmup_seconds(job), job.probe.call_seconds
            total_seconds += max(SLICE_SECONDS, call_seconds) + (warmup_seconds and max(warmup_seconds, call_seconds))
        return total_seconds


def _get_warmup_seconds(job: ProbedJob) -> float:
    threshold = min(
        MAX_LONG_CALL_SECONDS, max(MIN_LONG_CALL_SECONDS, LONG_CALL_START_FRACTION * job.runtime.start_seconds)
    )
    return 0.0 if job.probe.call_seconds > threshold else RESUME_WARMUP_SECONDS


def _load_worker(job: ProbedJob, client: WorkerClient) -> LoadedWorker:
    load_result = client.load_model(job.model_spec, WARMUP_CALL_COUNT, job.get_timeout(WARMUP_CALL_COUNT))
    return LoadedWorker(job, client, load_result, Process(slices=[]))


def _shuffle_items(items: list[T]) -> list[T]:
    return random.sample(items, len(items))
