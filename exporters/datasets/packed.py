"""Data sets whose images are packed into a few files: CIFAR-10, CIFAR-100 and SVHN."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import ArrayLike

from exporters.datasets import pickles
from exporters.datasets.files import DatasetFile
from exporters.datasets.records import Images, Labels
from exporters.errors import ModelError

CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
IMAGE_SHAPE = (3, 32, 32)
IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class PackedBatch:
    """The images and labels of one batch file."""

    file: DatasetFile
    images: Images
    labels: Labels

    @property
    def split(self) -> str:
        return "test" if self.file.name.name.lower().startswith("test") else "train"

    @property
    def names(self) -> list[str]:
        return [f"{self.file.name.name}/{index}" for index in range(len(self.labels))]


@dataclass(frozen=True)
class PackedDataset:
    kind: str
    format_name: str
    classes: tuple[str, ...]
    batches: list[PackedBatch]


BatchReader = Callable[[bytes], tuple[Images, ArrayLike]]


@dataclass(frozen=True)
class PackedFormat:
    kind: str
    format_name: str
    file_pattern: str  # regular expression for batch file names
    read: BatchReader
    classes: tuple[str, ...] | str  # class names, or the name of the file that lists them

    def matches_batch_file(self, name: PurePosixPath) -> bool:
        return re.fullmatch(self.file_pattern, name.name.lower()) is not None


def _create_pickle_reader(label_key: str) -> BatchReader:
    def read_batch(data: bytes) -> tuple[Images, ArrayLike]:
        batch = pickles.load_dictionary(data)
        return batch["data"].to_numpy().reshape(-1, *IMAGE_SHAPE), batch[label_key]

    return read_batch


def _create_binary_reader(label_bytes: int) -> BatchReader:
    """Return a reader for records with `label_bytes` label bytes. CIFAR-100 stores the coarse label first."""

    def read_batch(data: bytes) -> tuple[Images, ArrayLike]:
        if len(data) % (label_bytes + IMAGE_BYTES):
            raise ValueError("the file ends in the middle of an image")
        rows = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + IMAGE_BYTES)
        return rows[:, label_bytes:].reshape(-1, *IMAGE_SHAPE), rows[:, label_bytes - 1]

    return read_batch


def _read_matlab(data: bytes) -> tuple[Images, ArrayLike]:
    """Read an SVHN file, whose axes are height, width, channel, image, and in which label 10 is the digit 0."""
    from scipy.io import loadmat

    arrays = loadmat(io.BytesIO(data), variable_names=("X", "y"))
    labels = arrays["y"].ravel()
    return arrays["X"].transpose(3, 2, 0, 1), np.where(labels == 10, 0, labels)


FORMATS = (
    PackedFormat(
        "CIFAR-10", "Python batches", r"data_batch_\d|test_batch", _create_pickle_reader("labels"), CIFAR10_CLASSES
    ),
    PackedFormat(
        "CIFAR-10", "binary batches", r"(data_batch_\d|test_batch)\.bin", _create_binary_reader(1), CIFAR10_CLASSES
    ),
    PackedFormat("CIFAR-100", "Python batches", r"train|test", _create_pickle_reader("fine_labels"), "meta"),
    PackedFormat("CIFAR-100", "binary batches", r"(train|test)\.bin", _create_binary_reader(2), "fine_label_names.txt"),
    PackedFormat("SVHN", ".mat files", r"(train|test)_32x32\.mat", _read_matlab, tuple("0123456789")),
)


def is_packed_file(name: PurePosixPath) -> bool:
    return any(
        packed_format.matches_batch_file(name) or name.name == packed_format.classes for packed_format in FORMATS
    )


def read_packed_dataset(files: list[DatasetFile]) -> PackedDataset | None:
    """Return the packed data set in `files`, or None if there is none."""
    matching_formats = [
        packed_format for packed_format in FORMATS if any(packed_format.matches_batch_file(file.name) for file in files)
    ]
    if not matching_formats:
        return None
    selected_format = matching_formats[0]
    batch_files = [file for file in files if selected_format.matches_batch_file(file.name)]
    conflicting_files = [
        file
        for packed_format in matching_formats
        if packed_format.kind != selected_format.kind
        for file in files
        if packed_format.matches_batch_file(file.name)
    ]
    conflicting_files += [
        file
        for file in batch_files
        if (file.source, file.name.parent) != (batch_files[0].source, batch_files[0].name.parent)
    ]
    if conflicting_files:
        raise ModelError(
            f"{batch_files[0]} and {conflicting_files[0]} belong to different data sets; specify the path of only one"
        )
    classes = _read_classes(selected_format, files, batch_files[0])
    batches = [_read_batch(selected_format, file, len(classes)) for file in batch_files]
    return PackedDataset(
        selected_format.kind, selected_format.format_name, classes, sorted(batches, key=lambda batch: batch.file.name)
    )


def _read_classes(selected_format: PackedFormat, files: list[DatasetFile], batch_file: DatasetFile) -> tuple[str, ...]:
    if isinstance(selected_format.classes, tuple):
        return selected_format.classes
    file = next((file for file in files if file.name == batch_file.name.parent / selected_format.classes), None)
    if file is None:
        raise ModelError(
            f"{batch_file} is a {selected_format.kind} batch, but the class name file "
            f"{selected_format.classes!r} is missing; "
            "specify the complete archive or its directory"
        )
    data = file.read()
    with _translate_parse_errors(file, selected_format.kind):
        if file.name.suffix == ".txt":
            return tuple(data.decode("utf-8-sig").split())
        return tuple(map(pickles.decode_text, pickles.load_dictionary(data)["fine_label_names"]))


def _read_batch(selected_format: PackedFormat, file: DatasetFile, class_count: int) -> PackedBatch:
    data = file.read()
    with _translate_parse_errors(file, selected_format.kind):
        images, raw_labels = selected_format.read(data)
        labels = np.asarray(raw_labels)
        if images.dtype != np.uint8 or images.shape[1:] != IMAGE_SHAPE or not len(images):
            raise ValueError("expected 32x32 8-bit RGB images")
        if labels.shape != (len(images),):
            raise ValueError(f"the file has {len(images)} images and {labels.size} labels")
        if not np.isin(labels, np.arange(class_count)).all():
            raise ValueError(f"a label is outside the range 0 to {class_count - 1}")
        return PackedBatch(file, images, labels.astype(np.int64))


@contextmanager
def _translate_parse_errors(file: DatasetFile, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickle and loadmat raise nearly any type on a damaged file
        cause = f"key {error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"{file} is not a valid {kind} file: {cause}; download it again") from error
