"""Cache entries: directories keyed by a hash of their inputs, safe against interruption and concurrent writers."""

import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")

RECORD_FILENAME = "record.json"
CHECKSUMS_FILENAME = ".checksums.json"
TEMP_PREFIX = "edge-bench-"
MAX_TEMP_AGE_SECONDS = 24 * 3600  # far longer than any export may take


def get_cache_root() -> Path:
    return Path(os.environ.get("EDGE_BENCH_CACHE") or platformdirs.user_cache_dir("edge-bench")).absolute()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_entry_directory(namespace: str, *key_parts: object) -> Path:
    """Return the directory for `key_parts`, the current source code and the library versions. It may not exist yet."""
    key = hashlib.sha256(repr((_get_toolchain_fingerprint(), key_parts)).encode()).hexdigest()[:32]
    return get_cache_root() / namespace / key


@functools.cache
def _get_toolchain_fingerprint() -> tuple[str, ...]:
    source_paths = sorted(Path(__file__).parent.rglob("*.py"))
    return *map(hash_file, source_paths), *map(_get_package_version, ("torch", "onnx", "onnxruntime"))


def _get_package_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # builds such as onnxruntime-gpu have another distribution name
        return repr([metadata.version(name) for name in metadata.packages_distributions().get(package, [])])


@contextmanager
def create_temp_directory() -> Iterator[Path]:
    """Yield an empty directory on the cache's file system, so that `publish_entry` can rename files out of it."""
    parent = get_cache_root() / "partial"
    parent.mkdir(parents=True, exist_ok=True)
    for temp_path in parent.glob(f"{TEMP_PREFIX}*"):
        with suppress(FileNotFoundError):
            if time.time() - temp_path.stat().st_mtime > MAX_TEMP_AGE_SECONDS:
                shutil.rmtree(temp_path, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=TEMP_PREFIX, ignore_cleanup_errors=True) as directory:
        yield Path(directory)


def publish_entry(staging_directory: Path, entry_directory: Path) -> None:
    """Move each file to `entry_directory` atomically. The checksums go last, so an interrupted entry is not intact."""
    paths = [path for path in staging_directory.rglob("*") if path.is_file()]
    checksums = {path.relative_to(staging_directory).as_posix(): hash_file(path) for path in paths}
    (staging_directory / CHECKSUMS_FILENAME).write_text(json.dumps(checksums))
    for name in (*checksums, CHECKSUMS_FILENAME):
        (entry_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / name).replace(entry_directory / name)


def is_intact(directory: Path) -> bool:
    """Return True if the entry exists and every file has the content that it was published with."""
    try:
        checksums = json.loads((directory / CHECKSUMS_FILENAME).read_bytes())
        return all(hash_file(directory / name) == checksum for name, checksum in checksums.items())
    except (OSError, ValueError, AttributeError):
        return False


def ensure_file(directory: Path, name: str, write_file: Callable[[Path], object]) -> Path:
    """Return the path of a single-file entry. Unless the entry is intact, `write_file` creates the file first."""
    if not is_intact(directory):
        with create_temp_directory() as temp_directory:
            write_file(temp_directory / name)
            publish_entry(temp_directory, directory)
    return directory / name


def get_state_path(output_path: Path, suffix: str) -> Path:
    """Return the path in the cache for state that belongs to an output file or directory."""
    (get_cache_root() / "state").mkdir(parents=True, exist_ok=True)
    return get_cache_root() / "state" / (hashlib.sha256(bytes(output_path.resolve())).hexdigest()[:32] + suffix)


def try_lock_output(output_path: Path) -> BaseFileLock | None:
    """Return an acquired lock on an output file or directory, or None if another process holds it."""
    lock = FileLock(get_state_path(output_path, ".lock"), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def write_record(directory: Path, record: object) -> None:
    (directory / RECORD_FILENAME).write_bytes(_get_adapter(type(record)).dump_json(record))


def read_record(directory: Path, record_type: type[T]) -> T | None:
    """Return the record in `directory`, or None if the entry is missing or corrupt."""
    if not is_intact(directory):
        return None
    try:
        record: T = _get_adapter(record_type).validate_json((directory / RECORD_FILENAME).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    return record


_get_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)
