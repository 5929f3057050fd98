"""Measures a device's peak multiply-add rate, against which each model's achieved rate is reported."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from devices.client.worker import WorkerClient
from devices.errors import WorkerError
from exporters import matmul_benchmark
from harness.cases.case import Case
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import Job, JobFactory

WARMUP_SECONDS, TIMED_SECONDS = 0.003, 0.015


def create_matmul_jobs(factory: JobFactory, measured_jobs: Iterable[Job]) -> list[Job]:
    """Create one MatMul job for each thread count at which a runtime that measures peak throughput runs."""
    specs = {
        job.threads: job.case.runtime for job in measured_jobs if job.case.runtime.description.measures_peak_throughput
    }
    with contextlib.suppress(WorkerError):  # a row is valid without `peak_gmacs`
        return [
            factory.create_job(Case(matmul_benchmark.create_matmul_model(), spec, thread_count))
            for thread_count, spec in specs.items()
        ]
    return []


class PeakThroughputMonitor:
    """Keeps one MatMul worker per thread count and records its maximum GMAC/s.

    Repeated sampling prevents a transient slowdown from lowering the peak.
    """

    def __init__(self, workers: list[tuple[Job, WorkerClient]]) -> None:
        self._workers = workers
        self.peak_gmacs: dict[int, float] = {}  # by thread count, from the fastest call

    def sample_throughput(self) -> None:
        for job, worker in list(self._workers):
            try:
                result = worker.time_slice(WARMUP_SECONDS, TIMED_SECONDS, job.base_timeout_seconds)
            except WorkerError:
                self._workers.remove((job, worker))
            else:
                gmacs = round(matmul_benchmark.MACS / min(result.samples) / 1e9, 3)
                self.peak_gmacs[job.threads] = max(gmacs, self.peak_gmacs.get(job.threads, 0.0))


@contextlib.contextmanager
def monitor_peak_throughput(lease: DeviceLease, matmul_jobs: Sequence[Job]) -> Iterator[PeakThroughputMonitor]:
    """Start the MatMul workers and take a first sample. A worker that fails is left out."""
    with contextlib.ExitStack() as stack:
        workers = []
        for job in matmul_jobs:
            with contextlib.suppress(WorkerError):
                worker = stack.enter_context(lease.session.start_worker(job.runtime.location))
                worker.load_model(job.model_spec, 1, job.base_timeout_seconds)
                workers.append((job, worker))
        monitor = PeakThroughputMonitor(workers)
        monitor.sample_throughput()
        yield monitor
