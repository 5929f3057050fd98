"""Finds the results file and the command line that `bench run --resume` continues."""

import contextlib
import json
import secrets
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from exporters import cache
from harness.errors import UsageError
from harness.run.redaction import REDACTED_PATH, redact_text
from reports.errors import ResultsError
from reports.results import store
from reports.results.atomic_file import write_atomically

PACING_OPTIONS = ("--wait", "--max-time", "--format", "--reference")  # these may change when a run is resumed


def create_results_path() -> Path:
    """Return a new path in ./results. The random suffix separates runs that start in the same second."""
    return store.DEFAULT_DIRECTORY / f"{datetime.now():%Y-%m-%d_%H%M%S}_{secrets.token_hex(2)}.json"


def remove_options(command: Sequence[str], options: Sequence[str] = PACING_OPTIONS) -> list[str]:
    """Return `command` without `options` and their values."""
    pairs = zip(["", *command], command, strict=False)
    return [word for previous, word in pairs if previous not in options and word.partition("=")[0] not in options]


def is_same_command(first: Sequence[str], second: Sequence[str]) -> bool:
    return list(map(redact_text, remove_options(first))) == list(map(redact_text, remove_options(second)))


def find_resumable_file(command: Sequence[str] | None) -> Path | None:
    """Return the newest file in ./results that `command` wrote, or that any command wrote if it is None."""
    for path in sorted(store.DEFAULT_DIRECTORY.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime, reverse=True):
        with contextlib.suppress(ResultsError):
            stored_command = store.load_results(path, include_samples=False).command
            if command is None or is_same_command(stored_command, command):
                return path
    return None


def save_private_command(path: Path, command: Sequence[str]) -> None:
    """Keep a command line in the cache if its results file gets only a redacted copy."""
    if list(command) != list(map(redact_text, command)):
        write_atomically(cache.get_state_path(path, ".json"), json.dumps(command).encode())


def load_command(path: Path) -> list[str]:
    """Return the command line that wrote the results file at `path`."""
    stored_command = store.load_results(path, include_samples=False).command
    with contextlib.suppress(OSError, ValueError):
        private_command: list[str] = json.loads(cache.get_state_path(path, ".json").read_bytes())
        if is_same_command(private_command, stored_command):
            return private_command
    if any(REDACTED_PATH in word for word in remove_options(stored_command, ["--out"])):
        raise UsageError(f"{path} does not store absolute paths; repeat the original command with --resume")
    return stored_command
