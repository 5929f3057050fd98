"""Run a training plan epoch by epoch, and write the training directory."""

import math
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import psutil
import torch

from exporters.datasets import Dataset
from exporters.datasets.holdout import HOLDOUT_FRACTION
from exporters.errors import ExportError
from exporters.sources import FunctionSource
from exporters.training import saving, schema
from exporters.training.directory import TrainingDirectory
from exporters.training.engine import (
    NormalizedNetwork,
    TrainingEngine,
    compute_channel_statistics,
    iter_batches,
    select_compute_config,
)
from exporters.training.network import build_initial_network
from exporters.training.planning import (
    HELD_OUT,
    TrainingSubsets,
    choose_recipe,
    create_full_subset,
    find_weights_file,
    get_training_split,
    locate_trainable_source,
)
from exporters.training.records import (
    EpochResult,
    ProgressCallback,
    TrainingMessage,
    TrainingOptions,
    TrainingPlan,
    TrainingProgress,
    TrainingRecord,
    TrainingResult,
)
from exporters.zoo.catalog import ZooSpec
from exporters.zoo.networks import build_network

# The first step of an estimate builds kernels and is not counted.
ESTIMATE_STEPS = 4
CPU_LOAD_SAMPLE_SECONDS = 0.25


def run_training(
    model: str,
    options: TrainingOptions,
    plan: TrainingPlan,
    dataset: Dataset,
    subsets: TrainingSubsets,
    directory: TrainingDirectory,
    on_progress: ProgressCallback,
) -> TrainingResult:
    source = locate_trainable_source(model)
    is_user_network = isinstance(source, FunctionSource)
    shape = subsets.training.split.images.shape[1:]
    torch.manual_seed(_derive_seed(plan, 0))
    weights = options.weights and find_weights_file(options.weights)
    network = build_initial_network(source, shape, len(dataset.classes), plan.recipe, weights)
    mean, std = compute_channel_statistics(subsets.training)
    normalised = NormalizedNetwork(network, mean, std)
    if is_user_network:
        saving.check_export(normalised, shape)
    engine = TrainingEngine(
        normalised,
        plan.recipe,
        select_compute_config(plan.float32, is_user_network, getattr(source, "architecture", "")),
    )
    history = saving.restore_checkpoint(engine, directory)
    record = TrainingRecord(
        version=schema.VERSION,
        plan=plan,
        options=replace(options, weights=options.weights and options.weights.resolve()),
        data=dataset.description,
        classes=dataset.classes,
        mean=mean,
        std=std,
        training_images=len(subsets.training),
        scored_images=len(subsets.evaluation),
        processor=str(engine.processor),
        torch=str(torch.__version__),
        history=history,
    )
    directory.write_record(record)
    for message in _format_start_messages(record):
        on_progress(TrainingMessage(message))
    if engine.processor.device == "cpu" and (idle_core_count := _suggest_thread_count()):
        on_progress(
            TrainingMessage(
                f"other processes are using the CPU; OMP_NUM_THREADS={idle_core_count} may train much faster"
            )
        )

    for epoch_number in range(len(history) + 1, plan.recipe.epochs + 1):
        record = replace(
            record, history=(*record.history, _train_epoch(engine, plan, subsets, epoch_number, on_progress))
        )
        saving.save_checkpoint(engine, record.history, directory)
        directory.write_record(record)
        on_progress(record.history[-1])

    saving.save_trained_model(
        engine.model, shape, None if is_user_network else source.name, dataset, plan.seed, directory
    )
    record = replace(record, accuracy=record.history[-1].accuracy)
    directory.write_record(record)
    return directory.create_result(record)


def _format_start_messages(record: TrainingRecord) -> list[str]:
    plan = record.plan
    messages = [
        f"{'fine-tuning' if plan.weights_sha256 else 'training'} {plan.model} for {plan.recipe.epochs} epoch(s) "
        f"with the {plan.recipe.name} recipe, on the {record.processor}"
    ]
    if plan.scored_on == HELD_OUT:
        image_count = record.scored_images + record.training_images
        messages.append(f"{record.scored_images:,} of the {image_count:,} training images are held out for evaluation")
    if record.history:
        messages.append(f"resuming after epoch {len(record.history)}")
    return messages


