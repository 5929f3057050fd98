"""Derive the split and class of every image file from its directory path."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from exporters.datasets.files import DatasetFile
from exporters.datasets.records import abbreviate_list
from exporters.errors import ModelError

# HEIC cannot be decoded. It is listed so that such files cause an error instead of being skipped silently.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif"),
}
SPLIT_PATTERNS = {
    "train": re.compile(r"train(ing)?(set|data)?"),
    "validation": re.compile(r"val(id|idation)?(set|data)?"),
    "test": re.compile(r"test(ing)?(set|data)?"),
}

PathParts = tuple[str, ...]


@dataclass(frozen=True)
class LabelledFile:
    """An image file with its split and label. An unlabelled image cannot be used for training or evaluation."""

    file: DatasetFile
    split: str | None
    label: str | None


def is_image(name: PurePosixPath) -> bool:
    return name.suffix.lower() in IMAGE_SUFFIXES


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as `val`, `seg_train` or `Final_Test` denotes, or None."""
    words = re.findall("[a-z]+", name.lower())
    matches = [split for split, pattern in SPLIT_PATTERNS.items() if any(map(pattern.fullmatch, words))]
    return matches[0] if len(matches) == 1 else None


def label_images(images: list[DatasetFile]) -> list[LabelledFile]:
    """Label `images` from [SPLIT/]CLASS/ in their paths, ignoring common parent directories and deeper levels."""
    if not images:
        return []
    relative_paths = _strip_common_prefix({image.name.parts[:-1] for image in images})
    splits = _find_split_directories(relative_paths.values(), images[0])
    assignments: dict[PathParts, tuple[str | None, str | None]] = {}
    if splits:
        paths_by_split: dict[str, dict[PathParts, PathParts]] = defaultdict(dict)
        for parts, remainder in relative_paths.items():
            if remainder and remainder[0] in splits:
                paths_by_split[remainder[0]][remainder[1:]] = parts
        for top_directory, group in paths_by_split.items():
            for inner_path, remainder in _strip_common_prefix(group).items():
                assignments[group[inner_path]] = (splits[top_directory], remainder[0] if remainder else None)
    else:
        assignments = {parts: ("train", remainder[0]) for parts, remainder in relative_paths.items() if remainder}
    return [LabelledFile(image, *assignments.get(image.name.parts[:-1], (None, None))) for image in images]


def _strip_common_prefix(paths: Iterable[PathParts]) -> dict[PathParts, PathParts]:
    """Map every path to its remainder after the common leading directories. A path that ends in them maps to ()."""
    relative_paths = {path: path for path in paths}
    while len({remainder[0] for remainder in relative_paths.values() if remainder}) == 1 and any(
        len(remainder) > 1 for remainder in relative_paths.values()
    ):
        relative_paths = {path: remainder[1:] for path, remainder in relative_paths.items()}
    return relative_paths


def _find_split_directories(paths: Iterable[PathParts], example_file: DatasetFile) -> dict[str, str]:
    """Map the top-level directories that are splits to their split names.

    A `train` directory that directly contains images, next to `bus` and `car`, is a class.
    """
    paths = [path for path in paths if path]
    top_directories = sorted({path[0] for path in paths})
    split_by_directory = {
        top_directory: split for top_directory in top_directories if (split := parse_split_name(top_directory))
    }
    if len(set(split_by_directory.values())) > 1 and len(split_by_directory) == len(top_directories):
        return _require_unique_splits(split_by_directory, example_file)
    if not any(path[0] in split_by_directory and len(path) > 1 for path in paths):
        return {}
    if len(set(split_by_directory.values())) == 1:
        raise ModelError(
            f"{example_file.source}: cannot determine whether the directories "
            f"{abbreviate_list(top_directories)} are classes or splits; "
            "name the splits train, val and test, or put the images directly in their class directories"
        )
    return _require_unique_splits(split_by_directory, example_file)


def _require_unique_splits(split_by_directory: dict[str, str], example_file: DatasetFile) -> dict[str, str]:
    for split in SPLIT_PATTERNS:
        duplicates = [directory for directory, name in split_by_directory.items() if name == split]
        if len(duplicates) > 1:
            raise ModelError(
                f"{example_file.source}: multiple directories match the {split} split: {abbreviate_list(duplicates)}; "
                "keep only one"
            )
    return split_by_directory
