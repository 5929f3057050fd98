"""Converts the states of a case (planned, checkpointed, failed or measured) to rows of a results file."""

import dataclasses
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache

from devices.agent.messages import MachineInfo
from devices.inventory import Device
from harness.cases.case import Case, FailedCase, describe_inputs
from harness.measurement import health
from harness.measurement.jobs import Job
from harness.measurement.timing import StopReason, TimingResult
from reports.results.records import Machine, Process, Published, Row

RESUME_ADVICE = "repeat the command with --resume to continue"


@dataclass(frozen=True)
class PlannedCase:
    """A case on a device. The optional fields become known as the device is set up."""

    case: Case
    device: Device
    machine: MachineInfo | None = None
    thread_count: int | None = None
    job: Job | None = None

    def to_row(self) -> Row:
        """Return a row that identifies the measurement. Its status is "failed", since it has no figures."""
        case = self.job.case if self.job else self.case  # the job may use the fallback runtime
        model, metadata = self.case.model, self.case.model.metadata
        row = _create_row(model.name, case, self.device)
        row.model_hash, row.inputs, row.batch = model.sha256, describe_inputs(model), model.batch
        row.macs, row.flops, row.params = model.counts.macs, model.counts.flops, model.counts.params
        row.family, row.width, row.dataset = metadata.family, metadata.width, metadata.dataset
        row.fidelity, row.trained = metadata.fidelity, metadata.trained
        row.published = Published(**dataclasses.asdict(metadata.published)) if metadata.published else None
        row.accuracy_data = case.evaluation_set.description if case.evaluation_set else None
        if tuning := case.tuning:
            row.variant, row.model_hash, row.threads = tuning.variant, tuning.sha256, tuning.threads
            row.settings = {key: value for key, value in tuning.settings.items() if isinstance(value, int | str)}
            row.output_error, row.top1_agreement = tuning.output_error, tuning.top1_agreement
        if self.machine:
            row.machine, row.threads = to_machine_record(self.machine), self.thread_count
        if self.job:
            runtime = self.job.runtime
            row.runtime_version, row.provider = runtime.version, ",".join(runtime.providers)
            row.threads, row.file_mb = self.job.threads, self.job.file_mb
            if self.job.model_spec.per_image and model.batch > 1:
                row.settings = {"per_image": True}
        return row

    def to_failed_row(self, error: Exception) -> Row:
        row = self.to_row()
        row.message = str(error)
        return row


@dataclass(frozen=True)
class Checkpoint:
    """The samples of an unfinished measurement, which `--resume` continues from."""

    plan: PlannedCase
    processes: Sequence[Process]
    is_sustained: bool

    def to_row(self) -> Row:
        row = self.plan.to_row()
        row.processes, row.stopped = list(self.processes), "sustained" if self.is_sustained else None
        return mark_interrupted(row, "the run was interrupted")


@dataclass(frozen=True)
class Measurement:
    """A finished measurement."""

    plan: PlannedCase
    timing: TimingResult
    stop_reason: StopReason
    comparison_id: str | None  # shared by the cases that were timed side by side
    accuracy: float | None
    peak_gmacs: float | None

    def to_row(self) -> Row:
        row, timing, job, machine = self.plan.to_row(), self.timing, self.timing.job, self.plan.machine
        assert machine
        row.status, row.stopped, row.comparison = "ok", self.stop_reason, self.comparison_id
        row.ms_per_image, row.ms_low, row.ms_high = dataclasses.astuple(timing.ms_per_image)
        row.levelled_error, row.processes = timing.summary.drift_corrected_error, list(timing.processes)
        row.memory_mb, row.peak_mb = round(job.probe.memory_mb, 2), round(job.probe.peak_mb, 2)
        row.load_ms, row.first_call_ms = map(_to_ms, (job.probe.model_load_seconds, job.probe.first_call_seconds))
        row.accuracy, row.peak_gmacs = self.accuracy, self.peak_gmacs
        row.health = health.aggregate_health(timing.valid_slices).model_copy(update={"clock_mhz": timing.clock_mhz})
        row.spoiled = health.detect_faults(row.health, machine.board)
        row.warnings = [*job.warnings, *health.get_health_warnings(row.health, machine, job.threads)]
        if job.case.tuning and job.case.tuning.machine_id not in (None, machine.id):
            row.warnings.append("tuned on another machine")
        if job.threads > machine.cores:
            row.warnings.append(f"{job.threads} threads on {machine.cores} physical cores")
        return row


def create_failed_case_row(case: FailedCase, device: Device) -> Row:
    row = _create_row(case.name, case, device)
    row.batch, row.message = case.batch, case.reason
    return row


def mark_interrupted(row: Row, cause: str) -> Row:
    """Return a copy of `row` that `--resume` will continue."""
    message = f"{cause}; {RESUME_ADVICE}" if row.machine else cause
    return row.model_copy(update={"status": "failed", "message": message, "unfinished": True, "date": _format_now()})


def to_machine_record(machine: MachineInfo) -> Machine:
    return Machine.model_validate(machine, from_attributes=True)


def _create_row(model_name: str, case: Case | FailedCase, device: Device) -> Row:
    return Row(
        model=model_name,
        device=device.name,
        label=device.label,
        runtime=case.runtime.label,
        runtime_version=case.runtime.version,
        threads=case.threads or device.threads,
        date=_format_now(),
        commit=get_git_commit(),
        status="failed",
        optional=case.runtime.origin == "all",
    )


def _to_ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 4)


def _format_now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@cache
def get_git_commit() -> str | None:
    try:
        process = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout.strip()
