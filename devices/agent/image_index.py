"""A SQLite file of images and their feature vectors, searched by cosine similarity."""

from __future__ import annotations

import json
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .images import create_thumbnail

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"EBix", "big")
FEATURE_DTYPE = np.dtype("<f4")

# With the default 4 KB page, each 2.3 KB PNG would leave the rest of its page empty.
# Thumbnails have a separate table, so that loading the features does not read them.
SCHEMA = f"""
PRAGMA page_size = 1024;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE about (
    model_sha256 TEXT NOT NULL, model_source TEXT NOT NULL, classes TEXT NOT NULL, features INTEGER NOT NULL
);
CREATE TABLE images (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, predicted INTEGER NOT NULL, label TEXT, feature BLOB NOT NULL
);
CREATE TABLE pictures (id INTEGER PRIMARY KEY REFERENCES images, picture BLOB NOT NULL);
"""


@dataclass(frozen=True)
class IndexEntry:
    """An image to index."""

    name: str
    predicted_class: int  # index into the model's classes
    feature: ArrayLike
    data: bytes  # the image file
    label: str | None = None  # the name of its true class


@dataclass(frozen=True)
class IndexMatch:
    id: int
    similarity: float


@dataclass(frozen=True)
class IndexedImage:
    """An indexed image."""

    id: int  # starts at 1, in insertion order
    name: str
    predicted_class: int
    label: str | None
    thumbnail: bytes  # a PNG or JPEG file


def build_index(
    path: str | Path,
    entries: Iterable[IndexEntry],
    model_sha256: str,
    classes: Sequence[str],
    replace: bool = False,
    model_source: str = "",
) -> int:
    """Write `entries` to a new index and return the image count. `path` is replaced only when the index is complete."""
    path = Path(path)
    if path.exists() and not replace:
        raise ValueError(f"{path} already exists; choose another name or delete it")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".index-") as temp_directory:
        staging_path = Path(temp_directory) / "index"
        try:
            with closing(sqlite3.connect(staging_path)) as database, database:
                database.executescript(SCHEMA)
                image_count, feature_size = _insert_entries(database, entries, len(classes))
                metadata_row = (model_sha256, model_source, json.dumps(list(classes)), feature_size)
                database.execute("INSERT INTO about VALUES (?, ?, ?, ?)", metadata_row)
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        os.replace(staging_path, path)
    return image_count


def _insert_entries(database: sqlite3.Connection, entries: Iterable[IndexEntry], class_count: int) -> tuple[int, int]:
    """Insert `entries`, and return the image count and the feature size."""
    image_count, feature_size = 0, None
    for image_count, entry in enumerate(entries, 1):
        try:
            feature = _convert_feature(entry.feature, feature_size)
            if not 0 <= entry.predicted_class < class_count:
                raise ValueError(f"predicted class {entry.predicted_class} is out of range for {class_count} classes")
            thumbnail = create_thumbnail(entry.data)
        except ValueError as error:
            raise ValueError(f"cannot index {entry.name}: {error}") from error
        feature_size = feature.size
        row = (image_count, entry.name, int(entry.predicted_class), entry.label, feature.tobytes())
        database.execute("INSERT INTO images VALUES (?, ?, ?, ?, ?)", row)
        database.execute("INSERT INTO pictures VALUES (?, ?)", (image_count, thumbnail))
    if feature_size is None:
        raise ValueError("there are no images to index")
    return image_count, feature_size


def _convert_feature(feature: ArrayLike, feature_size: int | None) -> NDArray[np.float32]:
    vector: NDArray[np.float32] = np.asarray(feature, FEATURE_DTYPE).ravel()
    if feature_size is not None and vector.size != feature_size:
        raise ValueError(f"the feature has {vector.size} elements, but the index expects {feature_size}")
    if not np.isfinite(vector).all():
        raise ValueError("the feature contains NaN or infinity")
    return vector


def read_model_source(path: str | Path, model_sha256: str | None = None) -> str:
    """Return the source of the model that built the index at `path`. Validate the index, but load no features."""
    with open_index(path, model_sha256, load_features=False) as index:
        return index.model_source


