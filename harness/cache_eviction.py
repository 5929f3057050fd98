"""Lists the cache's entries, and removes the least recently used ones while no other command is running."""

import contextlib
import functools
import math
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from exporters import cache
from harness.errors import UsageError

LIMIT_VARIABLE = "EDGE_BENCH_CACHE_LIMIT_GB"
DEFAULT_LIMIT_GB = 10.0
_ENTRY_NAME = re.compile(r"[0-9a-f]{16,64}")
_LOCK_DIRECTORY_NAME = "running"
_BOOKKEEPING_NAMES = (_LOCK_DIRECTORY_NAME, "partial", "state", "store")


@dataclass(frozen=True)
class CacheEntry:
    directory: Path
    size_bytes: int
    last_use_time: float  # the latest access or modification time of its files


def get_limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 1e9
    raise UsageError(f"{LIMIT_VARIABLE} is {text!r}; set it to a number of gigabytes, such as 10")


@functools.cache
def register_command(root: Path) -> BaseFileLock:
    """Protect the entries in `root` from other commands' evictions until this process exits."""
    with _get_eviction_lock(root):
        lock = FileLock(root / _LOCK_DIRECTORY_NAME / f"{uuid.uuid4().hex}.command", thread_local=False)
        lock.acquire()
    return lock


def list_entries(root: Path) -> list[CacheEntry]:
    """Return the entries that edge-bench wrote, least recently used first. `root` may also hold a user's files."""
    entries = []
    for directory in (path for namespace in _list_namespaces(root) for path in namespace.iterdir()):
        if _is_own_entry(directory):
            with contextlib.suppress(FileNotFoundError):  # another command is replacing it
                stats = [path.lstat() for path in directory.rglob("*") if path.is_file()]
                last_use_time = max((max(stat.st_atime, stat.st_mtime) for stat in stats), default=0.0)
                entries.append(CacheEntry(directory, sum(stat.st_size for stat in stats), last_use_time))
    return sorted(entries, key=lambda entry: entry.last_use_time)


def evict_entries(root: Path, limit_bytes: float) -> int | None:
    """Reduce the cache to `limit_bytes`, and return the bytes freed. Return None if another command is running."""
    with contextlib.ExitStack() as stack:
        with _get_eviction_lock(root):
            if _is_in_use(root):
                return None
            entries, freed_bytes = list_entries(root), 0
            excess_bytes = sum(entry.size_bytes for entry in entries) - limit_bytes
            for entry in entries:
                if freed_bytes < excess_bytes:
                    # The rename is atomic, so an interrupted deletion leaves no partial entry.
                    trash_directory = stack.enter_context(cache.create_temp_directory())
                    shutil.move(entry.directory, trash_directory)
                    freed_bytes += entry.size_bytes
        return freed_bytes


def enforce_limit(root: Path, limit_bytes: float) -> None:
    """End this command's registration, and evict entries if any were added or the limit changed since the last scan."""
    register_command(root).release()
    register_command.cache_clear()
    stamp_path = root / _LOCK_DIRECTORY_NAME / "last-scan"
    with contextlib.suppress(OSError):  # housekeeping must not change a command's exit code
        state = repr((limit_bytes, [(path.name, path.stat().st_mtime_ns) for path in _list_namespaces(root)]))
        if not (stamp_path.exists() and stamp_path.read_text() == state) and evict_entries(root, limit_bytes) == 0:
            stamp_path.write_text(state)


def _get_eviction_lock(root: Path) -> BaseFileLock:
    (root / _LOCK_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    return FileLock(root / _LOCK_DIRECTORY_NAME / "eviction.lock")


def _is_in_use(root: Path) -> bool:
    """Return True if a registered command is running. Delete the lock files of those that have ended."""
    is_in_use = False
    for path in (root / _LOCK_DIRECTORY_NAME).glob("*.command"):
        try:
            with FileLock(path, timeout=0):
                pass
            path.unlink(missing_ok=True)
        except Timeout:
            is_in_use = True
    return is_in_use


def _list_namespaces(root: Path) -> list[Path]:
    paths = sorted(root.glob("*"))
    return [path for path in paths if path.is_dir() and not path.is_symlink() and path.name not in _BOOKKEEPING_NAMES]


def _is_own_entry(path: Path) -> bool:
    if not _ENTRY_NAME.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
        return False
    if path.parent.name in ("tools", "datasets") and path.with_suffix(".lock").is_file():
        return True
    marker_pattern = {"wheels": "manifest.json", "tools": "*.dist-info", "datasets": f"*/{cache.CHECKSUMS_FILENAME}"}
    return any(path.glob(marker_pattern.get(path.parent.name, cache.CHECKSUMS_FILENAME)))
