"""Verifies each job's outputs against those that the controller computes, which are cached."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from devices.agent.messages import PackedTensor
from devices.client.session import require_worker
from devices.client.worker import WorkerClient
from devices.errors import WorkerError
from devices.inventory import Device
from devices.runtimes.catalog import DEFAULT_PRECISION
from exporters import cache
from exporters.model import Model
from harness.cases.case import Case, describe_inputs, select_own_runtime
from harness.context import Context
from harness.measurement import memory, output_check
from harness.measurement.device_pool import DeviceLease, run_on_device
from harness.measurement.jobs import Job, JobFactory, Key, MemoryProbeResult, ProbedJob

CONTROLLER = Device(name="controller")
KNOWN_FIT_FACTOR = 4.0  # times the controller's peak RSS; covers other runtimes, and the workers that wait
MAX_CONCURRENT_STARTS = 8
MB_PER_CONCURRENT_START = 400.0  # of available memory, so that the idle workers take a small part of it
MAX_SLOWDOWN = 50  # of a device against the controller; it scales the timeout of a job that had no trial


@dataclass(frozen=True)
class _ReferenceRun:
    outputs: list[PackedTensor]
    probe: MemoryProbeResult


@dataclass(frozen=True)
class ReferenceOutputs:
    """The expected outputs of some models. Create it with `compute_reference_outputs`."""

    runs: Mapping[Path, _ReferenceRun]  # by cache entry
    failures: Mapping[Path, WorkerError]  # for the models that the controller could not run

    def verify_job(self, lease: DeviceLease, job: Job) -> tuple[ProbedJob, Sequence[PackedTensor]]:
        """Measure the job's memory and return its outputs. Raises WorkerError if it fails or its outputs are wrong."""
        failure = self.failures.get(_get_cache_entry(job.case.model))
        if failure and failure.cause == "hang":  # it would hang for longer on a slower device
            raise failure
        lease.update_status(f"measuring the memory of {job.case.model.name}")
        probe, outputs = memory.probe_memory(lease.session, job)
        return job.add_probe(probe, self._check_outputs(job.case, outputs)), outputs

    def verify_jobs(
        self, lease: DeviceLease, jobs: Mapping[Key, Job]
    ) -> tuple[dict[Key, ProbedJob], dict[Key, WorkerError]]:
        """Return the jobs that pass `verify_job`, and the errors of the others."""
        probed_jobs, failures = {}, {}
        available_mb = lease.session.get_available_mb()
        small_keys = [key for key, job in jobs.items() if self._is_known_to_fit(job, available_mb)]
        # Workers start concurrently for the jobs that need no trial at a smaller batch size.
        chunk_size = min(MAX_CONCURRENT_STARTS, max(1, int(available_mb / MB_PER_CONCURRENT_START)))
        for keys in (small_keys[start : start + chunk_size] for start in range(0, len(small_keys), chunk_size)):
            with lease.session.start_workers([jobs[key].runtime.location for key in keys], may_fork=False) as workers:
                for key, worker in zip(keys, workers, strict=True):
                    try:
                        probed_jobs[key] = self._verify_in_worker(lease, jobs[key], require_worker(worker))
                    except WorkerError as error:
                        failures[key] = error
        for key in (key for key in jobs if key not in small_keys):
            try:
                probed_jobs[key], _ = self.verify_job(lease, jobs[key])
            except WorkerError as error:
                failures[key] = error
        return {key: probed_jobs[key] for key in jobs if key in probed_jobs}, failures

    def _is_known_to_fit(self, job: Job, available_mb: float) -> bool:
        run = self.runs.get(_get_cache_entry(job.case.model))
        return run is not None and run.probe.peak_mb * KNOWN_FIT_FACTOR < available_mb

    def _verify_in_worker(self, lease: DeviceLease, job: Job, worker: WorkerClient) -> ProbedJob:
        lease.update_status(f"measuring the memory of {job.case.model.name}")
        controller_seconds = self.runs[_get_cache_entry(job.case.model)].probe.call_seconds
        probe, outputs = memory.probe_worker(worker, job, MAX_SLOWDOWN * controller_seconds)
        return job.add_probe(probe, self._check_outputs(job.case, outputs))

    def _check_outputs(self, case: Case, outputs: Sequence[PackedTensor]) -> list[str]:
        run = self.runs.get(_get_cache_entry(case.model))
        if run is None:
            reason = self.failures[_get_cache_entry(case.model)]
            return [f"outputs unchecked, since the controller could not run the model: {reason}"]
        inexact_reason = case.model.inexact
        if case.tuning and case.tuning.variant == "int8":
            inexact_reason = inexact_reason or "quantised"
        if case.runtime.precision != DEFAULT_PRECISION:
            inexact_reason = inexact_reason or "half-precision"
        converter = None if case.model.native_format else case.runtime.description.converter
        return output_check.check_outputs(outputs, run.outputs, inexact_reason, case.model.noise_floors, converter)


def compute_reference_outputs(models: Iterable[Model], context: Context) -> ReferenceOutputs:
    """Run the uncached `models` on the controller. This uses its processor, so call it before any timing."""
    models_by_entry = {_get_cache_entry(model): model for model in models}
    runs = {entry: run for entry in models_by_entry if (run := cache.read_record(entry, _ReferenceRun))}
    failures: dict[Path, WorkerError] = {}

    def run_uncached(lease: DeviceLease) -> None:
        factory = JobFactory(lease)
        for entry, model in models_by_entry.items():
            if entry not in runs:
                lease.update_status(f"computing the reference outputs of {model.name}")
                try:
                    runs[entry] = _run_reference(
                        lease, factory.create_job(Case(model, select_own_runtime(model))), entry
                    )
                except WorkerError as error:
                    failures[entry] = error

    if len(runs) < len(models_by_entry):
        run_on_device(CONTROLLER, context, run_uncached)
    return ReferenceOutputs(runs, failures)


def verify_on_controller(case: Case, context: Context) -> ProbedJob:
    """Run `case` once on the controller. Raises DeviceError if it fails or its outputs are wrong."""
    references = compute_reference_outputs([case.model], context)
    return run_on_device(
        CONTROLLER, context, lambda lease: references.verify_job(lease, JobFactory(lease).create_job(case))[0]
    )


def _run_reference(lease: DeviceLease, job: Job, cache_entry: Path) -> _ReferenceRun:
    job = dataclasses.replace(job, model_spec=dataclasses.replace(job.model_spec, disable_optimizations=True))
    probe, outputs = memory.probe_memory(lease.session, job)
    run = _ReferenceRun(list(outputs), probe)
    with cache.create_temp_directory() as directory:
        cache.write_record(directory, run)
        cache.publish_entry(directory, cache_entry)
    return run


def _get_cache_entry(model: Model) -> Path:
    return cache.get_entry_directory("outputs", model.sha256, describe_inputs(model), model.batch)
