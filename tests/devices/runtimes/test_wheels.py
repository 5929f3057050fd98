"""The wheel cache, tested with uv and a local wheel."""

import zipfile
from types import SimpleNamespace

import pytest

from devices.errors import WorkerError
from devices.runtimes.wheels import MANIFEST_NAME, fetch_wheels

MACHINE = SimpleNamespace(python="3.11.2", system="linux", arch="aarch64", bits=64, glibc="2.36")
MODULE_SOURCE = b"VALUE = 1\n"
CORRUPTIONS = {
    "modified file": lambda directory: (directory / "sample.py").write_bytes(b"VALUE = 2\n"),
    "missing file": lambda directory: (directory / "sample.py").unlink(),
    "truncated manifest": lambda directory: (directory / MANIFEST_NAME).write_text('{"sample.py'),
    "empty manifest": lambda directory: (directory / MANIFEST_NAME).write_text("{}"),
    "null manifest": lambda directory: (directory / MANIFEST_NAME).write_text("null"),
}


@pytest.fixture
def wheel_path(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    path = tmp_path / "sample-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("sample.py", MODULE_SOURCE)
        wheel.writestr("sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        wheel.writestr("sample-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("sample-1.0.dist-info/RECORD", "sample.py,,\n")
    return path


def fetch_module_path(wheel_path):
    """Return the path of the module in the bundle that would be uploaded."""
    bundle = fetch_wheels([str(wheel_path)], MACHINE, wheel_path.parent / "cache", print)
    return {file.name: file.path for file in bundle.files}["sample.py"]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_entry_is_fetched_again(wheel_path, corruption):
    CORRUPTIONS[corruption](fetch_module_path(wheel_path).parent)
    assert fetch_module_path(wheel_path).read_bytes() == MODULE_SOURCE


def test_cache_entry_is_used_without_source_only_if_intact(wheel_path):
    module_path = fetch_module_path(wheel_path)
    wheel_path.unlink()
    assert fetch_module_path(wheel_path) == module_path
    CORRUPTIONS["modified file"](module_path.parent)
    with pytest.raises(WorkerError, match="cannot fetch"):
        fetch_module_path(wheel_path)
