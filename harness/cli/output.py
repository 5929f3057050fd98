"""Validates --out, and writes a command's output to that file or to stdout."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import UsageError

if TYPE_CHECKING:
    from exporters.model import ModelRequest
    from reports.charts.canvas import ChartSize, Panel
    from reports.rendering.tables import Table

CHART_SUFFIXES = ("png", "svg", "pdf")
# A file with one of these suffixes is expected to have that format. Any other suffix, or none, allows any format.
RESERVED_SUFFIXES = frozenset(
    {*CHART_SUFFIXES, "json", "csv", "md", "tex", "html", "htm", "xml", "db", "jpg", "jpeg"}
    | {"onnx", "data", "py", "pt", "pth", "npy", "yaml", "yml", "zip", "tar", "gz", "xz"}
)
# The files of a tuned directory or a training directory that are read when it is used as a model.
MODEL_DIRECTORY_FILENAMES = ("model.onnx", "plain/model.onnx", "settings.json", "training.json", "tuning.json")


def get_suffix(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def check_suffix(path: Path | None, allowed_suffixes: Collection[str]) -> None:
    """Reject a suffix that denotes another format than the one that will be written."""
    if path and get_suffix(path) in RESERVED_SUFFIXES and get_suffix(path) not in allowed_suffixes:
        expected = " or ".join(f".{name}" for name in allowed_suffixes)
        raise UsageError(f"{path} would not contain {get_suffix(path)} data; use a name that ends in {expected}")


def check_output_path(output_path: Path | None, force: bool, input_paths: Iterable[Path | str | None] = ()) -> None:
    """Raise UsageError if `output_path` exists without `force`, or is a directory, an input or a results file.

    Call this before any slow work.
    """
    from reports.results.store import is_results_file

    if output_path is None or not output_path.exists():
        return
    if output_path.is_dir():
        raise UsageError(f"{output_path} is a directory. Set --out to a file name.")
    if any(path and Path(path).exists() and output_path.samefile(path) for path in input_paths):
        raise UsageError(f"{output_path} is an input of this command, so it is not replaced. Choose another --out.")
    if is_results_file(output_path):
        raise UsageError(f"{output_path} is a results file, which this command cannot replace. Choose another --out.")
    if not force:
        raise UsageError(f"{output_path} exists. Add --force to replace it, or choose another --out.")


def iterate_input_paths(request: "ModelRequest", *other_paths: Path | str | None) -> Iterator[Path | str | None]:
    """Yield `other_paths` and the paths that preparing `request` may read. Some of them may not exist."""
    from exporters.graph import onnx_file
    from exporters.sources import expand_user, find_native_file, identify_program

    source = expand_user(request.source)
    yield from (*other_paths, source, request.weights, *request.values.values())
    yield from (source / name for name in MODEL_DIRECTORY_FILENAMES)
    graph_path = source / "model.onnx" if source.is_dir() else source
    if native_path := find_native_file(source):
        yield from (native_path, native_path.with_suffix(".bin"))
    elif graph_path.is_file() and not identify_program(graph_path):  # the graph lists its external weights
        yield from (file.path for file in onnx_file.read_onnx_file(graph_path, str(graph_path)).files.values())


def check_chart_path(output_path: Path | None, force: bool, input_paths: Iterable[Path | None] = ()) -> None:
    if output_path and get_suffix(output_path) not in CHART_SUFFIXES:
        raise UsageError(
            f"cannot write a chart to {output_path}: the file name must end in .{', .'.join(CHART_SUFFIXES)}."
        )
    check_output_path(output_path, force, input_paths)


def write_stdout(text: str) -> None:
    """Write `text` to stdout in UTF-8, regardless of the locale."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())


def print_tables(tables: Sequence["Table"]) -> None:
    from harness.cli.console import print_table

    for index, table in enumerate(tables):
        if index:
            print()
        print_table(table)


def write_chart(panels: Sequence["Panel"], output_path: Path, size: "ChartSize | None" = None) -> None:
    from harness.cli.console import print_message
    from reports.charts.layout import MAX_PANELS, render_panels

    if not panels:
        raise UsageError(f"no row has a latency, so {output_path} was not written.")
    if len(panels) > MAX_PANELS:
        print_message(
            f"Only {MAX_PANELS} of {len(panels)} panels are drawn. Specify fewer results files to see the others."
        )
    write_file(output_path, render_panels(panels, get_suffix(output_path), size, print_message))


def write_file(output_path: Path, content: bytes) -> None:
    from harness.cli.console import print_message
    from reports.results.atomic_file import write_atomically

    write_atomically(output_path, content)
    print_message(f"Wrote {output_path}")
