import os

import pytest

from devices.files import hash_file, write_atomically


def test_written_file_has_expected_sha256(tmp_path):
    path = tmp_path / "new directory/file"
    write_atomically(path, b"abc")
    assert hash_file(path) == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def test_failed_fsync_preserves_old_content_and_removes_temp_file(tmp_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError("disk full")

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="disk full"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
