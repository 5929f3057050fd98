"""Measures the distribution of a job's call times in uninterrupted loops.

The scheduler's slices cannot give it: they are short, follow a suspension, and restart with each process.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devices.agent import protocol
from devices.agent.messages import SliceResult
from devices.agent.protocol import WorkerRequest
from devices.client.worker import WorkerClient
from devices.errors import WorkerError
from harness.measurement import health
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import Key, ProbedJob
from harness.measurement.scheduler import WARMUP_CALL_COUNT
from reports.results.percentiles import compute_percentile
from reports.results.records import Row

TARGET_CALL_COUNT = 1000  # twice what the 99th percentile needs
MIN_DEFAULT_SECONDS, MAX_DEFAULT_SECONDS, MAX_BUDGETED_SECONDS = 0.6, 6.0, 60.0
MAX_PROCESS_COUNT = 3
WARMUP_SECONDS = 0.25  # more than two sampling periods of the ondemand governor
MAX_STORED_COUNT = 1000


@dataclass(frozen=True)
class LoopResult:
    """The samples of one or more loops in seconds, and the health faults during them."""

    samples: Sequence[float] = ()
    faults: Sequence[str] = ()

    def merge_with(self, other: "LoopResult") -> "LoopResult":
        return LoopResult([*self.samples, *other.samples], list(dict.fromkeys([*self.faults, *other.faults])))

    def get_sorted_ms(self) -> list[float]:
        return sorted(round(1000 * sample, 6) for sample in self.samples)


def plan_durations(lease: DeviceLease, jobs: Mapping[Key, ProbedJob]) -> dict[Key, float]:
    """Return the seconds of steady loop for each job that has batch size 1 or a percentile budget."""
    has_budget = {key: job.case.has_percentile_budget(lease.session.device.name) for key, job in jobs.items()}
    keys = [key for key, job in jobs.items() if job.case.model.batch == 1 or has_budget[key]]
    max_seconds = lease.context.max_seconds
    durations = {
        key: max_seconds / len(keys) if max_seconds else choose_default_seconds(jobs[key], has_budget[key])
        for key in keys
    }
    lease.announce_duration("measuring the percentiles", sum(durations.values()))
    return durations


def choose_default_seconds(job: ProbedJob, has_budget: bool) -> float:
    max_seconds = MAX_BUDGETED_SECONDS if has_budget else MAX_DEFAULT_SECONDS
    return min(max_seconds, max(MIN_DEFAULT_SECONDS, TARGET_CALL_COUNT * job.probe.call_seconds))


def time_steady_calls(lease: DeviceLease, job: ProbedJob, seconds: float) -> LoopResult:
    """Time every call for `seconds`. Raises WorkerError if a worker fails.

    Several processes average out the bias of each. They are used only if each makes TARGET_CALL_COUNT calls, since a
    process with fewer could end before a stall that recurs every N calls.
    """
    process_count = max(1, min(MAX_PROCESS_COUNT, int(seconds / job.probe.call_seconds / TARGET_CALL_COUNT)))
    lease.update_status(f"timing {job.case.model.name} in a steady loop")
    result = LoopResult()
    for _ in range(process_count):
        request = protocol.TimeEachCall(min(WARMUP_SECONDS, seconds), seconds / process_count)
        with lease.session.start_worker(job.runtime.location) as worker:
            load_model(worker, job)
            result = result.merge_with(run_loop(lease, job, worker, request, seconds))
    return result


def load_model(worker: WorkerClient, job: ProbedJob) -> None:
    worker.load_model(job.model_spec, WARMUP_CALL_COUNT, job.get_timeout(WARMUP_CALL_COUNT))


def run_loop(
    lease: DeviceLease, job: ProbedJob, worker: WorkerClient, request: WorkerRequest[SliceResult], seconds: float
) -> LoopResult:
    """Run `request`, which lasts about `seconds`, between two sensor readings. Raises WorkerError if it fails."""
    turn = lease.session.run_turn(worker, request, job.get_timeout(4) + seconds)
    if not isinstance(turn.result, SliceResult):
        raise WorkerError.from_failure(turn.result)
    loop_health = health.get_slice_health(turn, None)
    return LoopResult(turn.result.samples, health.detect_faults(loop_health, lease.session.machine.board))


def select_quantiles(sorted_values: Sequence[float]) -> list[float]:
    """Return `sorted_values`, or MAX_STORED_COUNT evenly spaced nearest-rank quantiles if there are more."""
    count = min(len(sorted_values), MAX_STORED_COUNT)
    return [sorted_values[math.ceil(len(sorted_values) * rank / count) - 1] for rank in range(1, count + 1)]


def add_percentiles(row: Row, result: LoopResult) -> None:
    call_ms = result.get_sorted_ms()
    row.call_ms_p50, row.call_ms_p95, row.call_ms_p99 = (compute_percentile(call_ms, p) for p in (50, 95, 99))
    row.steady_call_count, row.steady_call_ms = len(call_ms), select_quantiles(call_ms)
    add_faults(row, result.faults, "the percentiles")


def add_faults(row: Row, faults: Sequence[str], figure_name: str) -> None:
    """Mark `row` as spoiled by those of `faults` that it does not have yet."""
    for fault in faults:
        if fault not in row.spoiled:
            row.spoiled.append(fault)
            row.warnings.append(f"{fault} spoiled {figure_name}; {health.ADVICE[fault]}")
