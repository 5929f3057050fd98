"""Finds the indexed images that are most similar to a query image, and times each stage."""

from __future__ import annotations

import base64
import statistics
import time
import zipfile
from collections.abc import Sequence
from functools import cache

from . import images, system
from .backends import LoadedModel
from .image_index import ImageIndex, IndexedImage, IndexMatch, open_index
from .messages import MatchedImage, NeighborLabels, QueryResult, SearchSpec, SearchTimings

STAGES = ("decode", "feature", "rank", "fetch")
REPEAT_SECONDS, MAX_REPEAT_COUNT = 0.3, 50
IDENTICAL_SIMILARITY = 1 - 1e-6


@cache
def _open_index(path: str, model_sha256: str) -> tuple[ImageIndex, float]:
    """Return the index and the seconds that opening it took."""
    start_time = time.perf_counter()
    return open_index(path, model_sha256), time.perf_counter() - start_time


class _QueryRunner:
    def __init__(self, model: LoadedModel, index: ImageIndex, narrow: bool) -> None:
        self._run, self._index, self._narrow = model.run, index, narrow
        ((self._input_name, self._template),) = model.feeds.items()
        self.stage_seconds: list[list[float]] = []  # per query, in the order of STAGES

    def run_query(self, name: str, data: bytes, top: int) -> tuple[int, list[IndexMatch], list[IndexedImage]]:
        """Return the predicted class of the image file `data`, its `top` matches, and their index records."""
        timestamps = [time.perf_counter()]
        try:
            pixels = images.decode_image(data, self._template.shape[2:])
        except ValueError as error:
            raise ValueError(f"cannot read {name}: {error}") from error
        feeds = {self._input_name: images.convert_to_input(pixels[None]).astype(self._template.dtype)}
        timestamps.append(time.perf_counter())
        outputs = self._run(feeds)
        predicted = int(outputs[0].argmax())
        timestamps.append(time.perf_counter())
        matches = self._index.search_images(outputs[-1], predicted if self._narrow else None, top)
        timestamps.append(time.perf_counter())
        records = self._index.fetch_images(match.id for match in matches)
        timestamps.append(time.perf_counter())
        self.stage_seconds.append([end - start for start, end in zip(timestamps, timestamps[1:])])
        return predicted, matches, records

    def summarize_timings(self, open_seconds: float) -> SearchTimings:
        stage_ms = {name: 1000 * statistics.median(times) for name, times in zip(STAGES, zip(*self.stage_seconds))}
        query_ms = 1000 * statistics.median(map(sum, self.stage_seconds))
        return SearchTimings(stage_ms, query_ms, 1000 * open_seconds, len(self._index), system.get_own_peak_mb())


def search_image(model: LoadedModel, spec: SearchSpec, name: str) -> QueryResult:
    """Search for the first image of the query archive. The query is repeated, so that the timings are warm."""
    index, open_seconds = _open_index(spec.index_path, spec.model_sha256)
    runner = _QueryRunner(model, index, spec.narrow)
    with zipfile.ZipFile(spec.queries_path) as archive:
        data = archive.read("0")
    predicted, matches, records = runner.run_query(name, data, spec.top)
    runner.stage_seconds.clear()
    deadline = time.perf_counter() + REPEAT_SECONDS
    for _ in range(MAX_REPEAT_COUNT):
        runner.run_query(name, data, spec.top)
        if time.perf_counter() >= deadline:
            break
    matched_images = [
        MatchedImage(
            record.id,
            record.name,
            match.similarity,
            index.classes[record.predicted_class],
            record.label,
            base64.b64encode(record.thumbnail).decode(),
        )
        for match, record in zip(matches, records)
    ]
    return QueryResult(index.classes[predicted], matched_images, runner.summarize_timings(open_seconds))


def find_neighbor_labels(model: LoadedModel, spec: SearchSpec, start: int, names: Sequence[str]) -> NeighborLabels:
    """Return the true classes of each query's matches. A query that is in the index does not match itself."""
    index, open_seconds = _open_index(spec.index_path, spec.model_sha256)
    runner = _QueryRunner(model, index, spec.narrow)
    labels, indexed_query_count = [], 0
    with zipfile.ZipFile(spec.queries_path) as archive:
        for query_index, name in enumerate(names, start):
            data = archive.read(str(query_index))
            _, matches, records = runner.run_query(name, data, spec.top + 1)
            # A weak model maps different images to one feature vector, so only the thumbnail identifies an image.
            may_be_indexed = matches and matches[0].similarity >= IDENTICAL_SIMILARITY
            thumbnail = images.create_thumbnail(data) if may_be_indexed else None
            own_record = next((record for record in records if record.thumbnail == thumbnail), None)
            indexed_query_count += own_record is not None
            labels.append([record.label for record in records if record is not own_record][: spec.top])
    return NeighborLabels(labels, indexed_query_count, runner.summarize_timings(open_seconds))
