"""The thresholds and budgets that apply to each model, from the command line and the suite file."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from exporters.spelling import find_closest_match
from harness.cases import suites
from harness.cases.suites import ANY_DEVICE, BUDGET_KEYS, Budget, SuiteEntry
from harness.errors import UsageError
from harness.gate.rules import Limits

ANY_MODEL = "*"


@dataclass(frozen=True)
class Policy:
    """The limits from --threshold, --max-ms and --max-memory."""

    thresholds: dict[str, float] = field(default_factory=dict)  # by model name or ANY_MODEL
    max_ms: float | None = None
    max_mb: float | None = None

    @classmethod
    def from_options(cls, threshold_options: Sequence[str], max_ms: float | None, max_mb: float | None) -> "Policy":
        """Parse `threshold_options`, whose items have the form [MODEL=]PERCENT."""
        parts = (text.rpartition("=") for text in threshold_options)
        return cls({name or ANY_MODEL: suites.parse_threshold(value) for name, _, value in parts}, max_ms, max_mb)

    def validate_model_names(self, model_names: Collection[str]) -> None:
        """Raise UsageError if a threshold is set for a model that is not in `model_names`."""
        for name in self.thresholds:
            if name != ANY_MODEL and name not in model_names:
                suggestion = find_closest_match(name, model_names)
                raise UsageError(f"--threshold names the unknown model {name!r}; did you mean {suggestion}?")

    def get_limits(self, model: str, entry: SuiteEntry | None, device: str, default_threshold: float) -> Limits:
        """Return the most specific threshold and the lowest budgets that apply to `model` on `device`."""
        general_threshold = self.thresholds.get(ANY_MODEL, default_threshold)
        threshold = self.thresholds.get(model) or (entry and entry.threshold) or general_threshold
        budgets = [entry.budgets[name] for name in (device, ANY_DEVICE) if entry and name in entry.budgets]
        budget = combine_budgets([*budgets, Budget(self.max_ms, self.max_mb)])
        return Limits(threshold, **vars(budget))


def combine_budgets(budgets: Sequence[Budget]) -> Budget:
    """Return the minimum of each limit in `budgets`."""
    return Budget(
        *(min(filter(None, (getattr(budget, key) for budget in budgets)), default=None) for key in BUDGET_KEYS)
    )


def validate_budget_devices(entries: Iterable[SuiteEntry], device_names: Collection[str]) -> None:
    """Raise UsageError for a budget whose device is not in `device_names`, since a typo would silently disable it."""
    for entry in entries:
        for name in entry.budgets:
            if name != ANY_DEVICE and name not in device_names:
                raise UsageError(
                    f"{entry.request.name} has a budget for {name!r}, which is not in the inventory; "
                    f"did you mean {find_closest_match(name, device_names)}?"
                )
