"""Runs a command in a child process, through `harness.cli.api`.

The child isolates the measurement from the caller's memory, thread pools and module names.
"""

import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge_bench._models import resolve_sources
from edge_bench.errors import InvalidArgumentError, InvalidModelError, MeasurementError

# -P and -E keep the caller's own modules off the child's import path.
CHILD_COMMAND = (sys.executable, "-P", "-E", "-m", "harness.cli.api")
STOP_TIMEOUT_SECONDS = 15.0
USAGE_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130


@dataclass(frozen=True)
class CommandReply:
    exit_code: int
    stdout: str
    html: str
    records: list[dict[str, Any]]  # rows or verdicts
    results_path: str | None


def run_command(
    command: str,
    arguments: Sequence[object],
    options: Mapping[str, object],
    *,
    names: Sequence[str] | None = None,
    example_input: object = None,
    quiet: bool = False,
) -> CommandReply:
    """Return the output of `bench command`. Raises BenchError if the command ended without output."""
    with tempfile.TemporaryDirectory(prefix="edge-bench-") as directory_name:
        directory = Path(directory_name)
        sources = resolve_sources(arguments, example_input, directory)
        request = {"command": command, "arguments": sources, "names": names, "options": dict(options)}
        (directory / "request.json").write_text(json.dumps(request, default=_encode_option_value))
        exit_code, stderr_tail = _run_child(directory, quiet)
        if exit_code == INTERRUPTED_EXIT_CODE:
            raise KeyboardInterrupt
        if not (directory / "reply.json").exists():
            raise MeasurementError(f"bench {command} ended with exit code {exit_code}\n{stderr_tail}".strip())
        reply = json.loads((directory / "reply.json").read_bytes())
        stdout = (directory / "stdout").read_text(encoding="utf-8")
    error, is_model_error = reply.pop("error"), reply.pop("is_model_error")
    if error is None and exit_code == USAGE_EXIT_CODE:  # Typer prints its own usage errors
        error = stderr_tail.strip().rpartition("\n")[2].removeprefix("Error: ")
    if error is not None:
        usage_error_type = InvalidModelError if is_model_error else InvalidArgumentError
        raise (usage_error_type if exit_code == USAGE_EXIT_CODE else MeasurementError)(error)
    return CommandReply(exit_code, stdout, **reply)


def _encode_option_value(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # a NumPy or PyTorch number or array
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise InvalidArgumentError(f"{value!r} is not a valid option value; pass a string, number, path, list or dict")


def _run_child(directory: Path, quiet: bool) -> tuple[int, str]:
    """Return the child's exit code and the end of its stderr. The child stops when its stdin is closed."""
    stderr_lines: collections.deque[str] = collections.deque(maxlen=5)
    with (
        (directory / "stdout").open("wb") as stdout_file,
        subprocess.Popen(
            [*CHILD_COMMAND, str(directory)],
            stdin=subprocess.PIPE,
            stdout=stdout_file,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # a second SIGINT, sent to the caller's process group, would abort its clean-up
        ) as process,
    ):
        assert process.stderr
        try:
            for line in process.stderr:
                stderr_lines.append(line)
                if not quiet:
                    print(line, end="", file=sys.stderr, flush=True)
            process.wait()
        except BaseException:
            _stop_process_tree(process)
            raise
    return process.returncode, "".join(stderr_lines)


def _stop_process_tree(process: "subprocess.Popen[str]") -> None:
    """Let the child save its results and stop its workers, then kill any process that remains."""
    import psutil

    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=STOP_TIMEOUT_SECONDS)  # closes stdin
    finally:
        process.kill()
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        process.wait()
