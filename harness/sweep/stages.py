"""The slow steps of a sweep: timing on a device, and training. Both resume from their output files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from devices.errors import DeviceError
from devices.inventory import Device
from exporters import training
from exporters.datasets import Dataset
from exporters.model import ModelRequest
from exporters.zoo import catalog
from harness.cases import evaluation, selection
from harness.context import Context
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from harness.sweep.grid import NetworkSize
from reports.results.records import Row


@dataclass(frozen=True)
class LatencyMeasurer:
    """Measures models as `bench run` does, and reuses the rows that are already in the results file."""

    device: Device
    batch: int | None
    threads: int | None
    context: Context

    def measure_requests(
        self, requests: Sequence[ModelRequest], results_path: Path, data_path: Path | None = None
    ) -> list[Row]:
        cases = selection.build_cases(requests, self.context, [self.batch], [self.threads])
        cases = evaluation.attach_evaluation_sets(cases, data_path, self.context.progress) if data_path else cases
        journal = open_journal(results_path, [], is_resumed=True)
        rows = measure_cases(cases, [self.device], self.context, journal, measures_percentiles=False)
        if unfinished_row := next((row for row in rows if row.unfinished), None):
            raise DeviceError(f"{self.device.name}: {unfinished_row.message}")
        return rows

    def measure_sizes(self, sizes: list[NetworkSize], results_path: Path) -> dict[NetworkSize, float]:
        latencies_ms = {}
        for size, row in zip(
            sizes, self.measure_requests([ModelRequest(size.name) for size in sizes], results_path), strict=True
        ):
            if row.spoiled:
                raise DeviceError(f"{self.device.name}: {'; '.join(row.warnings)}. Then run the same command again")
            if row.ms_per_image is None:
                self.context.progress.log_message(f"{size.name} is skipped: {row.message}")
            else:
                latencies_ms[size] = row.ms_per_image
        return latencies_ms


def estimate_epoch_seconds(sizes: Sequence[NetworkSize], dataset: Dataset) -> dict[NetworkSize, float]:
    """Return the seconds per epoch, interpolated from a few steps of the smallest, median and largest network."""
    sorted_sizes = sorted(sizes, key=lambda size: size.flops)
    sampled_sizes = list(dict.fromkeys([sorted_sizes[0], sorted_sizes[len(sorted_sizes) // 2], sorted_sizes[-1]]))
    seconds = [training.estimate_epoch_seconds(catalog.get_zoo_spec(size.name), dataset) for size in sampled_sizes]
    return {size: float(np.interp(size.flops, [other.flops for other in sampled_sizes], seconds)) for size in sizes}


def train_sizes(
    sizes: Sequence[NetworkSize],
    dataset: Dataset,
    output_directory: Path,
    epochs: int,
    context: Context,
    report_event: training.ProgressCallback,
) -> dict[NetworkSize, training.TrainingResult]:
    """Train `sizes`, and validate on a holdout of the training set, so that test images never affect selection."""
    results = {}
    for number, size in enumerate(sizes, start=1):
        context.progress.log_message(f"training {size.name} for {epochs} epoch(s) ({number} of {len(sizes)})")
        request = training.TrainingRequest(
            size.name, output_directory / size.name, training.TrainingOptions(epochs=epochs), validate=True
        )
        results[size] = training.train_model(request, dataset, report_event)
    return results


def select_most_accurate(
    results: dict[NetworkSize, training.TrainingResult], count_per_family: int
) -> list[NetworkSize]:
    """Return the `count_per_family` most accurate sizes per family, best first. Fewer FLOPs break a tie."""
    ranking = sorted(results, key=lambda size: (-results[size].accuracy, size.flops))
    return [
        size
        for size in ranking
        if size in [other for other in ranking if other.family == size.family][:count_per_family]
    ]
