"""The budgets on `call_ms_p99`, `load_ms` and `file_mb`, for a live check and for a row of a results file."""

import math
import statistics
import time
from collections.abc import Sequence

from harness.gate import rules
from harness.gate.rules import Finding, Limits
from harness.measurement import health
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import ProbedJob
from harness.run import steady
from reports.results.percentiles import get_required_count
from reports.results.records import Row

P99_FRACTION = 0.99
Z_95 = 1.96
LOAD_PROCESS_COUNT = 5


def evaluate_p99(sorted_ms: Sequence[float], call_count: int, budget_ms: float) -> list[Finding]:
    """Compare the 95% interval of the 99th percentile with `budget_ms`.

    `sorted_ms` holds the times of `call_count` calls, or evenly spaced quantiles of them. The interval is between two
    order statistics, so it assumes no distribution.
    """
    if call_count < get_required_count(99):
        cause = f"it needs {get_required_count(99)} calls, and {call_count} were timed; raise --max-time"
        return [_create_unchecked_finding("call_ms_p99", budget_ms, cause)]
    margin = Z_95 * math.sqrt(P99_FRACTION * (1 - P99_FRACTION) / call_count)
    ranks = (  # the bounds are rounded outwards
        math.floor(len(sorted_ms) * (P99_FRACTION - margin)),
        math.ceil(len(sorted_ms) * P99_FRACTION),
        math.ceil(len(sorted_ms) * (P99_FRACTION + margin + 1 / call_count)),
    )
    low, value, high = (sorted_ms[min(len(sorted_ms), rank) - 1] for rank in ranks)
    if high <= budget_ms:
        return []
    if low > budget_ms:
        return [Finding("regression", f"call_ms_p99={value:.3g} is over the budget of {budget_ms:g}")]
    reason = f"call_ms_p99={value:.3g} does not differ significantly from the budget of {budget_ms:g}; raise --max-time"
    return [Finding("inconclusive", reason, is_budget=True)]


def evaluate_row(row: Row, limits: Limits) -> list[Finding]:
    """Return the findings for a row of a results file. A figure that it lacks makes its budget inconclusive."""
    findings = _evaluate_value("file_mb", row.file_mb, limits.file_mb)
    if row.spoiled:
        return findings + _list_unchecked_times(limits, row.spoiled)
    findings += _evaluate_value("load_ms", row.load_ms, limits.load_ms)
    if limits.call_ms_p99 and row.steady_call_count:
        findings += evaluate_p99(row.steady_call_ms, row.steady_call_count, limits.call_ms_p99)
    else:
        findings += _evaluate_value("call_ms_p99", None, limits.call_ms_p99)
    return findings


def measure_findings(lease: DeviceLease, job: ProbedJob, limits: Limits, limit_seconds: float) -> list[Finding]:
    """Measure what `limits` has budgets for, with `limit_seconds` of timing. Raises WorkerError if a worker fails."""
    findings = _evaluate_value("file_mb", job.file_mb, limits.file_mb)
    if limits.load_ms:
        load_ms = _measure_load_ms(lease, job, limits.load_ms)
        idle_health = health.get_idle_health(lease.session.read_sensors())
        if faults := health.detect_faults(idle_health, lease.session.machine.board):
            return findings + _list_unchecked_times(limits, faults)
        findings += _evaluate_value("load_ms", load_ms, limits.load_ms)
    if limits.call_ms_p99:
        findings += _measure_p99_findings(lease, job, limits.call_ms_p99, limit_seconds)
    return findings


def _list_unchecked_times(limits: Limits, faults: Sequence[str]) -> list[Finding]:
    budgets = {"call_ms_p99": limits.call_ms_p99, "load_ms": limits.load_ms}
    return [
        _create_unchecked_finding(key, value, f"{faults[0]} on the device") for key, value in budgets.items() if value
    ]


def _measure_load_ms(lease: DeviceLease, job: ProbedJob, budget_ms: float) -> float:
    """Return the median load time of new processes. It stops once most of LOAD_PROCESS_COUNT agree on the budget."""
    samples: list[float] = []
    over_count = 0
    while max(over_count, len(samples) - over_count) <= LOAD_PROCESS_COUNT // 2:
        with lease.session.start_worker(job.runtime.location, may_fork=False) as worker:
            samples.append(1000 * worker.load_model(job.model_spec, 0, job.base_timeout_seconds).model_load_seconds)
        over_count += samples[-1] > budget_ms
    return statistics.median(samples)


def _measure_p99_findings(lease: DeviceLease, job: ProbedJob, budget_ms: float, limit_seconds: float) -> list[Finding]:
    """Add loops of doubling length until the finding is conclusive or `limit_seconds` have passed."""
    deadline, seconds = time.monotonic() + limit_seconds, steady.choose_default_seconds(job, has_budget=True)
    result = steady.LoopResult()
    while True:
        remaining_seconds = max(0.0, deadline - time.monotonic())
        result = result.merge_with(steady.time_steady_calls(lease, job, min(seconds, remaining_seconds)))
        if result.faults:
            return [_create_unchecked_finding("call_ms_p99", budget_ms, f"{result.faults[0]} on the device")]
        findings = evaluate_p99(result.get_sorted_ms(), len(result.samples), budget_ms)
        if rules.is_conclusive(findings) or time.monotonic() >= deadline:
            return findings
        seconds *= 2


def _evaluate_value(key: str, value: float | None, budget: float | None) -> list[Finding]:
    if budget is None:
        return []
    if value is None:
        return [_create_unchecked_finding(key, budget, "the row lacks it; measure it with `bench run --suite`")]
    return [Finding("regression", f"{key}={value:.4g} is over the budget of {budget:g}")] if value > budget else []


def _create_unchecked_finding(key: str, budget: float, cause: str) -> Finding:
    return Finding("inconclusive", f"budget {key}={budget:g} was not checked: {cause}", is_budget=True)
