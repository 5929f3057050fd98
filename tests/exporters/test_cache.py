"""Cache keys, and recovery from corrupt cache entries."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from exporters import cache
from exporters.zoo import catalog, networks
from tests.exporters.small_graphs import in_process, prepare_single_model, write_graph  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")

ZOO_NAME = "iotnet-1-1-k0.0625"
CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "empty": lambda path: path.write_bytes(b""),
    # This keeps the size, and keeps a JSON record valid, so only the checksum reveals it.
    "modified": lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2").replace(b"4", b"5")),
    "deleted": Path.unlink,
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_BENCH_CACHE", str(tmp_path / "cache"))


def test_key_changes_when_any_source_file_changes(tmp_path, monkeypatch):
    package_copy = shutil.copytree(
        Path(cache.__file__).parent, tmp_path / "exporters", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package_copy / "new" / "nested").mkdir(parents=True)
    (package_copy / "new" / "nested" / "module.py").touch()
    monkeypatch.setattr(cache, "__file__", str(package_copy / "cache.py"))
    monkeypatch.setattr(cache, "_get_toolchain_fingerprint", cache._get_toolchain_fingerprint.__wrapped__)
    previous_directory = cache.get_entry_directory("zoo", ZOO_NAME)
    assert cache.get_entry_directory("zoo", ZOO_NAME) == previous_directory
    for path in package_copy.rglob("*.py"):
        path.write_bytes(path.read_bytes() + b"\n")
        directory = cache.get_entry_directory("zoo", ZOO_NAME)
        assert directory != previous_directory, path
        previous_directory = directory


def assert_entry_is_rebuilt(corrupt_file, source, **options):
    """Corrupt each file of the model's cache entry in turn, and check that the next preparation restores it."""
    expected_model = prepare_single_model(source, **options)
    assert expected_model.path.is_relative_to(cache.get_cache_root())
    contents = {path: path.read_bytes() for path in expected_model.path.parent.iterdir()}
    for path, content in contents.items():
        corrupt_file(path)
        assert not path.exists() or path.read_bytes() != content
        assert prepare_single_model(source, **options) == expected_model, path.name
        assert path.read_bytes() == content, path.name


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_zoo_export_is_rebuilt(corruption):
    assert_entry_is_rebuilt(CORRUPTIONS[corruption], ZOO_NAME)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_user_export_is_rebuilt(tmp_path, corruption):
    torch.save(networks.build_network(catalog.get_zoo_spec(ZOO_NAME)).state_dict(), tmp_path / "weights.pt")
    assert_entry_is_rebuilt(CORRUPTIONS[corruption], ZOO_NAME, weights=tmp_path / "weights.pt", batch=1)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_batch_resolution_is_rebuilt(tmp_path, corruption):
    text = "(float[1,2,3] x) => (float[1,4] y) {f1 = Reshape(x, s) y = MatMul(f1, w)}"
    path = write_graph(tmp_path / "m.onnx", text, s=np.array([1, -1]), w=(6, 4))
    assert_entry_is_rebuilt(CORRUPTIONS[corruption], path, batch=4)
