"""Times the old and the new case of each model side by side, until the verdict is final."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from devices.errors import DeviceError, WorkerError
from devices.inventory import Device
from harness.cases.case import Case
from harness.cases.suites import SuiteEntry
from harness.context import Context
from harness.gate import figure_budgets, rules
from harness.gate.policy import Policy
from harness.gate.rules import Finding, Limits
from harness.measurement import health
from harness.measurement.comparison import NEW, OLD, ComparisonError, PairedComparison, iter_comparisons
from harness.measurement.device_pool import DeviceLease, run_on_devices
from harness.measurement.jobs import Job, JobFactory, ProbedJob
from harness.measurement.reference import ReferenceOutputs, compute_reference_outputs
from harness.measurement.scheduler import Scheduler
from harness.measurement.timing import TimingResult
from harness.run.rows import PlannedCase
from reports.results import comparability
from reports.views.verdicts import ModelMeasurement, Verdict

# The default time limit per model allows MAX_PAIR_COUNT pairs of processes, and at least MIN_LIMIT_SECONDS.
MAX_PAIR_COUNT = 25
MIN_LIMIT_SECONDS = 60.0


@dataclass(frozen=True)
class CasePair:
    name: str
    entry: SuiteEntry | None  # the current one, for its threshold and budgets
    cases: tuple[Case, Case] | str  # old and new, or why they cannot be compared


@dataclass(frozen=True)
class _ModelCheck:
    """One model on one device."""

    name: str
    limits: Limits
    old: ProbedJob | None  # None: identical to `new`
    new: ProbedJob


def check_pairs(
    pairs: Sequence[CasePair], devices: Sequence[Device], policy: Policy, context: Context
) -> list[Verdict]:
    """Return one verdict per pair and device, ordered by pair."""
    models = [case.model for pair in pairs if not isinstance(pair.cases, str) for case in pair.cases]
    references = compute_reference_outputs(models, context)
    verdicts: dict[tuple[int, str], Verdict] = {}

    def get_limits(pair: CasePair, device: Device) -> Limits:
        return policy.get_limits(pair.name, pair.entry, device.name, rules.PAIRED_THRESHOLD)

    def check_device(lease: DeviceLease) -> None:
        device = lease.session.device
        limits = [get_limits(pair, device) for pair in pairs]
        for index, outcome in _iter_outcomes(lease, pairs, limits, references, len(devices)):
            if isinstance(outcome, str):
                outcome = rules.create_failed_verdict(pairs[index].name, device.name, limits[index], outcome)
            verdicts[index, device.name] = outcome

    errors: list[DeviceError | None] = run_on_devices(devices, context, check_device)
    return [
        verdicts.get((index, device.name))
        or rules.create_failed_verdict(pair.name, device.name, get_limits(pair, device), error)
        for index, pair in enumerate(pairs)
        for device, error in zip(devices, errors, strict=True)
    ]


def _iter_outcomes(
    lease: DeviceLease,
    pairs: Sequence[CasePair],
    limits: Sequence[Limits],
    references: ReferenceOutputs,
    device_count: int,
) -> Iterator[tuple[int, Verdict | str]]:
    """Yield each pair's index with its verdict or the reason for its failure, as soon as that is known."""
    factory = JobFactory(lease)
    jobs: dict[tuple[int, str], Job] = {}
    for index, pair in enumerate(pairs):
        try:
            jobs |= {(index, role): job for role, job in _create_jobs(factory, pair, lease.session.device).items()}
        except WorkerError as error:
            yield index, str(error)
    lease.begin_timing()
    probed_jobs, failures = references.verify_jobs(lease, jobs)
    checks = {}
    for index in dict.fromkeys(index for index, _ in jobs):
        if failed_role := next((role for role in (NEW, OLD) if (index, role) in failures), None):
            yield index, f"{failed_role}: {failures[index, failed_role]}"
        else:
            old, new = probed_jobs.get((index, OLD)), probed_jobs[index, NEW]
            checks[index] = _ModelCheck(pairs[index].name, limits[index], old, new)
    comparison_count = device_count * max(1, sum(check.old is not None for check in checks.values()))
    scheduler = Scheduler(lease)
    for finished_count, (index, check) in enumerate(checks.items()):
        generation_seconds = scheduler.estimate_generation_seconds([job for job in (check.old, check.new) if job])
        limit_seconds = max(MIN_LIMIT_SECONDS, MAX_PAIR_COUNT * generation_seconds)
        if lease.context.max_seconds:  # time that one model does not use goes to the following ones
            limit_seconds = (lease.context.max_seconds - scheduler.get_elapsed_seconds()) / (
                len(checks) - finished_count
            )
        try:
            findings, comparison = _collect_all_findings(lease, scheduler, check, comparison_count, limit_seconds)
        except WorkerError as error:
            yield index, f"{error.role if isinstance(error, ComparisonError) else NEW}: {error}"
        else:
            yield index, _create_verdict(lease, check, findings, comparison)


