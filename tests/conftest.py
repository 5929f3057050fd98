import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Parallel tests start hundreds of interpreters: disable spinning thread pools, and enable the bytecode cache.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Use a temporary cache and device lock. Parallel test processes share only the cache."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGE_BENCH_CACHE", os.environ.get("EDGE_BENCH_TEST_CACHE", str(shared_directory / "cache")))
        patch.setenv("EDGE_BENCH_LOCK", str(base_directory / "device.lock"))
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        yield


@pytest.fixture
def server(tmp_path):
    """Start a real sshd. It has its own lock file, so it counts as a separate machine."""
    from tests.sshd import Sshd

    lock_path = tmp_path / "server.lock"
    with Sshd(tmp_path / "sshd", {"EDGE_BENCH_LOCK": lock_path}) as sshd:
        sshd.lock = lock_path
        yield sshd
