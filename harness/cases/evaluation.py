"""Attaches the labelled images of --data to the cases whose accuracy can be measured."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from devices.agent.images import decode_image
from devices.agent.messages import Preprocessing
from exporters import cache, datasets
from exporters.datasets import Dataset
from exporters.model import Model
from harness.cases.case import Case, EvaluationSet, FailedCase, describe_inputs
from harness.cases.classifier import ClassifierSpec
from harness.context import ProgressReporter
from harness.errors import UsageError


def load_dataset(
    path: Path,
    progress: ProgressReporter,
    size: tuple[int, int] = (32, 32),
    resizing: tuple[int | None, str] | None = None,
) -> Dataset:
    """Load the data set at `path`, resized to `size` with the agent's image decoder.

    `resizing` holds the `shorter_side` and the `interpolation` of `decode_image`.
    """

    def decode_data(data: bytes, size: tuple[int, int]) -> NDArray[np.uint8]:
        return decode_image(data, size, *resizing or ())

    on_status = functools.partial(progress.update_status, "data")
    dataset = datasets.load_dataset(path, decode_data, on_status, size, repr(resizing) if resizing else "")
    for message in (dataset.description, *dataset.notes):
        progress.log_message(message)
    return dataset


def get_image_size(model: Model) -> tuple[int, int] | None:
    """Return (height, width) if the only input of `model` is a float Nx3xHxW tensor, else None."""
    model_input = model.inputs[0] if len(model.inputs) == 1 else None
    if (
        model_input
        and model_input.batch_axis == 0
        and len(model_input.shape) == 4
        and model_input.shape[1] == 3
        and "float" in model_input.dtype
    ):
        return model_input.shape[2], model_input.shape[3]
    return None


def attach_evaluation_sets(
    cases: Sequence[Case | FailedCase], path: Path, progress: ProgressReporter
) -> list[Case | FailedCase]:
    """Return `cases` with evaluation sets from `path` for the models from `bench train` or with a `classifier`.

    The class order and input normalization of any other model are unknown.
    """
    load_cached_dataset = functools.cache(functools.partial(load_dataset, path, progress))

    def attach_evaluation_set(case: Case) -> Case:
        model, size = case.model, get_image_size(case.model)
        if case.classifier and model.metadata.trained is not False:
            spec = case.classifier
            dataset = load_cached_dataset(_get_classifier_size(model, spec), (spec.resize, spec.interpolation))
            return dataclasses.replace(case, evaluation_set=_create_classifier_set(dataset, spec))
        if not (model.metadata.trained and model.metadata.classes and size):
            reason = (
                "its weights are untrained"
                if model.metadata.trained is False
                else "it does not come from `bench train`; describe it under `classifier` in a suite file"
            )
            progress.log_message(f"the accuracy of {model.name} is not measured, because {reason}")
            return case
        return dataclasses.replace(
            case,
            evaluation_set=_create_evaluation_set(
                load_cached_dataset(size), model.metadata.classes, model.metadata.trained_on
            ),
        )

    return [attach_evaluation_set(case) if isinstance(case, Case) else case for case in cases]


def _get_classifier_size(model: Model, spec: ClassifierSpec) -> tuple[int, int]:
    """Return the input's (height, width). Raises UsageError if `spec` does not fit the model."""
    if model.metadata.trained_on:
        raise UsageError(f"{model.name} comes from `bench train`, which fixes its preprocessing; remove `classifier`")
    shape, is_channels_last = model.inputs[0].shape if len(model.inputs) == 1 else (), spec.layout == "NHWC"
    if len(shape) != 4 or shape[0] != model.batch or shape[3 if is_channels_last else 1] != 3:
        raise UsageError(
            f"{model.name}: `layout: {spec.layout}` needs one input with 3 channels in that layout, "
            f"but the model takes {describe_inputs(model)}; correct `layout` or `shape`"
        )
    height, width = shape[1:3] if is_channels_last else shape[2:]
    if spec.resize and spec.resize < max(height, width):
        raise UsageError(
            f"{model.name}: `resize: {spec.resize}` is too small for a crop of {height}x{width}; "
            "raise it, or write `resize: stretch`"
        )
    return height, width


def _create_classifier_set(dataset: Dataset, spec: ClassifierSpec) -> EvaluationSet:
    split = dataset.evaluation
    labels = dataset.map_labels(split, spec.labels)
    for name in (spec.labels[label] for label in np.unique(labels)):
        if spec.labels.count(name) > 1:
            raise UsageError(f"`labels` lists {name!r} more than once, and {dataset.path} has that class; rename one")
    evaluation_set = _create_evaluation_set(dataset, spec.labels, None)
    preprocessing = Preprocessing(
        spec.channels == "BGR", spec.layout == "NHWC", spec.pixel_range, spec.mean, spec.std, len(spec.labels)
    )
    # The digest keeps --resume from reusing an accuracy that was measured with other labels or preprocessing.
    description = f"{evaluation_set.description} (preprocessing {spec.compute_digest()})"
    return dataclasses.replace(evaluation_set, description=description, preprocessing=preprocessing)


def _create_evaluation_set(dataset: Dataset, classes: Sequence[str], trained_on: str | None) -> EvaluationSet:
    split = dataset.evaluation
    images, labels = split.images_file, dataset.map_labels(split, classes)
    split_prefix = "" if split is dataset.train else f"{split.name} "
    training_key, seed, training_fingerprints = [*(trained_on or "").split(":"), "", ""][:3]
    if (
        split is dataset.train
        and training_key != dataset.key
        and datasets.compute_fingerprints(split) & set(training_fingerprints.split(","))
    ):
        raise UsageError(
            f"{dataset.path} contains images that the model was trained on, which would inflate its accuracy; "
            "set --data to other images, or to the unmodified training data"
        )
    if split is dataset.train and training_key == dataset.key:  # only the holdout images were not trained on
        _, holdout_indices = datasets.split_holdout(dataset, split, int(seed))
        directory = cache.get_entry_directory("held-out", trained_on)
        images = cache.ensure_file(directory, "images.npy", lambda path: np.save(path, split.images[holdout_indices]))
        labels, split_prefix = labels[holdout_indices], "held-out "
    return EvaluationSet(
        f"{len(labels):,} {split_prefix}images of {dataset.path.resolve().name}", images, tuple(labels.tolist())
    )
