"""The result records and tables of `bench compare`. reports.analysis computes the records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from reports.rendering.tables import Column, Table
from reports.results.records import Row
from reports.views import formatting
from reports.views.formatting import UNKNOWN, format_significant
from reports.views.notes import describe_device, get_row_warnings, group_notes

CostMetric = Literal["flops", "macs"]
COST_NAMES = {"flops": "FLOPs", "macs": "MACs"}
COST_UNITS = {
    "flops": "MACs + 2 per BatchNorm element + 1 per activation element + 1 per pooling input",
    "macs": "multiply-adds of convolutions, matrix products and recurrent cells",
}


@dataclass(frozen=True)
class CostPoint:
    """A timed case with a known cost."""

    name: str
    row: Row
    cost: int
    ms: float
    gmacs: float | None  # achieved GMAC/s
    share_of_peak: float | None


@dataclass(frozen=True)
class PowerLawFit:
    """ms = scale * cost ** exponent, by least squares on the logarithms."""

    count: int
    spearman: float
    scale: float
    exponent: float
    exponent_error: float  # 95% half-width
    r_squared: float

    def predict_ms(self, cost: float) -> float:
        return float(self.scale * cost**self.exponent)


@dataclass(frozen=True)
class Reversal:
    """A pair in which `slower` has a lower cost than `faster` but a significantly higher latency."""

    slower: CostPoint
    faster: CostPoint


@dataclass(frozen=True)
class LatencySeries:
    """The models timed with the same settings on one device."""

    settings: str
    points: list[CostPoint]  # sorted by cost
    fit: PowerLawFit | None
    reversals: list[Reversal]  # all reversals, or only the largest of each slower model
    reversal_count: int


@dataclass(frozen=True)
class DeviceRatio:
    """One model's time on a device, divided by its time on the reference device."""

    name: str
    device: str
    reference: str
    rows: tuple[Row, Row]
    value: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class FrontierPoint:
    name: str
    row: Row
    ms: float
    accuracy: float
    is_optimal: bool  # Pareto-optimal in time and accuracy


@dataclass(frozen=True)
class Frontier:
    """The models evaluated on the same data and timed at the same batch size on one device."""

    title: str
    models: list[FrontierPoint]  # sorted by time


@dataclass(frozen=True)
class TimedCase:
    device: str
    name: str
    row: Row
    ms: float


@dataclass(frozen=True)
class EnergySeries:
    """The cases of one device whose energy came from the same power source. Sources cover different components."""

    device: str
    power_source: str
    cases: list[TimedCase]  # sorted by time

    @property
    def title(self) -> str:
        return f"Energy against latency on {self.device}"


@dataclass(frozen=True)
class RuntimeGroup:
    """One model's times on one device with the same batch and threads. Each case is named after its runtime."""

    name: str
    cases: list[TimedCase]  # sorted by time


@dataclass(frozen=True)
class Comparison:
    cost_metric: CostMetric
    rows: dict[str, list[Row]]  # by device heading, like `series`
    series: dict[str, list[LatencySeries]]
    ratios: list[DeviceRatio]
    frontiers: list[Frontier]
    energy_series: list[EnergySeries]
    runtime_groups: dict[str, list[RuntimeGroup]]
    exclusion_notes: list[str]

    @property
    def has_several_runtimes(self) -> bool:
        """True if a model ran on more than one runtime, on one device or across devices."""
        cases = [case for groups in self.runtime_groups.values() for group in groups for case in group.cases]
        return len({(case.row.model, case.row.runtime) for case in cases}) > len({case.row.model for case in cases})


def describe_fit(fit: PowerLawFit, cost_metric: CostMetric) -> str:
    return (
        f"rank correlation (Spearman) {fit.spearman:.2f}; time grows as {COST_NAMES[cost_metric]} to the power "
        f"{fit.exponent:.2f} ±{fit.exponent_error:.2f}, R squared {fit.r_squared:.2f}, over {fit.count} models"
    )


def describe_batch_and_threads(rows: Sequence[Row]) -> str:
    batches, thread_counts = (
        ", ".join(dict.fromkeys(str(getattr(row, key) or UNKNOWN) for row in rows)) for key in ("batch", "threads")
    )
    return f"Batch {batches}; threads {thread_counts}"


def build_comparison_tables(comparison: Comparison) -> list[Table]:
    costs = [
        point.cost for all_series in comparison.series.values() for series in all_series for point in series.points
    ]
    prefix = formatting.select_count_prefix(costs)
    tables = []
    for device, all_series in comparison.series.items():
        for series in all_series:
            tables.append(_build_latency_table(device, series, comparison.cost_metric, prefix))
            if series.reversals:
                tables.append(_build_reversal_table(device, series, comparison.cost_metric))
    if comparison.ratios:
        tables.append(_build_ratio_table(comparison.ratios))
    return [
        *tables,
        *map(_build_frontier_table, comparison.frontiers),
        *map(_build_energy_table, comparison.energy_series),
    ]