def _suggest_thread_count() -> int | None:
    """Return the number of idle cores if it is below PyTorch's thread count, else None.

    Threads synchronize after every layer, so a descheduled thread stalls all others. The thread count is not changed
    automatically because it affects rounding, and the same command must produce the same weights.
    """
    if torch.get_num_threads() == 1:
        return None
    idle_core_count = max(
        1,
        round(sum(1 - busy_percent / 100 for busy_percent in psutil.cpu_percent(CPU_LOAD_SAMPLE_SECONDS, percpu=True))),
    )
    return idle_core_count if idle_core_count < torch.get_num_threads() else None


def _derive_seed(plan: TrainingPlan, epoch: int) -> int:
    """Return the seed for `epoch`, so that a resumed training draws the same numbers as an uninterrupted one."""
    return int(np.random.SeedSequence([plan.seed, epoch]).generate_state(1)[0])


def _train_epoch(
    engine: TrainingEngine,
    plan: TrainingPlan,
    subsets: TrainingSubsets,
    epoch_number: int,
    on_progress: ProgressCallback,
) -> EpochResult:
    recipe, start_time, seed = plan.recipe, time.perf_counter(), _derive_seed(plan, epoch_number)
    torch.manual_seed(seed)
    step_count = subsets.training.count_batches(recipe.batch)
    total_steps, completed_steps = recipe.epochs * step_count, (epoch_number - 1) * step_count
    losses = []
    for step, (images, labels) in enumerate(iter_batches(subsets.training.shuffle_rows(seed), recipe.batch), 1):
        rate = recipe.compute_learning_rate((completed_steps + step - 1) / total_steps)
        losses.append(engine.train_batch(images, labels, rate))
        if not math.isfinite(losses[-1]):
            raise _create_divergence_error(plan, epoch_number)
        remaining_seconds = (time.perf_counter() - start_time) / step * (total_steps - completed_steps - step)
        on_progress(TrainingProgress(epoch_number, recipe.epochs, step, step_count, remaining_seconds))
    if epoch_number == recipe.epochs:
        engine.recompute_batch_norm_statistics(subsets.training, seed)
        engine.move_to_cpu()
    if not all(tensor.isfinite().all() for tensor in engine.model.state_dict().values()):
        raise _create_divergence_error(plan, epoch_number)
    accuracy = engine.measure_accuracy(subsets.evaluation)
    return EpochResult(epoch_number, float(np.mean(losses)), rate, accuracy, time.perf_counter() - start_time)


def _create_divergence_error(plan: TrainingPlan, epoch_number: int) -> ExportError:
    return ExportError(
        f"{plan.model} diverged in epoch {epoch_number}: the loss or the weights are not finite; "
        f"retry with --rate {plan.recipe.rate / 10:g}{' and another --out' if epoch_number > 1 else ''}"
    )


def measure_epoch_seconds(spec: ZooSpec, dataset: Dataset) -> float:
    recipe = choose_recipe(spec, dataset, TrainingOptions())
    training_subset = create_full_subset(get_training_split(dataset))
    sample = training_subset.shuffle_rows(0, recipe.batch)
    model = NormalizedNetwork(build_network(spec, len(dataset.classes)), *compute_channel_statistics(sample))
    engine = TrainingEngine(model, recipe, select_compute_config(False, False, spec.architecture))
    images, labels = next(iter_batches(sample, recipe.batch))

    def measure_seconds_per_image(function: Callable[[], float], call_count: int) -> float:
        return statistics.median(timeit.repeat(function, number=1, repeat=call_count)[1:]) / len(sample)

    training_seconds = measure_seconds_per_image(lambda: engine.train_batch(images, labels, 0.0), ESTIMATE_STEPS)
    evaluation_seconds = measure_seconds_per_image(lambda: engine.measure_accuracy(sample), 2)
    evaluation_split = dataset.test or dataset.validation
    return training_seconds * len(training_subset) + evaluation_seconds * (
        len(evaluation_split) if evaluation_split else HOLDOUT_FRACTION * len(training_subset)
    )
