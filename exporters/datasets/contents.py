"""Detect the format of a data set, and list its images independently of that format."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from exporters.datasets import gtsrb, layout, packed
from exporters.datasets.files import open_files
from exporters.datasets.records import Images, match_class
from exporters.errors import ModelError

CIFAR100_DISTINCTIVE_CLASSES = {"aquarium_fish", "lawn_mower", "maple_tree", "sweet_pepper"}


@dataclass(frozen=True)
class DatasetImage:
    """An image with its split and class label, read on demand."""

    name: str
    split: str | None
    label: str | None
    sort_key: tuple[str, int]  # gives the same order in a directory and in any archive of it
    read: Callable[[], bytes]  # returns the encoded image file
    pixels: Images | None = None  # set if the data set stores decoded pixels


@dataclass(frozen=True)
class DatasetContents:
    kind: str | None
    format_name: str
    classes: tuple[str, ...]
    images: list[DatasetImage]  # in the fastest order to read


@contextmanager
def open_contents(path: Path) -> Iterator[DatasetContents]:
    with open_files(path, is_dataset_file) as files:
        images = [file for file in files if layout.is_image(file.name)]
        tables = [file for file in files if gtsrb.is_label_table(file.name)]
        if packed_dataset := packed.read_packed_dataset([file for file in files if packed.is_packed_file(file.name)]):
            yield _list_packed_images(packed_dataset)
        elif not images:
            raise ModelError(
                f"{path} contains no images; expected class directories, CIFAR-10, CIFAR-100, SVHN's "
                "train_32x32.mat and test_32x32.mat, or GTSRB, as a directory or a tar or zip archive"
            )
        elif tables:
            yield _list_image_files(gtsrb.label_images(images, tables), "GTSRB", "folders with CSV files")
        elif gtsrb.has_kaggle_layout(images):
            tables = [file for file in files if gtsrb.is_kaggle_table(file.name)]
            yield _list_image_files(gtsrb.label_kaggle_images(images, tables), "GTSRB", "Kaggle's directories")
        else:
            yield _list_image_files(layout.label_images(images), None, "class folders")


def walk_images(path: str | Path, split: str | None = None) -> Iterator[tuple[str, str | None, bytes]]:
    """Yield the name, class label (or None) and file contents of every image in `split`.

    `split` is "train", "validation", "test", or None for all images. "evaluation" selects the test split, else the
    validation split, else all images. "training" selects the train split, else all images.
    """
    with open_contents(Path(path)) as contents:
        available_splits = {image.split for image in contents.images}
        if split == "evaluation":
            split = next((name for name in ("test", "validation") if name in available_splits), None)
        if split == "training":
            split = "train" if "train" in available_splits else None
        if split is not None and split not in available_splits:
            raise ModelError(
                f"{path} has no {split} split; "
                f"available splits: {', '.join(sorted(filter(None, available_splits))) or 'none'}"
            )
        for image in contents.images:
            if split in (None, image.split):
                yield image.name, image.label, image.read()


def is_dataset_file(name: PurePosixPath) -> bool:
    return (
        layout.is_image(name)
        or gtsrb.is_label_table(name)
        or gtsrb.is_kaggle_table(name)
        or packed.is_packed_file(name)
    )


def _list_packed_images(packed_dataset: packed.PackedDataset) -> DatasetContents:
    dataset_images = [
        DatasetImage(
            name,
            batch.split,
            packed_dataset.classes[label],
            (batch.file.name.name, index),
            partial(_encode_png, pixels),
            pixels,
        )
        for batch in packed_dataset.batches
        for index, (name, pixels, label) in enumerate(zip(batch.names, batch.images, batch.labels, strict=True))
    ]
    return DatasetContents(packed_dataset.kind, packed_dataset.format_name, packed_dataset.classes, dataset_images)


def _encode_png(pixels: Images) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue()


def _list_image_files(images: list[layout.LabelledFile], kind: str | None, format_name: str) -> DatasetContents:
    training_classes = sorted({image.label for image in images if image.label and image.split == "train"})
    # Match labels case-insensitively, so that test/cat and train/Cat are the same class.
    canonical_labels = {
        label: match_class(label, training_classes) or label for label in {image.label for image in images} if label
    }
    classes = tuple(sorted(set(canonical_labels.values())))
    dataset_images = [
        DatasetImage(
            str(image.file.name),
            image.split,
            canonical_labels.get(image.label or ""),
            (str(image.file.name), 0),
            image.file.read,
        )
        for image in images
    ]
    return DatasetContents(kind or _identify_dataset(classes), format_name, classes, dataset_images)


def _identify_dataset(classes: tuple[str, ...]) -> str | None:
    names = {name.lower() for name in classes}
    if names == set(packed.CIFAR10_CLASSES):
        return "CIFAR-10"
    if len(names) == 100 and names >= CIFAR100_DISTINCTIVE_CLASSES:
        return "CIFAR-100"
    if names == {f"{index:05d}" for index in range(gtsrb.CLASS_COUNT)}:
        return "GTSRB"
    return None
