"""An exclusive per-machine lock. The operating system releases it when the owning process exits."""

from __future__ import annotations

import contextlib
import os
import sys


def get_lock_path() -> str:
    """Return the lock file's path. All accounts share it, so it is never under a home directory or TMPDIR."""
    shared_directory = os.environ.get("PUBLIC", "C:\\Users\\Public") if sys.platform == "win32" else "/tmp"
    return os.environ.get("EDGE_BENCH_LOCK") or os.path.join(shared_directory, "edge-bench.lock")


def try_acquire_lock() -> bool:
    """Acquire the lock until this process exits. Return False without blocking if another process holds it."""
    path = get_lock_path()
    try:
        # Linux refuses O_CREAT on another account's file in /tmp.
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        old_umask = os.umask(0)
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o444 if sys.platform != "win32" else 0o666)
        finally:
            os.umask(old_umask)
    with contextlib.suppress(BlockingIOError, PermissionError, FileNotFoundError):
        _lock_file(descriptor)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # `bench devices clean` may have unlinked it
            return True
    os.close(descriptor)
    return False


def _lock_file(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
