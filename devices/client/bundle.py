"""A set of files that is uploaded as a unit and identified by its content."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from devices.files import hash_file

CHUNK_BYTES = 1 << 17  # a weak Wi-Fi link delivers this much well within the device's timeout


@dataclass(frozen=True)
class BundleFile:
    name: str  # relative POSIX path on the device
    path: Path
    sha256: str

    @classmethod
    def from_path(cls, path: Path, name: str | None = None) -> "BundleFile":
        return cls(name or path.name, path, hash_file(path))

    def read_chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk


@dataclass(frozen=True)
class Bundle:
    title: str  # for progress messages
    files: tuple[BundleFile, ...]
    compressible: bool = False

    @property
    def key(self) -> str:
        listing = sorted((file.name, file.sha256) for file in self.files)
        return hashlib.sha256(ascii(listing).encode()).hexdigest()[:32]
