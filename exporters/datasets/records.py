"""The types that represent a decoded data set."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from exporters.errors import ModelError
from exporters.spelling import find_closest_match

Images = NDArray[np.uint8]
Labels = NDArray[np.int64]
# Decodes (file bytes, (height, width)) to 3 x height x width, or raises ValueError.
Decoder = Callable[[bytes, tuple[int, int]], Images]
StatusCallback = Callable[[str], None]

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Split:
    name: str  # one of SPLITS
    images_file: Path  # .npy of uint8, N x 3 x height x width
    labels_file: Path  # .npy of int64 indices into Dataset.classes, whose order may differ from a model's
    names: tuple[str, ...] = field(repr=False)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def images(self) -> Images:
        images: Images = np.load(self.images_file, mmap_mode="r")
        return images

    @cached_property
    def labels(self) -> Labels:
        labels: Labels = np.load(self.labels_file)
        return labels


@dataclass(frozen=True)
class Dataset:
    """A decoded data set. Class directories without a split level are all in `train`."""

    path: Path
    kind: str | None  # CIFAR-10, CIFAR-100, SVHN or GTSRB
    classes: tuple[str, ...]
    description: str
    key: str  # SHA-256 of the pixels, labels and class names; independent of path and format
    notes: tuple[str, ...]  # messages about skipped images
    train: Split | None = None
    validation: Split | None = None
    test: Split | None = None

    @property
    def evaluation(self) -> Split:
        """The split used to measure accuracy: test, else validation, else train."""
        split = self.test or self.validation or self.train
        assert split is not None
        return split

    def map_labels(self, split: Split, model_classes: Sequence[str]) -> Labels:
        """Return the labels of `split` as indices into `model_classes`, matched by name."""
        class_indices = np.full(len(self.classes), -1, np.int64)
        for label in np.unique(split.labels):
            name = self.classes[label]
            match = match_class(name, model_classes)
            if match is None:
                raise ModelError(
                    f"{self.path}: the model has no class {name!r} "
                    f"(the closest is {find_closest_match(name, model_classes)!r}); "
                    "rename that class, or use a data set with the model's classes"
                )
            class_indices[label] = model_classes.index(match)
        return class_indices[split.labels]


def match_class(name: str, classes: Sequence[str]) -> str | None:
    """Return `name` if it is in `classes`, else the only class that differs in case or Unicode form, else None."""
    if name in classes:
        return name
    matches = [class_name for class_name in classes if _normalize_class_name(class_name) == _normalize_class_name(name)]
    return matches[0] if len(matches) == 1 else None


def _normalize_class_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def abbreviate_list(names: Sequence[str], max_count: int = 3) -> str:
    """Join the first `max_count` of `names`, followed by the number of omitted names."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