def open_index(path: str | Path, model_sha256: str | None, load_features: bool = True) -> ImageIndex:
    """Open the index at `path` read-only. Raise ValueError if it is invalid or `model_sha256` is not its model."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"there is no index at {path}; build one with `bench index`")
    try:
        database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
    except sqlite3.Error as error:
        raise ValueError(f"cannot open {path}: {error}") from error
    index = ImageIndex(path, database)
    try:
        index.load_contents(model_sha256, load_features)
    except ValueError:
        index.close()
        raise
    return index


class ImageIndex:
    """A read-only index with its features in memory. Create it with `open_index`."""

    classes: tuple[str, ...]
    model_source: str

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path = path
        self._database = database

    def load_contents(self, model_sha256: str | None, load_features: bool) -> None:
        """Validate the file and load its metadata. If `model_sha256` is None, any model is accepted."""
        self._check_format()
        index_sha256, self.model_source, classes_json, feature_size = self._fetch_row(
            "SELECT model_sha256, model_source, classes, features FROM about"
        )
        if model_sha256 is not None and index_sha256 != model_sha256:
            raise ValueError(
                f"{self.path} was built with another model ({index_sha256[:12]}, not {model_sha256[:12]}); "
                "search with that model, or build a new index with `bench index`"
            )
        self.classes = tuple(json.loads(classes_json))
        if load_features:
            self._load_features(feature_size)

    def __enter__(self) -> ImageIndex:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._ids)

    def close(self) -> None:
        self._database.close()

    def search_images(self, feature: ArrayLike, predicted_class: int | None = None, top: int = 5) -> list[IndexMatch]:
        """Return the `top` images most similar to `feature`, restricted to `predicted_class` unless it is None.

        Ties are ordered by id. A zero vector has similarity 0 to everything.
        """
        if top < 1:
            raise ValueError(f"top must be at least 1, but is {top}")
        query = _convert_feature(feature, self._features.shape[1]).astype(np.float64)
        query /= np.linalg.norm(query) or 1.0
        class_slice = self._get_class_slice(predicted_class)
        rows = class_slice.start + self._select_candidate_rows(query, class_slice, top)
        similarities = np.clip((self._features[rows] * query).sum(axis=1) / self._norms[rows], -1.0, 1.0)
        ids = self._ids[rows]
        return [
            IndexMatch(int(ids[index]), float(similarities[index])) for index in np.lexsort((ids, -similarities))[:top]
        ]

    def fetch_images(self, ids: Iterable[int]) -> list[IndexedImage]:
        """Return the name, classes and thumbnail of each image in `ids`, in the same order."""
        query = "SELECT id, name, predicted, label, picture FROM images JOIN pictures USING (id) WHERE id = ?"
        return [IndexedImage(*self._fetch_row(query, int(image_id))) for image_id in ids]

    def _get_class_slice(self, predicted_class: int | None) -> slice:
        if predicted_class is None:
            return slice(0, len(self))
        start, stop = np.searchsorted(self._predicted_classes, [predicted_class, predicted_class + 1])
        return slice(int(start), int(stop))

    def _select_candidate_rows(self, query: NDArray[np.float64], class_slice: slice, top: int) -> NDArray[np.intp]:
        """Return the rows that may be in the `top` matches, as offsets into `class_slice`.

        A float32 product is fast, but may round even identical rows differently. It therefore only excludes rows that
        are below the threshold by more than its maximum rounding error; the caller ranks the rest in float64.
        """
        if class_slice.stop - class_slice.start <= top:
            return np.arange(class_slice.stop - class_slice.start)
        if not query.any():
            return np.argpartition(self._ids[class_slice], top)[:top]
        approximate_similarities = self._features[class_slice] @ query.astype(np.float32)
        approximate_similarities *= self._inverse_norms[class_slice]
        max_rounding_error = (query.size + 4) * np.finfo(np.float32).eps
        return np.flatnonzero(
            approximate_similarities >= np.partition(approximate_similarities, -top)[-top] - max_rounding_error
        )

    def _check_format(self) -> None:
        if self._fetch_row("PRAGMA application_id")[0] != APPLICATION_ID:
            raise self._create_format_error("wrong SQLite application_id")
        (version,) = self._fetch_row("PRAGMA user_version")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} is an index of version {version}, and this edge-bench reads version {FORMAT_VERSION}; "
                "upgrade edge-bench or build the index again"
            )

    def _load_features(self, feature_size: int) -> None:
        """Load the features sorted by predicted class, so that selecting a class is a slice without a copy."""
        try:
            keys = np.fromiter(self._database.execute("SELECT predicted, id FROM images ORDER BY id"), "i8,i8")
            order = np.argsort(keys["f0"], kind="stable")
            self._predicted_classes, self._ids = keys["f0"][order], keys["f1"][order]
            self._features = np.empty((len(keys), feature_size), np.float32)
            for row, (blob,) in zip(
                np.argsort(order), self._database.execute("SELECT feature FROM images ORDER BY id")
            ):
                self._features[row] = np.frombuffer(blob, FEATURE_DTYPE)
        except (sqlite3.Error, TypeError, ValueError) as error:
            raise self._create_format_error(str(error)) from error
        self._norms = np.sqrt(np.einsum("ij,ij->i", self._features, self._features, dtype=np.float64))
        self._norms[self._norms == 0] = 1.0
        self._inverse_norms = (1 / self._norms).astype(np.float32)

    def _fetch_row(self, query: str, *parameters: int) -> tuple[Any, ...]:
        try:
            row: tuple[Any, ...] | None = self._database.execute(query, parameters).fetchone()
        except sqlite3.Error as error:
            raise self._create_format_error(str(error)) from error
        if row is None:
            raise self._create_format_error("a row is missing")
        return row

    def _create_format_error(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is not a usable image index ({cause}); build one with `bench index`")
