"""File hashing and atomic file writing on the controller."""

import hashlib
import os
import shutil
import uuid
from pathlib import Path


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path` in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to `path`, so that a crash leaves either the old or the new content.

    Parent directories are created. An existing file keeps its mode, and a symbolic link is followed, not replaced.
    """
    target_path = path.resolve()
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = target_path.with_name(f".{target_path.name}.{uuid.uuid4().hex}")
    try:
        with temp_path.open("xb") as file:
            if target_path.exists():
                shutil.copymode(target_path, temp_path)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(target_path)
    finally:
        temp_path.unlink(missing_ok=True)