def _build_latency_table(device: str, series: LatencySeries, cost_metric: CostMetric, si_prefix: str) -> Table:
    unit = COST_NAMES[cost_metric]
    headers = (f"{si_prefix}{unit}", "Time (ms/image)", "GMAC/s", "Share of peak")
    cells = [
        [
            point.name,
            formatting.format_count(point.cost, si_prefix),
            formatting.format_latency(point.row),
            format_significant(point.gmacs),
            UNKNOWN if point.share_of_peak is None else f"{point.share_of_peak:.1%}",
        ]
        for point in series.points
    ]
    rows = [point.row for point in series.points]
    peaks = [row.peak_gmacs for row in rows if row.peak_gmacs]
    peak = (
        " to ".join(dict.fromkeys(map(format_significant, (min(peaks), max(peaks))))) + " GMAC/s" if peaks else UNKNOWN
    )
    no_interval_count = sum(row.ms_low is None and not row.spoiled for row in rows)
    warning = f" {no_interval_count} of {len(rows)} rows have no interval; run them with a longer --max-time."
    notes = [
        f"Fit: {describe_fit(series.fit, cost_metric)}."
        if series.fit
        else "No fit: it requires 3 clean rows with varying cost and time.",
        f"Pairs where the model with fewer {unit} is significantly slower: {series.reversal_count}."
        + (warning if no_interval_count else ""),
        f"Peak throughput, measured with a large matrix multiplication: {peak}.",
        *group_notes({device: rows}, get_row_warnings),
        describe_device(device, rows),
    ]
    columns = [Column("Model"), *(Column(header, True) for header in headers)]
    return Table(f"Latency against {unit} on {device}: {series.settings}", columns, cells, notes)


def _build_reversal_table(device: str, series: LatencySeries, cost_metric: CostMetric) -> Table:
    unit = COST_NAMES[cost_metric]
    columns = [Column("Model"), Column("Against"), Column(f"Fewer {unit}", True), Column("Time ratio", True)]
    pairs = [(pair.slower, pair.faster) for pair in series.reversals]
    cells = [
        [
            slower.name,
            faster.name,
            f"{format_significant(100 * (1 - slower.cost / faster.cost), 2)}%",
            f"{slower.ms / faster.ms:.2f}",
        ]
        for slower, faster in pairs
    ]
    notes = []
    if len(cells) < series.reversal_count:
        notes.append(f"Worst pair per model; `bench compare --all-pairs` lists all {series.reversal_count}.")
    return Table(f"Fewer {unit} but significantly slower on {device}", columns, cells, notes, key_column_count=2)


def _build_ratio_table(ratios: list[DeviceRatio]) -> Table:
    columns = [
        Column("Model"),
        Column("Devices"),
        Column("Threads"),
        Column("Ratio", True),
        Column("95% interval", True),
    ]
    cells = [
        [
            ratio.name,
            f"{ratio.device} / {ratio.reference}",
            " / ".join(str(row.threads or UNKNOWN) for row in ratio.rows),
            format_significant(ratio.value),
            " to ".join(map(format_significant, ratio.interval)) if ratio.interval else UNKNOWN,
        ]
        for ratio in ratios
    ]
    notes = ["Same model file and batch size. The interval treats the two measurements as independent."]
    return Table("Time on one device divided by time on another", columns, cells, notes)


def _build_frontier_table(frontier: Frontier) -> Table:
    columns = [Column("Model"), Column("Time (ms/image)", True), Column("Accuracy (%)", True), Column("On frontier")]
    cells = [
        [model.name, formatting.format_latency(model.row), f"{model.accuracy:.2f}", "yes" if model.is_optimal else "no"]
        for model in frontier.models
    ]
    notes = ["On the frontier: no other model is both as fast and as accurate."]
    return Table(frontier.title, columns, cells, notes)


def _build_energy_table(series: EnergySeries) -> Table:
    headers = ("Time (ms/image)", "Power (W)", "Energy (mJ/image)")
    cells = [
        [
            case.name,
            formatting.format_latency(case.row),
            *map(format_significant, (case.row.power_w, case.row.mj_per_image)),
        ]
        for case in series.cases
    ]
    notes = [f"Power source: {series.power_source}. Energy includes the idle power."]
    return Table(series.title, [Column("Model"), *(Column(header, True) for header in headers)], cells, notes)
