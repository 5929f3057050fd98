"""`bench search`: queries an index on a device."""

import dataclasses
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from devices.agent.messages import SearchSpec, SearchTimings
from devices.client.worker import WorkerClient
from devices.inventory import Device
from exporters import cache, datasets
from exporters.datasets.records import match_class
from exporters.model import HashedFile
from exporters.variants.features import add_feature_output
from harness.cases.case import Case
from harness.context import Context
from harness.errors import UsageError
from harness.image_search.classifier import ImageFile, reduce_image, require_image_size
from harness.measurement.device_pool import DeviceLease, run_on_device
from harness.measurement.jobs import Job, JobFactory
from reports.views.image_search import PrecisionResult, SearchCosts, SearchHit, SearchResult

T = TypeVar("T")

QUERIES_PER_REQUEST = 500
TIMEOUT_SECONDS_PER_QUERY = 1.0  # covers decoding a photograph on a slow board
MAX_QUERY_BYTES = 200_000_000


@dataclass(frozen=True)
class SearchRequest:
    case: Case
    index_path: Path
    top: int
    narrow: bool  # search only the predicted class


@dataclass(frozen=True)
class _SearchWorker:
    """A worker that has loaded the model, on a device that has the index and the queries."""

    request: SearchRequest
    lease: DeviceLease
    job: Job
    client: WorkerClient
    spec: SearchSpec
    query_names: Sequence[str]
    idle_mb: float

    @property
    def timeout_seconds(self) -> float:
        query_count = min(len(self.query_names), QUERIES_PER_REQUEST)
        return self.job.base_timeout_seconds + TIMEOUT_SECONDS_PER_QUERY * query_count

    def create_costs(self, timings: SearchTimings) -> SearchCosts:
        case, session = self.request.case, self.lease.session
        return SearchCosts(
            model=case.model.name,
            trained=case.model.metadata.trained,
            device=session.device.name,
            emulated=session.machine.emulated,
            runtime=f"{case.runtime.name} {self.job.runtime.version}",
            threads=self.job.threads,
            stage_ms=timings.stage_ms,
            query_ms=timings.query_ms,
            open_ms=timings.open_ms,
            memory_mb=timings.peak_mb - self.idle_mb,
            peak_mb=timings.peak_mb,
            indexed=timings.indexed_count,
            index_kb=self.request.index_path.stat().st_size / 1000,
        )


def search_image(request: SearchRequest, image: Path, device: Device, context: Context) -> tuple[SearchResult, bytes]:
    """Return the matches of one image, and its thumbnail."""
    if image.stat().st_size > MAX_QUERY_BYTES:
        raise UsageError(f"{image} is over {MAX_QUERY_BYTES // 10**6} MB; specify an image file")
    content = image.read_bytes()
    thumbnail, _ = reduce_image(image.name, content, require_image_size(request.case.model))

    def run_query(worker: _SearchWorker) -> SearchResult:
        reply = worker.client.search_image(worker.spec, image.name, worker.timeout_seconds)
        hits = [
            SearchHit(
                id=match.id,
                name=match.name,
                similarity=match.similarity,
                predicted=match.predicted,
                label=match.label,
                picture=match.thumbnail,
            )
            for match in reply.matches
        ]
        costs = worker.create_costs(reply.timings)
        return SearchResult(
            query=image.name, predicted=reply.predicted, narrowed=request.narrow, hits=hits, costs=costs
        )

    return _run_with_worker(request, [(image.name, None, content)], device, context, run_query), thumbnail


def measure_precision(request: SearchRequest, queries: Path, device: Device, context: Context) -> PrecisionResult:
    """Return the share of matches that have their query's class. `queries` is a labelled set of images."""
    query_labels: list[str] = []

    def iter_queries() -> Iterator[ImageFile]:
        for name, label, content in datasets.walk_images(queries, "evaluation"):
            if label is None:
                raise UsageError(
                    f"{name} in {queries} has no class; precision needs one directory of queries per class"
                )
            query_labels.append(label)
            yield name, label, content

    def run_queries(worker: _SearchWorker) -> PrecisionResult:
        names, replies = worker.query_names, []
        for start in range(0, len(names), QUERIES_PER_REQUEST):
            worker.lease.update_status(f"searching, {start} of {len(names):,} queries")
            batch = names[start : start + QUERIES_PER_REQUEST]
            replies.append(worker.client.find_neighbor_labels(worker.spec, start, batch, worker.timeout_seconds))
        match_labels = [labels for reply in replies for labels in reply.labels]
        return PrecisionResult(
            queries=len(names),
            top=request.top,
            narrowed=request.narrow,
            precision=100 * _count_correct(query_labels, match_labels, request.index_path) / (len(names) * request.top),
            own=sum(reply.indexed_query_count for reply in replies),
            costs=worker.create_costs(replies[0].timings),
        )

    return _run_with_worker(request, iter_queries(), device, context, run_queries)


def _count_correct(query_labels: Sequence[str], match_labels: Sequence[Sequence[str | None]], index_path: Path) -> int:
    pairs = [(query, match) for query, labels in zip(query_labels, match_labels, strict=True) for match in labels]
    if any(match is None for _, match in pairs):
        raise UsageError(f"{index_path} has images with no class; to score precision, index one directory per class")
    classes = sorted({match for _, match in pairs if match is not None})
    if classes and not any(match_class(label, classes) for label in set(query_labels)):
        raise UsageError(f"no query's class, such as {query_labels[0]!r}, is among the index's, such as {classes[0]!r}")
    return sum(match is not None and match_class(match, [query]) is not None for query, match in pairs)


def _run_with_worker(
    request: SearchRequest,
    queries: Iterable[ImageFile],
    device: Device,
    context: Context,
    task: Callable[[_SearchWorker], T],
) -> T:
    case = dataclasses.replace(request.case, model=add_feature_output(request.case.model))
    with cache.create_temp_directory() as temp_directory:
        archive_path = temp_directory / "queries.zip"
        names = _write_archive(queries, archive_path)

        def run_task(lease: DeviceLease) -> T:
            factory = JobFactory(lease, needs_pillow=True)
            job = factory.create_job(case)
            spec = SearchSpec(
                index_path=factory.upload_file("the index", "index.db", HashedFile.from_path(request.index_path)),
                queries_path=factory.upload_file("the queries", "queries.zip", HashedFile.from_path(archive_path)),
                model_sha256=request.case.model.sha256,
                narrow=request.narrow,
                top=request.top,
            )
            lease.begin_timing()
            with lease.session.start_worker(job.runtime.location, may_fork=False) as client:
                idle_mb = client.load_model(job.model_spec, 1, job.base_timeout_seconds).idle_mb
                return task(_SearchWorker(request, lease, job, client, spec, names, idle_mb))

        return run_on_device(device, context, run_task)


def _write_archive(image_files: Iterable[ImageFile], path: Path) -> list[str]:
    """Write a reproducible archive, so that the same files are uploaded only once. Return the files' names."""
    names: list[str] = []
    with zipfile.ZipFile(path, "w") as archive:
        for name, _, content in image_files:
            archive.writestr(zipfile.ZipInfo(str(len(names))), content)
            names.append(name)
    return names
