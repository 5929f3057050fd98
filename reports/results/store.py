"""Saving, loading and discovery of results files."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from reports.errors import ResultsError
from reports.results.atomic_file import write_atomically
from reports.results.merge import merge_runs
from reports.results.records import Process, Results, Row
from reports.results.versioned_file import has_format, load_versioned_file

DEFAULT_DIRECTORY = Path("results")


class _RowWithoutSamples(Row):
    """A row that skips `processes`, which dominates the time to parse a file."""

    processes: list[Process] = Field(default=[], validation_alias="not read")


class _ResultsWithoutSamples(Results):
    rows: list[_RowWithoutSamples]  # type: ignore[assignment]


def save_results(results: Results, path: Path) -> None:
    write_atomically(path, results.model_dump_json().encode() + b"\n")


def load_results(path: Path, *, include_samples: bool = True) -> Results:
    """Load the results file `path`. If `include_samples` is False, each row's `processes` is empty."""
    return load_versioned_file(
        path, Results if include_samples else _ResultsWithoutSamples, "results file", "bench run"
    )


def is_results_file(path: Path) -> bool:
    """Return True if `path` is a results file of any version."""
    return has_format(path, Results)


def load_runs(
    paths: Sequence[Path], default_directory: Path = DEFAULT_DIRECTORY, *, include_samples: bool = True
) -> tuple[list[Results], list[str]]:
    """Return the runs in the files and directories `paths`, and a notice for each skipped file.

    Empty `paths` selects `default_directory`. An invalid file is skipped only if it was found through a directory.
    """
    if not paths and not default_directory.is_dir():
        raise ResultsError(
            f"directory {default_directory} does not exist. Run `bench run` first, or specify a results file."
        )
    paths = paths or [default_directory]
    runs: dict[Path, Results] = {}
    notices = []
    for path in paths:
        is_directory = path.is_dir()
        for file_path in _list_json_files(path) if is_directory else [path]:
            try:
                runs[file_path.resolve()] = load_results(file_path, include_samples=include_samples)
            except ResultsError as error:
                if not is_directory:
                    raise
                notices.append(f"skipped: {error}")
    if not any(run.rows for run in runs.values()):
        raise ResultsError("; ".join([f"no results in {', '.join(map(str, paths))}: run `bench run` first", *notices]))
    return list(runs.values()), notices


def _list_json_files(directory: Path) -> list[Path]:
    return sorted(
        path for path in directory.iterdir() if path.suffix.lower() == ".json" and not path.name.startswith(".")
    )


def load_merged_rows(
    paths: Sequence[Path], default_directory: Path = DEFAULT_DIRECTORY, *, include_samples: bool = True
) -> tuple[list[Row], list[str]]:
    """Return one row per case from the runs in `paths`, and the notices of `load_runs`."""
    runs, notices = load_runs(paths, default_directory, include_samples=include_samples)
    return merge_runs([run.rows for run in runs]), notices
