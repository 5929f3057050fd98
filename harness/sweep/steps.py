"""Runs the five steps of a sweep: candidate selection (1 to 3), short training (4) and full training (5)."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from exporters import training
from exporters.datasets import Dataset
from exporters.model import ModelRequest
from harness.errors import UsageError
from harness.sweep import grid, latency, stages
from harness.sweep.grid import NetworkSize
from reports.results.records import Row
from reports.views.sweep_candidates import SweepCandidate


@dataclass(frozen=True)
class SweepBudget:
    amount: float
    is_latency: bool  # `amount` is in ms per image on the device; otherwise in FLOPs


@dataclass(frozen=True)
class TrainingSchedule:
    short_epochs: int
    epochs: int
    finalist_count: int  # per family


@dataclass(frozen=True)
class SweepResult:
    ranking: list[SweepCandidate]  # best first
    validation_image_count: int
    rows: list[Row]  # the finalists on the device, with their test accuracy
    best_directory: Path


@dataclass(frozen=True)
class Sweep:
    """The candidates that `plan_sweep` selected, and the steps that train them."""

    sizes: Sequence[NetworkSize]
    latencies_ms: Mapping[NetworkSize, float]  # empty for a FLOP budget
    measurer: stages.LatencyMeasurer
    output_directory: Path

    def list_candidates(self) -> list[SweepCandidate]:
        return [self._create_candidate(size, {}, {}) for size in self.sizes]

    def estimate_training_seconds(self, dataset: Dataset, schedule: TrainingSchedule) -> tuple[float, float]:
        """Return the estimated seconds of short training and of full training."""
        seconds = stages.estimate_epoch_seconds(self.sizes, dataset).values()
        total_finalist_count = min(len(seconds), schedule.finalist_count * len({size.family for size in self.sizes}))
        mean_seconds = sum(seconds) / len(seconds)
        return schedule.short_epochs * sum(seconds), schedule.epochs * total_finalist_count * mean_seconds

    def train_candidates(
        self, dataset: Dataset, schedule: TrainingSchedule, report_event: training.ProgressCallback
    ) -> SweepResult:
        """Train all candidates for `schedule.short_epochs`, then train and measure the finalists."""
        context, output_directory = self.measurer.context, self.output_directory
        short_results = stages.train_sizes(
            self.sizes, dataset, output_directory / "short", schedule.short_epochs, context, report_event
        )
        full_results = stages.train_sizes(
            stages.select_most_accurate(short_results, schedule.finalist_count),
            dataset,
            output_directory / "full",
            schedule.epochs,
            context,
            report_event,
        )
        finalists = stages.select_most_accurate(full_results, schedule.finalist_count)
        requests = [ModelRequest(str(full_results[size].directory)) for size in finalists]
        rows = self.measurer.measure_requests(
            requests, output_directory / "results.json", dataset.path if dataset.test else None
        )
        ranking = dict.fromkeys([*finalists, *stages.select_most_accurate(short_results, len(short_results))])
        best_result = full_results[finalists[0]]
        return SweepResult(
            [self._create_candidate(size, short_results, full_results) for size in ranking],
            best_result.image_count,
            rows,
            best_result.directory,
        )

    def _create_candidate(
        self,
        size: NetworkSize,
        short_results: Mapping[NetworkSize, training.TrainingResult],
        full_results: Mapping[NetworkSize, training.TrainingResult],
    ) -> SweepCandidate:
        return SweepCandidate(
            model=size.name,
            widths=size.widths,
            flops=size.flops,
            params=size.params,
            ms_per_image=self.latencies_ms.get(size),
            short_accuracy=short_results[size].accuracy if size in short_results else None,
            full_accuracy=full_results[size].accuracy if size in full_results else None,
        )


def plan_sweep(
    depths: Sequence[Sequence[NetworkSize]],
    budget: SweepBudget,
    measurer: stages.LatencyMeasurer,
    output_directory: Path,
) -> Sweep:
    """Select the candidates within `budget`. A latency budget requires measurements on the device."""
    measure_sizes = functools.partial(measurer.measure_sizes, results_path=output_directory / "timings.json")
    latencies_ms = latency.search_latencies(depths, budget.amount, measure_sizes) if budget.is_latency else {}
    costs = latencies_ms if budget.is_latency else {size: float(size.flops) for depth in depths for size in depth}
    sizes = grid.select_extremes(depths, costs, budget.amount)
    if not sizes:
        cost_range = f"{min(costs.values()):,.4g} to {max(costs.values()):,.4g}" if costs else "unknown"
        raise UsageError(f"no network size costs 50% to 100% of the budget; the evaluated costs are {cost_range}")
    return Sweep(sizes, latencies_ms, measurer, output_directory)
