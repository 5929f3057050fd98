"""The agent's memory and disk guards. Readings are injected, since a test cannot cause swapping or a full disk."""

import ast
import errno
import hashlib

import pytest

from devices.agent import protocol, store, system, worker_process
from devices.agent.messages import AgentError, FileInfo
from devices.client.connection import read_agent_sources
from tests.device_fixtures import write_inventory
from tests.support import run_bench

BUNDLE_KEY = "0" * 32


@pytest.mark.parametrize(
    ("swapped_mb", "available_mb", "expected_message"), [(40.0, 500.0, "40 MB in swap"), (0.0, 20.0, "20 MB left")]
)
def test_worker_is_killed_under_memory_pressure(monkeypatch, swapped_mb, available_mb, expected_message):
    monkeypatch.setattr(system, "get_memory_usage", lambda pid: system.MemoryUsage(100.0, 100.0, swapped_mb))
    monkeypatch.setattr(system, "get_system_memory", lambda: (1000.0, available_mb))
    worker = worker_process.spawn_worker(read_agent_sources(), "prefix")
    failure = worker.receive_reply(protocol.ComputeOutputs(), timeout_seconds=60)  # never sent, so no reply arrives
    assert expected_message in failure.message
    assert failure.cause == "pressure" and not system.import_psutil().pid_exists(worker.pid)


def describe_files(content):
    return [FileInfo("file", len(content), hashlib.sha256(content).hexdigest())]


def test_file_with_wrong_hash_is_not_stored(tmp_path):
    bundle_store = store.BundleStore(str(tmp_path))
    with pytest.raises(AgentError, match="changed while"):
        bundle_store.store_bundle(BUNDLE_KEY, describe_files(b"right"), iter([b"wrong"]))
    assert bundle_store.find_bundle(BUNDLE_KEY) is None and list(bundle_store.root.iterdir()) == []


def test_full_disk_during_upload_is_reported(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store.os, "fsync", raise_disk_full)
    with pytest.raises(AgentError, match="the disk is full"):
        store.BundleStore(str(tmp_path)).store_bundle(BUNDLE_KEY, describe_files(b"data"), iter([b"data"]))


def test_clear_keeps_user_files(tmp_path):
    bundle_store = store.BundleStore(str(tmp_path))
    bundle_store.store_bundle(BUNDLE_KEY, describe_files(b"data"), iter([b"data"]))
    (bundle_store.root / "user_file").write_text("keep")
    assert bundle_store.clear_bundles() > 0
    assert [path.name for path in bundle_store.root.iterdir()] == ["user_file"]


def test_devices_clean_keeps_hash_named_directory_without_receipt(tmp_path):
    bundle_store = store.BundleStore(str(tmp_path))
    bundle_store.store_bundle(BUNDLE_KEY, describe_files(b"data"), iter([b"data"]))
    user_paths = [bundle_store.root / name / "data.txt" for name in ("a" * 32, f"{'b' * 32}.part1")]
    for path in user_paths:
        path.parent.mkdir()
        path.write_text("user data")
    write_inventory(tmp_path, box={"workdir": str(tmp_path)})
    run_bench("devices", "clean", "box", cwd=tmp_path)
    assert sorted(bundle_store.root.iterdir()) == [path.parent for path in user_paths]
    assert [path.read_text() for path in user_paths] == ["user data"] * 2


def test_agent_parses_as_python_3_9_and_imports_no_controller_package():
    for source in read_agent_sources().values():
        tree = ast.parse(source, feature_version=(3, 9))
        absolute_imports = [
            node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level
        ]
        assert not {name.split(".")[0] for name in absolute_imports} & {"devices", "exporters", "harness", "reports"}
