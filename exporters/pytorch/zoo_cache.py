"""Cached ONNX exports of the zoo networks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from exporters import cache, child_process
from exporters.errors import ExportError
from exporters.model import Counts
from exporters.zoo.catalog import ZooSpec


@dataclass(frozen=True)
class ZooExport:
    sha256: str
    counts: Counts


def get_export_directory(spec: ZooSpec) -> Path:
    return cache.get_entry_directory("zoo", spec.name)


def get_zoo_exports(
    specs: Iterable[ZooSpec], update_status: Callable[[str], None]
) -> dict[ZooSpec, ZooExport | ExportError]:
    """Return the export or the error for each of `specs`. Missing or corrupt entries are exported first."""
    exports: dict[ZooSpec, ZooExport | ExportError] = {}
    missing_specs = list(dict.fromkeys(specs))
    failure = None
    while True:
        exports |= {
            spec: export
            for spec in missing_specs
            if (export := cache.read_record(get_export_directory(spec), ZooExport))
        }
        missing_specs = [spec for spec in missing_specs if spec not in exports]
        if failure and missing_specs:  # exports run in order, so the first missing one is the one that failed
            exports[missing_specs.pop(0)] = failure
        if not missing_specs:
            return exports
        jobs = [(spec, get_export_directory(spec)) for spec in missing_specs]
        try:
            child_process.call_function(
                "exporters.pytorch.zoo_export:export_networks",
                jobs,
                on_poll=partial(_report_progress, jobs, update_status),
            )
            failure = ExportError(f"the export was deleted from the cache in {cache.get_cache_root()}")
        except ExportError as error:
            failure = error


def _report_progress(jobs: list[tuple[ZooSpec, Path]], update_status: Callable[[str], None]) -> None:
    completed_count = sum((entry_directory / cache.RECORD_FILENAME).exists() for _, entry_directory in jobs[:-1])
    update_status(f"exporting {jobs[completed_count][0].name} ({completed_count + 1} of {len(jobs)})")
