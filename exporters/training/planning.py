"""Resolve a training request into a plan: the recipe, and the training and evaluation subsets."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from exporters import cache
from exporters.datasets import Dataset, Split, split_holdout
from exporters.datasets.records import abbreviate_list
from exporters.errors import ModelError
from exporters.sources import FunctionSource, locate_source, split_weights_path
from exporters.training import recipes
from exporters.training.directory import WEIGHTS_FILE, TrainingDirectory
from exporters.training.records import TrainingOptions, TrainingPlan, TrainingRequest
from exporters.zoo.catalog import DEFAULT_DATASET, ZooSpec

HELD_OUT = "held-out"
# The papers train for 300 epochs at most, with batches of up to 256 and rates of up to 0.1.
MAX_EPOCHS = 100_000
MAX_BATCH = 8192
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class DatasetSubset:
    """A selection of rows of a split."""

    split: Split
    rows: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def count_batches(self, batch_size: int) -> int:
        """Return the number of batches, such that each has the two images that batch normalization requires."""
        return max(1, min(math.ceil(len(self) / batch_size), len(self) // 2))

    def shuffle_rows(self, seed: int, limit: int | None = None) -> "DatasetSubset":
        return DatasetSubset(self.split, np.random.default_rng(seed).permutation(self.rows)[:limit])


@dataclass(frozen=True)
class TrainingSubsets:
    training: DatasetSubset
    evaluation: DatasetSubset


def validate_request(request: TrainingRequest) -> None:
    """Raise ModelError for errors that do not depend on the data set, which can be slow to decode."""
    locate_trainable_source(request.model)
    _check_ranges(request.options)
    if request.options.weights:
        find_weights_file(request.options.weights)
    TrainingDirectory(request.output_directory).read_record()


def locate_trainable_source(model: str) -> ZooSpec | FunctionSource:
    source = locate_source(model)
    if not isinstance(source, ZooSpec | FunctionSource):
        raise ModelError(f"cannot train {model}; specify a zoo name or file.py:function, with --weights to fine-tune")
    return source


def find_weights_file(path: Path) -> Path:
    file = path / WEIGHTS_FILE if path.is_dir() else path
    if not split_weights_path(file)[0].is_file():
        raise ModelError(f"{file} does not exist; set --weights to a state dict or a finished training directory")
    return file


def _hash_weights(weights: Path) -> str:
    path, key = split_weights_path(weights)
    return cache.hash_file(path) + (f":{key}" if key else "")


def make_plan(request: TrainingRequest, options: TrainingOptions, dataset: Dataset) -> TrainingPlan:
    _check_ranges(options)
    source = locate_trainable_source(request.model)
    evaluation_split = None if request.validate else dataset.test or dataset.validation
    return TrainingPlan(
        model=source.name if isinstance(source, ZooSpec) else f"{source.path.name}:{source.name}",
        code_sha256=None if isinstance(source, ZooSpec) else cache.hash_file(source.path),
        data_sha256=dataset.key,
        scored_on=evaluation_split.name if evaluation_split else HELD_OUT,
        seed=options.seed or 0,
        weights_sha256=_hash_weights(find_weights_file(options.weights)) if options.weights else None,
        float32=bool(options.float32),
        recipe=choose_recipe(source if isinstance(source, ZooSpec) else None, dataset, options),
    )


def choose_recipe(spec: ZooSpec | None, dataset: Dataset, options: TrainingOptions) -> recipes.TrainingRecipe:
    """Return the recipe with `options` applied. For an unrecognized data set, the zoo name's suffix selects it."""
    dataset_name = spec.metadata.dataset if spec and spec.dataset != DEFAULT_DATASET else None
    recipe = recipes.get_default_recipe(spec.architecture if spec else None, dataset.kind or dataset_name)
    return replace(
        recipe,
        epochs=options.epochs or recipe.epochs,
        batch=options.batch or recipe.batch,
        rate=options.rate or round(recipe.rate * (recipes.FINE_TUNING_RATE_FACTOR if options.weights else 1), 12),
        flip=recipe.flip if options.flip is None else options.flip,
    )


def get_training_split(dataset: Dataset) -> Split:
    if dataset.train is None:
        raise ModelError(f"{dataset.path} has no training images; specify the root path of the data set")
    training_labels = set(dataset.train.labels.tolist())
    if len(training_labels) < 2:
        raise ModelError(f"{dataset.path} has training images of only one class; at least two are required")
    for split in filter(None, (dataset.validation, dataset.test)):
        if missing_classes := [
            dataset.classes[label] for label in np.unique(split.labels) if label not in training_labels
        ]:
            raise ModelError(
                f"{dataset.path} has {split.name} images but no training images of {abbreviate_list(missing_classes)}; "
                "use the same class names in every split"
            )
    return dataset.train


def select_subsets(dataset: Dataset, plan: TrainingPlan) -> TrainingSubsets:
    train = get_training_split(dataset)
    if plan.scored_on != HELD_OUT:
        return TrainingSubsets(create_full_subset(train), create_full_subset(dataset.evaluation))
    training_rows, held_out_rows = split_holdout(dataset, train, plan.seed)
    if not len(held_out_rows):
        raise ModelError(f"{dataset.path} has too few images to hold any out for evaluation; add images to each class")
    return TrainingSubsets(DatasetSubset(train, training_rows), DatasetSubset(train, held_out_rows))


def create_full_subset(split: Split) -> DatasetSubset:
    return DatasetSubset(split, np.arange(len(split)))


def _check_ranges(options: TrainingOptions) -> None:
    for name, value, minimum, maximum in (
        ("epochs", options.epochs, 1, MAX_EPOCHS),
        ("batch", options.batch, 2, MAX_BATCH),
        ("seed", options.seed, 0, MAX_SEED),
    ):
        if value is not None and not minimum <= value <= maximum:
            raise ModelError(f"--{name} is {value}; expected an integer from {minimum} to {maximum}")
    if options.rate is not None and not 0 < options.rate < np.finfo(np.float32).max:
        raise ModelError(f"--rate is {options.rate}; expected a positive number, such as 0.01")
