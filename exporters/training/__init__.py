"""Train a network on a data set. PyTorch is imported only when training or timing starts."""

from exporters.datasets import Dataset
from exporters.training.directory import TrainingDirectory
from exporters.training.planning import make_plan, select_subsets, validate_request
from exporters.training.records import (
    EpochResult,
    ProgressCallback,
    TrainingEvent,
    TrainingMessage,
    TrainingOptions,
    TrainingProgress,
    TrainingRequest,
    TrainingResult,
)
from exporters.zoo.catalog import ZooSpec

__all__ = [
    "EpochResult",
    "ProgressCallback",
    "TrainingEvent",
    "TrainingMessage",
    "TrainingOptions",
    "TrainingProgress",
    "TrainingRequest",
    "TrainingResult",
    "estimate_epoch_seconds",
    "train_model",
    "validate_request",
]


def train_model(
    request: TrainingRequest, dataset: Dataset, on_progress: ProgressCallback = lambda event: None
) -> TrainingResult:
    """Start the training, resume it after its last complete epoch, or return its result if it has finished."""
    directory = TrainingDirectory(request.output_directory)
    with directory.hold_lock():
        record = directory.read_record()
        options = request.options.with_defaults(record.options) if request.resume and record else request.options
        plan = make_plan(request, options, dataset)
        if record and (result := directory.find_finished_result(record, plan)):
            on_progress(TrainingMessage(f"{request.output_directory} already contains this finished training"))
            return result

        from exporters.training.trainer import run_training

        return run_training(
            request.model, options, plan, dataset, select_subsets(dataset, plan), directory, on_progress
        )


def estimate_epoch_seconds(spec: ZooSpec, dataset: Dataset) -> float:
    """Estimate the duration of one epoch on this machine by timing a few steps."""
    from exporters.training.trainer import measure_epoch_seconds

    return measure_epoch_seconds(spec, dataset)
