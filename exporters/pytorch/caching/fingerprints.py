"""Fingerprints of the file system state that an export depends on."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable
from importlib.machinery import all_suffixes
from pathlib import Path

from exporters import cache

Fingerprints = dict[tuple[str, str], str]  # by (key in FINGERPRINT_FUNCTIONS, absolute path)

_IMPORTABLE_SUFFIXES = (*all_suffixes(), ".dist-info", ".egg-info", ".pth")


def _fingerprint_content(path: str) -> str:
    mode = os.stat(path).st_mode
    content = cache.hash_file(Path(path)) if stat.S_ISREG(mode) else ""
    return f"{stat.S_IFMT(mode)} {content} {os.path.realpath(path)}"


def _fingerprint_status(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" if stat.S_ISREG(status.st_mode) else ""


def _fingerprint_listing(path: str) -> str:
    return _hash_names(f"{entry.name}/{entry.is_dir()}" for entry in os.scandir(path))


def _fingerprint_importable_names(path: str) -> str:
    """Ignore data files, so that a results file written beside the user's code does not invalidate the export."""
    return _hash_names(
        f"{entry.name}/{os.path.exists(os.path.join(entry.path, '__init__.py'))}"
        for entry in os.scandir(path)
        if entry.name.endswith(_IMPORTABLE_SUFFIXES)
        or (entry.is_dir() and entry.name.isidentifier() and entry.name != "__pycache__")
    )


def _hash_names(names: Iterable[str]) -> str:
    return hashlib.sha256(ascii(sorted(names)).encode()).hexdigest()


FINGERPRINT_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "content": _fingerprint_content,
    "status": _fingerprint_status,  # for installed packages, whose thousands of files are too slow to hash
    "listing": _fingerprint_listing,
    "importable": _fingerprint_importable_names,
}


def compute_fingerprint(kind: str, path: str) -> str:
    try:
        return FINGERPRINT_FUNCTIONS[kind](path)
    except (OSError, ValueError) as error:  # the absence of a file is a dependency too
        return type(error).__name__
