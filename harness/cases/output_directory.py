"""Writes a baseline or a tuned directory. Only the files that its previous manifest lists are replaced or deleted."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.errors import UsageError


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    owned_names: Collection[str] = ()  # relative POSIX paths of the files that edge-bench wrote there

    @contextlib.contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield an empty directory. If the block succeeds, its files replace the owned files."""
        parent = self.path.resolve().parent
        parent.mkdir(parents=True, exist_ok=True)
        location = self.path if self.path.is_dir() else parent  # the same file system, even for a mount point
        with tempfile.TemporaryDirectory(dir=location, prefix=".edge-bench-", suffix=".part") as name:
            staging_directory = Path(name).absolute()
            yield staging_directory
            self._publish_files(staging_directory)

    def _publish_files(self, staging_directory: Path) -> None:
        paths = (path for path in staging_directory.rglob("*") if path.is_file())
        names = [path.relative_to(staging_directory).as_posix() for path in paths]
        for name in names:
            if not self._contains_path(name) or (os.path.lexists(self.path / name) and name not in self.owned_names):
                raise UsageError(f"{self.path / name} was not written by edge-bench; move it, or choose another --out")
        for name in sorted(names, key=lambda name: name.endswith(".json") and "/" not in name):  # the manifest last
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with (staging_directory / name).open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(staging_directory / name, self.path / name)
        for name in filter(self._contains_path, set(self.owned_names) - set(names)):
            (self.path / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # stops at the first directory that is not empty
                os.removedirs((self.path / name).parent)

    def _contains_path(self, name: str) -> bool:
        """Return False if a symbolic link takes `name` outside the directory."""
        return (self.path / name).parent.resolve().is_relative_to(self.path.resolve())


def claim_directory(
    path: Path, manifest_name: str, list_files: Callable[[Path], Collection[str]], force: bool
) -> OutputDirectory:
    """Check that `path` is absent, empty or, with `force`, a directory whose manifest `list_files` can read."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return OutputDirectory(path)
    if not (path / manifest_name).is_file():
        raise UsageError(f"{path} exists and has no {manifest_name}, so it is not replaced; choose another --out")
    if not force:
        raise UsageError(f"{path} exists; choose another --out, or replace it with --force")
    try:
        return OutputDirectory(path, frozenset(list_files(path)))
    except UsageError as error:
        raise UsageError(
            f"{path / manifest_name} is damaged or belongs to another program, so {path} is not replaced; "
            "choose another --out, or delete the directory"
        ) from error