def _create_jobs(factory: JobFactory, pair: CasePair, device: Device) -> dict[str, Job]:
    """Return the jobs by role, without the old one if it is identical. Raises WorkerError if incomparable."""
    if isinstance(pair.cases, str):
        raise WorkerError(pair.cases)
    old, new = map(factory.create_job, pair.cases)
    old_row, new_row = (PlannedCase(job.case, device, job=job).to_row() for job in (old, new))
    if differences := comparability.find_differences(old_row, new_row, comparability.COMPARABLE_KEYS):
        raise WorkerError(comparability.describe_differences(pair.name, differences, "the old model", "the new model"))
    is_unchanged = comparability.is_same_case(old_row, new_row, comparability.EXECUTION_KEYS)
    return {NEW: new} if is_unchanged else {OLD: old, NEW: new}


def _collect_all_findings(
    lease: DeviceLease, scheduler: Scheduler, check: _ModelCheck, comparison_count: int, limit_seconds: float
) -> tuple[list[Finding], PairedComparison | None]:
    """Compare the times, then measure the other budgets. With --max-time, a percentile gets at least half of it."""
    start_seconds = scheduler.get_elapsed_seconds()
    is_shared = bool(check.limits.call_ms_p99 and lease.context.max_seconds)
    findings, comparison = _collect_findings(lease, scheduler, check, comparison_count, limit_seconds / (1 + is_shared))
    if is_shared:
        limit_seconds -= scheduler.get_elapsed_seconds() - start_seconds
    return findings + figure_budgets.measure_findings(lease, check.new, check.limits, limit_seconds), comparison


def _collect_findings(
    lease: DeviceLease, scheduler: Scheduler, check: _ModelCheck, comparison_count: int, limit_seconds: float
) -> tuple[list[Finding], PairedComparison | None]:
    """Time the model until the findings are conclusive, a health fault persists, or `limit_seconds` have passed."""
    scheduler.set_retry_budget(limit_seconds)
    if check.old is None and check.limits.ms_per_image is None:
        return rules.evaluate_faults(scheduler.wait_for_cooldown()), None
    if limit_seconds > MIN_LIMIT_SECONDS:
        lease.announce_duration(f"checking {check.name}", limit_seconds)
    lease.update_status(f"checking {check.name}")
    comparisons = iter_comparisons(scheduler, check.old, check.new, rules.compute_alpha(comparison_count))
    while True:
        comparison = next(comparisons)
        if faults := health.detect_faults(comparison.aggregate_health(), lease.session.machine.board):
            return rules.evaluate_faults(faults, check.limits.ms_per_image), comparison
        findings = _evaluate_samples(comparison, check.limits)
        if rules.is_conclusive(findings) or comparison.elapsed_seconds > limit_seconds:
            return findings, comparison
        lease.update_status(f"checking {check.name}, {comparison.pair_count} pairs of processes so far")


def _evaluate_samples(comparison: PairedComparison, limits: Limits) -> list[Finding]:
    budget_findings = rules.evaluate_time_budget(comparison.new.ms_per_image, limits.ms_per_image)
    if comparison.old is None:
        return budget_findings
    if comparison.ratio is None:
        return [Finding("inconclusive", "the old and the new model never ran at the same clock")]
    return rules.evaluate_slowdown(comparison.ratio, limits.threshold) + budget_findings


def _create_verdict(
    lease: DeviceLease, check: _ModelCheck, findings: list[Finding], comparison: PairedComparison | None
) -> Verdict:
    machine, old_job = lease.session.machine, check.old or check.new
    timing_health = comparison.aggregate_health() if comparison else health.aggregate_health([])
    ratio = comparison.ratio if comparison else None
    verdict = Verdict(
        model=check.name,
        device=lease.session.device.name,
        verdict="pass",
        threshold=100 * check.limits.threshold,
        pairs=comparison.pair_count if comparison and ratio else 0,
        warnings=[*check.new.warnings, *health.get_health_warnings(timing_health, machine, check.new.threads)],
        emulated=machine.emulated,
        old=_to_measurement(old_job, (comparison.old or comparison.new) if comparison else None),
        new=_to_measurement(check.new, comparison.new if comparison else None),
    )
    memory_findings = rules.evaluate_memory(old_job.probe.memory_mb, check.new.probe.memory_mb, check.limits.memory_mb)
    return rules.apply_findings(verdict, findings + memory_findings, ratio, "pass" if check.old else "unchanged")


def _to_measurement(job: ProbedJob, timing: TimingResult | None) -> ModelMeasurement:
    return ModelMeasurement(
        model=job.case.model.name,
        runtime=f"{job.case.runtime.name} {job.runtime.version}",
        batch=job.case.model.batch,
        threads=job.threads,
        flops=job.case.model.counts.flops,
        ms_per_image=timing.ms_per_image.value if timing else None,
        memory_mb=job.probe.memory_mb,
    )
