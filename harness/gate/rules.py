"""Pure functions that derive a verdict from measurements and limits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from harness.errors import ExitCode, select_exit_code
from harness.measurement.stats import Estimate
from reports.views.verdicts import Outcome, Verdict

PAIRED_THRESHOLD = 0.03
RESULTS_FILE_THRESHOLD = 0.25  # speed drifts by 10-20% between runs, which unpaired measurements cannot cancel
FALSE_POSITIVE_RATE = 0.01  # per run, for any number of models
MAX_MEMORY_GROWTH_FRACTION, MAX_MEMORY_GROWTH_MB = 0.10, 5.0  # a regression exceeds both

_EXIT_CODES = {"regression": ExitCode.REGRESSION, "failed": ExitCode.FAILED, "inconclusive": ExitCode.INCONCLUSIVE}


@dataclass(frozen=True)
class Limits:
    """The slowdown threshold and the budgets of one model on one device."""

    threshold: float
    ms_per_image: float | None = None
    memory_mb: float | None = None
    call_ms_p99: float | None = None
    load_ms: float | None = None
    file_mb: float | None = None


@dataclass(frozen=True)
class Finding:
    """A result that prevents the verdict `pass`."""

    outcome: Literal["regression", "inconclusive"]
    reason: str
    is_budget: bool = False


def compute_alpha(comparison_count: int) -> float:
    """Return the error rate of each two-sided interval. It is doubled, since only the lower bound causes a failure."""
    return 2 * FALSE_POSITIVE_RATE / comparison_count


def evaluate_slowdown(ratio: Estimate, threshold: float) -> list[Finding]:
    """Evaluate `ratio` (new time / old time). If it meets the conditions of both, regression overrides pass."""
    if ratio.low is not None and ratio.low > 1 and ratio.value >= 1 + threshold / 2:
        return [Finding("regression", f"{ratio.value - 1:.1%} slower")]
    if ratio.high is None:
        cause = "too few processes for an interval"
    elif ratio.high < 1 + threshold:
        return []
    else:
        cause = f"the new model may be up to {ratio.high - 1:.1%} slower"
    return [Finding("inconclusive", f"{cause}; allow more time with --max-time")]


def evaluate_time_budget(ms_per_image: Estimate, budget_ms: float | None) -> list[Finding]:
    if budget_ms is None or (ms_per_image.high is not None and ms_per_image.high <= budget_ms):
        return []
    description = f"{ms_per_image.value:.3g} ms per image"
    if ms_per_image.low is not None and ms_per_image.low > budget_ms:
        return [Finding("regression", f"{description} is over the budget of {budget_ms:g} ms")]
    reason = f"{description} does not differ significantly from the budget of {budget_ms:g} ms"
    return [Finding("inconclusive", reason, is_budget=True)]


def evaluate_memory(old_mb: float, new_mb: float, budget_mb: float | None) -> list[Finding]:
    findings = []
    if new_mb - old_mb > max(MAX_MEMORY_GROWTH_FRACTION * old_mb, MAX_MEMORY_GROWTH_MB):
        findings.append(Finding("regression", f"memory grew from {old_mb:.1f} to {new_mb:.1f} MB"))
    if budget_mb is not None and new_mb > budget_mb:
        findings.append(Finding("regression", f"{new_mb:.1f} MB of memory is over the budget of {budget_mb:g} MB"))
    return findings


def evaluate_faults(faults: Iterable[str], budget_ms: float | None = None) -> list[Finding]:
    """Return the findings for health `faults`. They replace all time findings, since a fault invalidates the times."""
    findings = [
        Finding("inconclusive", f"{fault} on the device; fix that and check again") for fault in dict.fromkeys(faults)
    ]
    if findings and budget_ms:
        findings.append(Finding("inconclusive", f"budget ms_per_image={budget_ms:g} was not checked", is_budget=True))
    return findings


def is_conclusive(findings: Sequence[Finding]) -> bool:
    """Return True if `findings` give a final verdict."""
    return select_outcome(findings) != "inconclusive"


def select_outcome(findings: Sequence[Finding], default_outcome: Outcome = "pass") -> Outcome:
    """Return the most severe outcome of `findings`, or `default_outcome` if there are none."""
    outcomes = {finding.outcome for finding in findings}
    return "regression" if "regression" in outcomes else "inconclusive" if outcomes else default_outcome


def apply_findings(
    verdict: Verdict, findings: Sequence[Finding], ratio: Estimate | None, default_outcome: Outcome = "pass"
) -> Verdict:
    """Return a copy of `verdict` with the outcome and reasons of `findings`, and `ratio` as a change in percent."""
    outcome = select_outcome(findings, default_outcome)
    ratios = (ratio.value, ratio.low, ratio.high) if ratio else (None, None, None)
    change, low, high = (None if value is None else 100 * (value - 1) for value in ratios)
    reasons = [finding.reason for finding in findings if finding.outcome == outcome]
    update = {"verdict": outcome, "reasons": reasons, "change": change, "change_low": low, "change_high": high}
    budget_warnings = [finding.reason for finding in findings if finding.is_budget and finding.outcome != outcome]
    return verdict.model_copy(update=update | {"warnings": verdict.warnings + budget_warnings})


def create_failed_verdict(model: str, device: str, limits: Limits, reason: object) -> Verdict:
    return Verdict(
        model=model, device=device, verdict="failed", threshold=100 * limits.threshold, reasons=[str(reason)]
    )


def get_exit_code(verdicts: Sequence[Verdict]) -> ExitCode:
    """Return the most severe exit code of `verdicts`. A check without verdicts has failed."""
    if not verdicts:
        return ExitCode.FAILED
    return select_exit_code(_EXIT_CODES.get(verdict.verdict, ExitCode.OK) for verdict in verdicts)
