"""Atomic, durable file replacement."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from reports.errors import ResultsError


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`. After an error or a crash, `path` has either its old content or all of `content`."""
    target_path = path.resolve()
    if target_path.exists() and not target_path.is_file():
        raise ResultsError(f"{path} is not a regular file. Specify a file path.")
    staging_path = target_path.with_name(f".{secrets.token_hex(6)}.part")
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        with staging_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staging_path.replace(target_path)
    except OSError as error:
        raise ResultsError(f"cannot write {path}: {error.strerror}. Fix the cause, or choose another --out.") from error
    finally:
        with suppress(OSError):
            staging_path.unlink()
    with suppress(OSError):  # Windows and some network file systems cannot fsync a directory
        directory_descriptor = os.open(target_path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)
