"""`bench run`: measures every case on every device, and records each row in the journal."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator, Mapping, Sequence

from devices.errors import DeviceError, WorkerError
from devices.inventory import Device
from harness.cases.case import Case, FailedCase
from harness.context import Context
from harness.measurement import accuracy, health, timing
from harness.measurement.device_pool import DeviceLease, run_on_devices
from harness.measurement.jobs import Job, JobFactory, ProbedJob
from harness.measurement.peak_throughput import create_matmul_jobs, monitor_peak_throughput
from harness.measurement.reference import ReferenceOutputs, compute_reference_outputs
from harness.measurement.scheduler import Scheduler
from harness.run import rows, steady
from harness.run.journal import Journal, RowKey, is_reusable
from harness.run.power import PowerMeter
from harness.run.rows import Checkpoint, Measurement, PlannedCase
from reports.results.records import Process, Row

MAX_COOLDOWN_SECONDS = 10.0  # before each steady-load pass


def measure_cases(
    cases: Sequence[Case | FailedCase],
    devices: Sequence[Device],
    context: Context,
    journal: Journal,
    sustained_seconds: float | None = None,
    measures_power: bool = False,
    measures_percentiles: bool = True,
) -> list[Row]:
    """Return one row per case and device. However the run ends, `journal` holds all that was measured."""
    runs = {
        device.name: _DeviceRun(
            _plan_cases(cases, device, index, journal), journal, sustained_seconds, measures_power, measures_percentiles
        )
        for index, device in enumerate(devices)
    }
    pending_devices = [device for device in devices if runs[device.name].pending]
    try:
        models = [plan.case.model for run in runs.values() for plan in run.pending.values()]
        references = compute_reference_outputs(models, context)
        errors = run_on_devices(
            pending_devices, context, lambda lease: runs[lease.session.device.name].measure_pending(lease, references)
        )
        for device, error in zip(pending_devices, errors, strict=True):
            if isinstance(error, DeviceError):
                runs[device.name].interrupt_pending(str(error))
    except KeyboardInterrupt:
        for run in runs.values():
            run.interrupt_pending("interrupted")
        raise
    finally:
        journal.close()
    return journal.rows


def _plan_cases(
    cases: Sequence[Case | FailedCase], device: Device, device_index: int, journal: Journal
) -> dict[RowKey, PlannedCase]:
    """Return the cases that need the device. Record those that failed earlier or that a resumed run has finished."""
    plans, failed_rows = {}, {}
    for index, case in enumerate(cases):
        if isinstance(case, FailedCase):
            failed_rows[index, device_index] = rows.create_failed_case_row(case, device)
        else:
            plans[index, device_index] = PlannedCase(case, device)
    journal.put_rows(failed_rows)
    return {} if journal.adopt_all({key: plan.to_row() for key, plan in plans.items()}) else plans


class _DeviceRun:
    """The phases of a run on one device. A case leaves `pending` when its final row is in the journal."""

    def __init__(
        self,
        pending: dict[RowKey, PlannedCase],
        journal: Journal,
        sustained_seconds: float | None,
        measures_power: bool,
        measures_percentiles: bool,
    ) -> None:
        self.pending = pending
        self._journal = journal
        self._sustained_seconds = sustained_seconds
        self._measures_power = measures_power
        self._measures_percentiles = measures_percentiles
        self._power_meter: PowerMeter | None = None
        self._steady_seconds: dict[RowKey, float] = {}

    def measure_pending(self, lease: DeviceLease, references: ReferenceOutputs) -> None:
        factory = JobFactory(lease)
        jobs = self._create_jobs(lease, factory)
        matmul_jobs = create_matmul_jobs(factory, jobs.values())
        image_paths = self._upload_evaluation_sets(factory, jobs)
        lease.begin_timing()
        probed_jobs, failures = references.verify_jobs(lease, self._select_pending(jobs))
        self._record_failures(failures)
        accuracies = self._measure_accuracies(lease, probed_jobs, image_paths)
        probed_jobs = {key: job for key, job in probed_jobs.items() if key in self.pending}
        self._steady_seconds = steady.plan_durations(lease, probed_jobs) if self._measures_percentiles else {}
        self._power_meter = PowerMeter(lease) if probed_jobs and self._measures_power else None
        if probed_jobs and self._sustained_seconds:
            self._time_sustained_load(lease, probed_jobs, matmul_jobs, accuracies, self._sustained_seconds)
        elif probed_jobs:
            self._time_interleaved(lease, probed_jobs, matmul_jobs, accuracies)

    def interrupt_pending(self, cause: str) -> None:
        """Mark the pending cases as interrupted, keeping their samples."""
        interrupted_rows = {}
        for key, plan in list(self.pending.items()):
            planned_row = plan.to_row()
            checkpoints = (row for row in self._journal.find_earlier_rows(planned_row) if row.unfinished)
            row = self._journal.get_row(key) or next(checkpoints, planned_row)
            interrupted_rows[key] = rows.mark_interrupted(row, cause)
        self._journal.put_rows(interrupted_rows)

    def _create_jobs(self, lease: DeviceLease, factory: JobFactory) -> dict[RowKey, Job]:
        jobs = {}
        for key, plan in list(self.pending.items()):
            thread_count = factory.get_thread_count(plan.case)
            self.pending[key] = dataclasses.replace(plan, machine=lease.session.machine, thread_count=thread_count)
            with self._catch_failure(key):
                job = factory.create_job(plan.case)
                self.pending[key] = dataclasses.replace(self.pending[key], job=job)
                if not self._adopt_finished_row(key):
                    jobs[key] = job
        return jobs

    def _upload_evaluation_sets(self, factory: JobFactory, jobs: Mapping[RowKey, Job]) -> dict[RowKey, str]:
        image_paths = {}
        for key, job in jobs.items():
            if job.case.evaluation_set:
                with self._catch_failure(key):
                    image_paths[key] = accuracy.upload_images(factory, job.case.evaluation_set)
        return image_paths

    def _measure_accuracies(
        self, lease: DeviceLease, jobs: Mapping[RowKey, ProbedJob], image_paths: Mapping[RowKey, str]
    ) -> dict[RowKey, float]:
        accuracies = {}
        for key in sorted(jobs.keys() & image_paths.keys()):
            with self._catch_failure(key):
                accuracies[key] = accuracy.measure_accuracy(lease, jobs[key], image_paths[key])
        return accuracies

    def _time_interleaved(
        self,
        lease: DeviceLease,
        jobs: Mapping[RowKey, ProbedJob],
        matmul_jobs: Sequence[Job],
        accuracies: Mapping[RowKey, float],
    ) -> None:
        run_id = secrets.token_hex(4)
        resumed = {key: self._find_resumed_processes(key, lease.session.machine.board) for key in jobs}
        with monitor_peak_throughput(lease, matmul_jobs) as monitor:
            for progress in timing.time_jobs(lease, jobs, resumed):
                monitor.sample_throughput()
                self._record_failures(progress.samples.failures)
                if progress.stop_reason is None:
                    self._save_checkpoints(progress.samples.processes)
                    continue
                measurements = {
                    key: Measurement(
                        self.pending[key],
                        result,
                        progress.stop_reason,
                        f"{run_id}-{progress.group_index}",
                        accuracies.get(key),
                        monitor.peak_gmacs.get(result.job.threads),
                    )
                    for key, result in progress.samples.summarize_jobs().items()
                }
                self._finish_measurements(lease, measurements)

    def _time_sustained_load(
        self,
        lease: DeviceLease,
        jobs: Mapping[RowKey, ProbedJob],
        matmul_jobs: Sequence[Job],
        accuracies: Mapping[RowKey, float],
        seconds: float,
    ) -> None:
        # The peak throughput is sampled only beforehand, since nothing else may run between the slices.
        with monitor_peak_throughput(lease, matmul_jobs) as monitor:
            peak_gmacs = monitor.peak_gmacs
        lease.announce_duration("the sustained load", seconds * len(jobs))
        for key, job in jobs.items():
            with self._catch_failure(key):
                result = self._time_sustained_job(lease, key, job, seconds)
                measurement = Measurement(
                    self.pending[key], result, "sustained", None, accuracies.get(key), peak_gmacs.get(job.threads)
                )
                self._finish_measurements(lease, {key: measurement})

    def _time_sustained_job(
        self, lease: DeviceLease, key: RowKey, job: ProbedJob, seconds: float
    ) -> timing.TimingResult:
        meter = self._power_meter
        with meter.monitor_power() if meter else contextlib.nullcontext(lambda: None) as take_mean_watts:

            def record_slice(process: Process) -> None:
                if process.slices:
                    process.slices[-1].health.power_w = take_mean_watts()
                self._save_checkpoints({key: [process]})

            return timing.time_sustained_load(lease, job, seconds, record_slice)

    def _finish_measurements(self, lease: DeviceLease, measurements: Mapping[RowKey, Measurement]) -> None:
        """Record the rows, after the steady-load passes of those that need any."""
        final_rows = {key: measurement.to_row() for key, measurement in measurements.items()}
        steady_keys = [key for key in final_rows if self._power_meter or key in self._steady_seconds]
        self._record_rows({key: row for key, row in final_rows.items() if key not in steady_keys})
        self._save_checkpoints({key: final_rows[key].processes for key in steady_keys})
        for key in steady_keys:
            row, job = final_rows[key], measurements[key].timing.job
            with self._catch_failure(key):
                if seconds := self._steady_seconds.get(key):
                    self._wait_for_cooldown(lease)
                    steady.add_percentiles(row, steady.time_steady_calls(lease, job, seconds))
                if self._power_meter:
                    self._wait_for_cooldown(lease)
                    self._power_meter.add_power(row, job)
                self._record_rows({key: row})

    def _wait_for_cooldown(self, lease: DeviceLease) -> None:
        if not self._sustained_seconds:
            scheduler = Scheduler(lease)
            scheduler.set_retry_budget(min(MAX_COOLDOWN_SECONDS, lease.context.max_seconds or MAX_COOLDOWN_SECONDS))
            scheduler.wait_for_cooldown()

    def _adopt_finished_row(self, key: RowKey) -> bool:
        """Reuse the resumed run's row and return True, if that run finished this measurement."""
        for row in self._journal.find_earlier_rows(self.pending[key].to_row()):
            if self._measures_power and row.power_w is None:
                continue
            if is_reusable(row) and (row.stopped == "sustained") == bool(self._sustained_seconds):
                self._journal.adopt_row(key, row)
                del self.pending[key]
                return True
        return False

    def _find_resumed_processes(self, key: RowKey, board: str | None) -> list[Process]:
        """Return a checkpoint's processes. Slices with a fault are dropped, since the user may have fixed it."""
        earlier_rows = self._journal.find_earlier_rows(self.pending[key].to_row())
        processes = [item for row in earlier_rows if row.unfinished and row.stopped is None for item in row.processes]
        processes = health.drop_slices(
            processes, lambda item: next(iter(health.detect_faults(item.health, board)), None)
        )
        return [process for process in processes if process.valid_slices]

    def _select_pending(self, jobs: Mapping[RowKey, Job]) -> dict[RowKey, Job]:
        return {key: job for key, job in jobs.items() if key in self.pending}

    def _save_checkpoints(self, processes: Mapping[RowKey, Sequence[Process]]) -> None:
        is_sustained = bool(self._sustained_seconds)
        self._journal.put_rows(
            {key: Checkpoint(self.pending[key], items, is_sustained).to_row() for key, items in processes.items()}
        )

    @contextlib.contextmanager
    def _catch_failure(self, key: RowKey) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self._record_failures({key: error})

    def _record_failures(self, failures: Mapping[RowKey, WorkerError]) -> None:
        self._record_rows(
            {key: self.pending[key].to_failed_row(error) for key, error in failures.items() if key in self.pending}
        )

    def _record_rows(self, final_rows: Mapping[RowKey, Row]) -> None:
        for key in final_rows:
            del self.pending[key]
        self._journal.put_rows(final_rows)
