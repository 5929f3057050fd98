"""The bundles that the controller has uploaded, each in a directory that is named by a hash of its content.

A directory gets its final name only after every file is verified and synced. It is reused only while each file has
the size and modification time in its receipt.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .messages import AgentError, FileInfo

RECEIPT_NAME = ".receipt.json"
BUNDLE_NAME_PATTERN = re.compile(r"[0-9a-f]{32}(\.part\d+)?")
RESERVED_BYTES = 20_000_000  # left free on the disk
PARTIAL_UPLOAD_EXPIRY_SECONDS = 3600


class BundleStore:
    def __init__(self, workdir: str | None) -> None:
        # The default is not under /tmp, which is a RAM disk on Debian 13.
        self._workdir = Path(workdir or "~/.cache/edge-bench").expanduser().absolute()
        self.root = self._workdir / "store"

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    def find_bundle(self, key: str) -> str | None:
        directory = self.root / key
        with contextlib.suppress(OSError, ValueError):
            receipt = json.loads((directory / RECEIPT_NAME).read_text())
            if all(_get_size_and_mtime(directory / name) == expected for name, expected in receipt.items()):
                return str(directory)
        return None

    def check_free_space(self, size: int) -> None:
        """Remove expired partial uploads, and raise AgentError if `size` bytes do not fit on the disk."""
        for directory in self._list_bundle_directories():
            if directory.suffix and abs(time.time() - directory.stat().st_mtime) > PARTIAL_UPLOAD_EXPIRY_SECONDS:
                shutil.rmtree(directory, ignore_errors=True)
        if (free_bytes := self.get_free_bytes()) < size + RESERVED_BYTES:
            raise self._create_disk_error(f"{size / 1e6:.1f} MB to store, {free_bytes / 1e6:.1f} MB free")

    def store_bundle(self, key: str, files: Sequence[FileInfo], chunks: Iterator[bytes]) -> str:
        """Store `files`, whose contents are consecutive in `chunks`, and return their directory."""
        staging_directory, directory = self.root / f"{key}.part{os.getpid()}", self.root / key
        try:
            staging_directory.mkdir(parents=True, exist_ok=True)
            (staging_directory / RECEIPT_NAME).write_text("{}")  # identifies a partial upload as removable
            for file in files:
                _receive_file(staging_directory / file.name, file, chunks)
            receipt = {file.name: _get_size_and_mtime(staging_directory / file.name) for file in files}
            (staging_directory / RECEIPT_NAME).write_text(json.dumps(receipt))
            if not self.find_bundle(key):
                shutil.rmtree(directory, ignore_errors=True)
                staging_directory.rename(directory)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self._create_disk_error(str(error.strerror)) from error
            message = f"cannot write to {self.root}: {error.strerror}; set another workdir in the inventory"
            raise AgentError(message) from error
        finally:
            self.remove_partial_uploads()
        return str(directory)

    def remove_partial_uploads(self) -> None:
        for directory in self._list_bundle_directories():
            if directory.suffix == f".part{os.getpid()}":
                shutil.rmtree(directory, ignore_errors=True)

    def clear_bundles(self) -> int:
        """Remove the bundles and nothing else, since workdir may be any directory. Return the bytes freed."""
        freed_bytes = 0
        for directory in self._list_bundle_directories():
            freed_bytes += sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
            shutil.rmtree(directory)
        with contextlib.suppress(OSError):
            self.root.rmdir()
            if self._workdir.name == "edge-bench":
                self._workdir.rmdir()
        return freed_bytes

    def _list_bundle_directories(self) -> list[Path]:
        """Other programs also name directories by hash, so a bundle is recognized by its receipt."""
        paths = (path for path in self.root.glob("*") if BUNDLE_NAME_PATTERN.fullmatch(path.name))
        return [path for path in paths if not path.is_symlink() and (path / RECEIPT_NAME).is_file()]

    def _create_disk_error(self, detail: str) -> AgentError:
        remedy = "free some space, run `bench devices clean`, or set another workdir in the inventory"
        return AgentError(f"the disk is full at {self.root} ({detail}); {remedy}", "disk")


def _get_size_and_mtime(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _receive_file(path: Path, file: FileInfo, chunks: Iterator[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("wb") as stream:
        while stream.tell() < file.size and (chunk := next(chunks, b"")):
            stream.write(chunk)
            digest.update(chunk)
        stream.flush()
        os.fsync(stream.fileno())  # a board may lose power at any time
    if digest.hexdigest() != file.sha256:
        raise AgentError(f"{file.name} changed while it was being uploaded; run again")
