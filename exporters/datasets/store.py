"""Decode a data set once and cache its pixels."""

import hashlib
import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from exporters import cache
from exporters.datasets.contents import DatasetContents, DatasetImage, is_dataset_file, open_contents
from exporters.datasets.files import hash_file_stats
from exporters.datasets.records import SPLITS, Dataset, Decoder, Images, Split, StatusCallback, abbreviate_list
from exporters.errors import ModelError

# Increment when the decoding or the cache format changes.
VERSION = 2
STATUS_INTERVAL_IMAGES = 500


@dataclass(frozen=True)
class _DatasetManifest:
    kind: str | None
    form: str  # the format name, under the key that existing cache entries use
    classes: list[str]
    key: str
    notes: list[str]
    names: dict[str, list[str]]  # by split


def load_dataset(
    path: str | Path,
    decode: Decoder,
    on_status: StatusCallback = lambda message: None,
    size: tuple[int, int] = (32, 32),
    decoder_key: str = "",
) -> Dataset:
    """Return the data set at `path` with images of `size` (height, width), decoding it only if its files changed.

    `decoder_key` identifies a `decode` that does more than resize, and is therefore applied to images of every size.
    """
    path = Path(os.path.expanduser(path))
    files_hash = hash_file_stats(path, is_dataset_file)
    dataset_cache_directory = (
        cache.get_cache_root()
        / "datasets"
        / hashlib.sha256((repr((VERSION, path.resolve(), size)) + decoder_key).encode()).hexdigest()[:16]
    )
    dataset_cache_directory.mkdir(parents=True, exist_ok=True)
    directory = dataset_cache_directory / files_hash[:16]
    with FileLock(dataset_cache_directory.with_suffix(".lock")):
        if dataset := _load_cached_dataset(path, directory):
            return dataset
        # Any existing entry is stale, corrupt, or left by a killed process.
        shutil.rmtree(dataset_cache_directory, ignore_errors=True)
        with cache.create_temp_directory() as temp_directory:
            on_status(f"reading {path}")
            with open_contents(path) as contents:
                manifest = _write_cache_entry(path, contents, temp_directory, decode, on_status, size, decoder_key)
            cache.publish_entry(temp_directory, directory)
        return _create_dataset(path, directory, manifest)


def _load_cached_dataset(path: Path, directory: Path) -> Dataset | None:
    if not cache.is_intact(directory):
        return None
    return _create_dataset(path, directory, _DatasetManifest(**json.loads((directory / "manifest.json").read_bytes())))


def _create_split(directory: Path, name: str, names: list[str]) -> Split:
    return Split(name, directory / f"{name}-images.npy", directory / f"{name}-labels.npy", tuple(names))


def _create_dataset(path: Path, directory: Path, manifest: _DatasetManifest) -> Dataset:
    splits = {name: _create_split(directory, name, names) for name, names in manifest.names.items()}
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    if manifest.form == "class folders" and list(splits) == ["train"]:
        sizes = f"{len(splits['train']):,}"
    title = f"{manifest.kind or path.resolve().name} as {manifest.form}"
    description = f"{title}: {sizes} images in {len(manifest.classes)} classes"
    return Dataset(
        path, manifest.kind, tuple(manifest.classes), description, manifest.key, tuple(manifest.notes), **splits
    )


def _write_cache_entry(
    path: Path,
    contents: DatasetContents,
    directory: Path,
    decode: Decoder,
    on_status: StatusCallback,
    size: tuple[int, int],
    decoder_key: str,
) -> _DatasetManifest:
    labelled_images = [image for image in contents.images if image.split and image.label]
    if not labelled_images:
        raise ModelError(
            f"{path} has images but no labels; put each image in a directory named after its class, "
            "or add GTSRB's CSV files (GT-final_test.csv or Test.csv for its test images)"
        )
    sorted_indices = sorted(range(len(labelled_images)), key=lambda index: labelled_images[index].sort_key)
    split_indices = {
        name: [index for index in sorted_indices if labelled_images[index].split == name] for name in SPLITS
    }
    images_by_split = {
        name: [labelled_images[index] for index in indices] for name, indices in split_indices.items() if indices
    }
    splits = {
        name: _create_split(directory, name, [image.name for image in images])
        for name, images in images_by_split.items()
    }
    _check_free_space(directory, len(labelled_images) * 3 * size[0] * size[1])
    pixels = {
        name: np.lib.format.open_memmap(split.images_file, "w+", np.uint8, (len(split), 3, *size))
        for name, split in splits.items()
    }
    destinations = {index: (name, row) for name, indices in split_indices.items() for row, index in enumerate(indices)}
    for index, image in enumerate(labelled_images):
        if index % STATUS_INTERVAL_IMAGES == 0:
            on_status(f"decoding image {index + 1:,} of {len(labelled_images):,}")
        name, row = destinations[index]
        pixels[name][row] = _decode_pixels(path, image, decode, size, decoder_key)

    class_indices = {name: class_index for class_index, name in enumerate(contents.classes)}
    split_sizes = {name: len(split) for name, split in splits.items()}
    digest = hashlib.sha256(json.dumps([contents.classes, size, split_sizes]).encode())
    for name, images in images_by_split.items():
        labels = np.array([class_indices[image.label or ""] for image in images], "<i8")
        np.save(splits[name].labels_file, labels)
        pixels[name].flush()
        digest.update(labels.data)
        digest.update(pixels[name].data)
    names = {name: list(split.names) for name, split in splits.items()}
    manifest = _DatasetManifest(
        contents.kind,
        contents.format_name,
        list(contents.classes),
        digest.hexdigest(),
        _describe_skipped_images(contents),
        names,
    )
    (directory / "manifest.json").write_text(json.dumps(asdict(manifest)), encoding="utf-8")
    return manifest


def _check_free_space(directory: Path, required_bytes: int) -> None:
    """Raise ModelError if `required_bytes` are not free: writing to a memory map on a full disk kills the process."""
    if shutil.disk_usage(directory).free < required_bytes:
        raise ModelError(
            f"the decoded images need {required_bytes / 1e6:,.0f} MB, more than is free in {cache.get_cache_root()}; "
            "free disk space, or set EDGE_BENCH_CACHE to a directory on another disk"
        )


def _decode_pixels(path: Path, image: DatasetImage, decode: Decoder, size: tuple[int, int], decoder_key: str) -> Images:
    if image.pixels is not None and image.pixels.shape[1:] == size and not decoder_key:
        return image.pixels
    try:
        return decode(image.read(), size)
    except ValueError as error:
        raise ModelError(f"cannot read the image {image.name} in {path}: {error}; replace or remove it") from error


def _describe_skipped_images(contents: DatasetContents) -> list[str]:
    skipped_names = sorted(image.name for image in contents.images if not (image.split and image.label))
    if not skipped_names:
        return []
    hint = "; GTSRB's test labels are in GT-final_test.csv or Test.csv" if contents.kind == "GTSRB" else ""
    return [f"skipped {len(skipped_names):,} image(s) with no class or split: {abbreviate_list(skipped_names)}{hint}"]
