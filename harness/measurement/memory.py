"""Measures a job's peak RSS in a new process. The batch grows in steps, so that the device cannot run out of memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from devices.agent.messages import PackedTensor
from devices.client.session import Session, require_worker
from devices.client.worker import WorkerClient
from devices.errors import WorkerError
from exporters.errors import describe_missing_kernel
from harness.measurement.jobs import CALL_TIMEOUT_FACTOR, Job, MemoryProbeResult, ProbedJob

INITIAL_CALL_COUNT = 2  # onnxruntime allocates again on its second call; computing the outputs is a third
SAFE_MEMORY_FRACTION = 0.8  # of the available memory, for a batch that is only predicted to fit
MIN_MB_PER_IMAGE = 1e-3
MIN_MB_WITH_FORK_SERVERS = 2000.0  # with less available, their memory could decide whether a model fits

ProbeOutput = tuple[MemoryProbeResult, Sequence[PackedTensor]]


@dataclass(frozen=True)
class MemoryTrial:
    """A run at a batch size below the requested one."""

    batch: int
    peak_mb: float
    call_seconds: float
    loaded_mb: float  # RSS before the first call

    def estimate_call_seconds(self, batch: int) -> float:
        return self.call_seconds * batch / self.batch


def ramp_batch_size(batch: int, available_mb: float, run_trial: Callable[[int, float], MemoryTrial]) -> MemoryTrial:
    """Run trials at growing batch sizes until `batch` is predicted to fit, and return the last trial.

    `run_trial` takes a batch size and its expected call seconds. If `batch` cannot fit, the WorkerError names a batch
    size that ran.
    """
    latest = run_trial(1, 0.0)
    previous = MemoryTrial(0, latest.loaded_mb, 0.0, latest.loaded_mb)
    while True:
        mb_per_image = max((latest.peak_mb - previous.peak_mb) / (latest.batch - previous.batch), MIN_MB_PER_IMAGE)
        safe_batch = latest.batch + max(0, int((available_mb * SAFE_MEMORY_FRACTION - latest.peak_mb) / mb_per_image))
        # One trial cannot separate the cost of loading from the cost per image, so batch 2 is always tried.
        next_batch = max(2, 1 << (safe_batch.bit_length() - 1))
        if max(safe_batch, next_batch) >= batch:
            return latest
        if next_batch <= latest.batch:
            required_mb = latest.peak_mb + mb_per_image * (batch - latest.batch)
            if required_mb <= available_mb:
                return latest  # it may just fit; the supervisor's memory guard stops it if not
            raise WorkerError(
                f"out of memory: batch {batch} would need about {required_mb:.0f} MB, and {available_mb:.0f} MB is "
                f"available; --batch {latest.batch} fits",
                "memory",
            )
        try:
            previous, latest = latest, run_trial(next_batch, latest.estimate_call_seconds(next_batch))
        except WorkerError as error:
            raise _suggest_batch(error, latest.batch) from error


def probe_memory(session: Session, job: Job) -> ProbeOutput:
    """Return the job's memory and its outputs. Raises WorkerError if it fails or does not fit."""
    model, location = job.case.model, job.runtime.location
    needs_ramp = job.can_resize_batch and model.batch > 1
    if (available_mb := session.get_available_mb()) < MIN_MB_WITH_FORK_SERVERS:
        session.stop_fork_servers()
        available_mb = session.get_available_mb()
    # The workers for the probe and for the first trial start concurrently, which saves one start-up.
    with session.start_workers([location] * (1 + needs_ramp), may_fork=False) as started:
        workers = [require_worker(worker) for worker in started]

        def run_trial(batch: int, expected_seconds: float) -> MemoryTrial:
            if batch == 1:
                return _run_trial(workers[1], job, batch, expected_seconds)
            with session.start_worker(location, may_fork=False) as worker:
                return _run_trial(worker, job, batch, expected_seconds)

        trial = ramp_batch_size(model.batch, available_mb, run_trial) if needs_ramp else None
        try:
            return probe_worker(workers[0], job, trial.estimate_call_seconds(model.batch) if trial else 0.0)
        except WorkerError as error:
            raise _suggest_batch(error, trial.batch) if trial else error from None


def probe_worker(worker: WorkerClient, job: Job, expected_call_seconds: float) -> ProbeOutput:
    """Load the job in a newly spawned `worker`, return its memory and its outputs, and stop the worker."""
    timeout_seconds = _compute_timeout(job, expected_call_seconds)
    try:
        load_result = worker.load_model(job.model_spec, INITIAL_CALL_COUNT, timeout_seconds)
        outputs_result = worker.compute_outputs(timeout_seconds)
    except WorkerError as error:
        worker.stop_process()
        if message := describe_missing_kernel(error):
            raise WorkerError(message) from error
        raise
    worker.stop_process()
    return MemoryProbeResult.from_replies(load_result, outputs_result), outputs_result.outputs


def compute_outputs(session: Session, job: ProbedJob, batch: int) -> Sequence[PackedTensor]:
    """Return the job's outputs at another batch size."""
    with session.start_worker(job.runtime.location) as worker:
        worker.load_model(job.resize_batch(batch), 0, job.base_timeout_seconds)
        return worker.compute_outputs(job.get_timeout(batch)).outputs


def _run_trial(worker: WorkerClient, job: Job, batch: int, expected_seconds: float) -> MemoryTrial:
    result = worker.load_model(job.resize_batch(batch), INITIAL_CALL_COUNT, _compute_timeout(job, expected_seconds))
    worker.stop_process()
    return MemoryTrial(batch, result.peak_mb, min(result.call_seconds), result.loaded_mb)


def _compute_timeout(job: Job, call_seconds: float) -> float:
    return job.base_timeout_seconds + CALL_TIMEOUT_FACTOR * INITIAL_CALL_COUNT * call_seconds


def _suggest_batch(error: WorkerError, batch: int) -> WorkerError:
    return WorkerError(f"{error}; --batch {batch} fits", "memory") if error.is_out_of_memory else error
