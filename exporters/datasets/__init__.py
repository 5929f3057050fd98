"""Load labelled image data sets from their distribution formats. This package does not import PyTorch."""

from exporters.datasets.contents import walk_images
from exporters.datasets.holdout import compute_fingerprints, split_holdout
from exporters.datasets.records import Dataset, Split
from exporters.datasets.store import load_dataset

__all__ = ["Dataset", "Split", "compute_fingerprints", "load_dataset", "split_holdout", "walk_images"]
