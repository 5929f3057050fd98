"""Uniform read access to the files in a directory, tar archive or zip archive, without extracting them."""

import hashlib
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from exporters.errors import ModelError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")
# The largest file of the supported data sets, SVHN's train_32x32.mat, is 182 MB. The header of a small archive can
# declare terabytes.
MAX_FILE_BYTES = 10**9
# zipfile raises RuntimeError for a password or an unknown compression, and tarfile KeyError for a broken link.
READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    RuntimeError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


@dataclass(frozen=True)
class DatasetFile:
    name: PurePosixPath  # relative to `source`
    source: Path  # the containing directory or archive
    size: int
    reader: Callable[[], bytes]

    def __str__(self) -> str:
        return f"{self.name} in {self.source}"

    def read(self) -> bytes:
        if self.size > MAX_FILE_BYTES:
            raise ModelError(f"{self} exceeds the file size limit of {MAX_FILE_BYTES // 10**6} MB; remove it")
        with _translate_read_errors(self):
            return self.reader()


@contextmanager
def open_files(path: Path, is_included: Callable[[PurePosixPath], bool]) -> Iterator[list[DatasetFile]]:
    """Yield the files that satisfy `is_included`, in the fastest order to read.

    If `path` is a directory with no such file, the members of its top-level archives are searched instead.
    """
    with ExitStack() as stack:
        files = [] if _is_archive(path) else [_create_disk_file(name, file, path) for name, file in _walk_path(path)]
        if not any(is_included(file.name) for file in files):
            archives = [file for name, file in _walk_path(path) if len(name.parts) == 1 and _is_archive(file)]
            files = [member for archive in archives for member in _list_members(archive, stack)]
        yield [file for file in files if is_included(file.name)]


def hash_file_stats(path: Path, is_included: Callable[[PurePosixPath], bool]) -> str:
    """Return a hash that changes when an included file or an archive is added, removed, renamed or modified."""
    digest = hashlib.sha256()
    for name, file in _walk_path(path):
        if not is_included(name) and not _is_archive(file):
            continue
        with _translate_read_errors(file):
            file_stat = file.stat()
        digest.update(f"{name}\0{file_stat.st_size}\0{file_stat.st_mtime_ns}\0{file_stat.st_ctime_ns}\0".encode())
    return digest.hexdigest()


def _walk_path(path: Path) -> Iterator[tuple[PurePosixPath, Path]]:
    if path.is_dir():
        yield from _walk_directory(path, PurePosixPath(), (path.resolve(),))
    elif path.is_file():
        yield _normalize_name(path.name), path
    else:
        raise ModelError(f"{path} does not exist; specify a directory of images or a data set archive")


def _walk_directory(
    directory: Path, name: PurePosixPath, ancestors: tuple[Path, ...]
) -> Iterator[tuple[PurePosixPath, Path]]:
    with _translate_read_errors(directory):
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    for entry in entries:
        if _is_hidden(entry.name):
            continue
        path = directory / entry.name
        if not entry.is_dir():
            if entry.is_file():
                yield name / _normalize_name(entry.name), path
        elif (resolved_path := path.resolve()) not in ancestors:  # a symlink may form a cycle
            yield from _walk_directory(path, name / _normalize_name(entry.name), (*ancestors, resolved_path))


def _create_disk_file(name: PurePosixPath, file: Path, root: Path) -> DatasetFile:
    return DatasetFile(name, root.parent if file == root else root, file.stat().st_size, file.read_bytes)


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def _list_members(path: Path, stack: ExitStack) -> list[DatasetFile]:
    with _translate_read_errors(path):
        files = _list_zip_members(path, stack) if path.suffix.lower() == ".zip" else _list_tar_members(path, stack)
    return [file for file in files if not any(map(_is_hidden, file.name.parts))]


def _list_zip_members(path: Path, stack: ExitStack) -> list[DatasetFile]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    members = sorted(
        (member for member in archive.infolist() if not member.is_dir()), key=lambda member: member.filename
    )
    # Older Windows tools use a backslash as the path separator.
    return [
        DatasetFile(
            _normalize_name(member.filename.replace("\\", "/")), path, member.file_size, partial(archive.read, member)
        )
        for member in members
    ]


def _list_tar_members(path: Path, stack: ExitStack) -> list[DatasetFile]:
    archive = stack.enter_context(tarfile.open(path))  # noqa: SIM115

    def read_member(member: tarfile.TarInfo) -> bytes:
        stream = archive.extractfile(member)
        if stream is None:
            raise OSError("the link target is not a regular file")
        return stream.read(MAX_FILE_BYTES)  # a link's header does not contain the target's size

    members = [member for member in archive if member.isfile() or member.islnk() or member.issym()]
    return [
        DatasetFile(_normalize_name(member.name), path, member.size, partial(read_member, member)) for member in members
    ]


def _normalize_name(text: str) -> PurePosixPath:
    """Return `text` as a relative path, with non-UTF-8 bytes escaped so that it can be stored and displayed."""
    return PurePosixPath(text.encode(errors="backslashreplace").decode().lstrip("/"))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


@contextmanager
def _translate_read_errors(location: object) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise ModelError(f"cannot read {location}: {cause}; check that it is complete and readable") from error
