"""Resolve the batch size and the counts of a user's ONNX file, with caching."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from exporters import cache, child_process
from exporters.graph.onnx_file import OnnxFile
from exporters.inputs.sizing import InputPlan
from exporters.model import Counts, HashedFile, ModelInput


@dataclass(frozen=True)
class BatchResolution:
    inputs: tuple[ModelInput, ...]
    batch: int
    resizable: bool
    rebatched_files: tuple[str, ...]  # the file keys of the rebatched graph; empty if the original is used
    counts: Counts


def resolve_batch(file: OnnxFile, plan: InputPlan, on_poll: Callable[[], None]) -> tuple[OnnxFile, BatchResolution]:
    """Return the file to run, which is a cached copy if the graph was rebatched, and its BatchResolution."""
    # The key omits `plan.files`, since the inputs already refer to their files by hash.
    entry_directory = cache.get_entry_directory("batch-resolutions", file.sha256, replace(plan, files={}))
    resolution = cache.read_record(entry_directory, BatchResolution)
    if resolution is None:
        with cache.create_temp_directory() as staging_directory:
            resolution = child_process.call_function(
                "exporters.batching.trials:resolve_by_trials", file, plan, staging_directory, on_poll=on_poll
            )
            cache.write_record(staging_directory, resolution)
            cache.publish_entry(staging_directory, entry_directory)
    if resolution.rebatched_files:
        file = replace(
            file, files={key: HashedFile.from_path(entry_directory / key) for key in resolution.rebatched_files}
        )
    return file, resolution
