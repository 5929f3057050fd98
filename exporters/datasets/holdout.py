"""Hold out training images for evaluation."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from exporters.datasets import gtsrb
from exporters.datasets.records import Dataset, Split

# The conventional fraction: 5,000 of CIFAR-10's 50,000 images.
HOLDOUT_FRACTION = 0.1

RowIndices = NDArray[np.intp]


def split_holdout(dataset: Dataset, split: Split, seed: int) -> tuple[RowIndices, RowIndices]:
    """Return the training and held-out row indices of `split`.

    HOLDOUT_FRACTION of every class is held out, but at least one image and never all. GTSRB's frames of one sign are
    near duplicates, so they stay on the same side; separating them would inflate the accuracy.
    """
    rng = np.random.default_rng(seed)
    groups = np.arange(len(split))
    if dataset.kind == "GTSRB":
        _, groups = np.unique([gtsrb.get_track_id(name) for name in split.names], return_inverse=True)
    is_held_out = np.zeros(len(split), bool)
    for label in np.unique(split.labels):
        rows = np.flatnonzero(split.labels == label)
        class_groups = np.unique(groups[rows])
        holdout_count = min(max(1, round(HOLDOUT_FRACTION * len(class_groups))), len(class_groups) - 1)
        is_held_out[rows] = np.isin(groups[rows], rng.permutation(class_groups)[:holdout_count])
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def compute_fingerprints(split: Split, max_count: int | None = None) -> set[str]:
    """Return short hashes of up to `max_count` evenly spaced images, to detect overlap between splits."""
    step = -(-len(split) // max_count) if max_count else 1
    return {hashlib.blake2b(image.tobytes(), digest_size=6).hexdigest() for image in split.images[::step]}
