import contextlib
import os
import signal

import psutil
import pytest

from devices.agent.messages import InputSpec, ModelSpec, RuntimeLocation
from devices.client.session import open_session
from devices.errors import WorkerError
from devices.inventory import Device
from devices.prompts import Prompts
from tests import device_fixtures, onnx_models

LOCATION = RuntimeLocation("onnxruntime")


@pytest.fixture
def model_spec(tmp_path):
    path = str(onnx_models.create_conv_chain(tmp_path / "net.onnx"))
    tensor = InputSpec("x", "float32", (2, 16, 8, 8), 0, 0.0, 1.0, None)
    return ModelSpec(path, [path], [tensor], 2, ["CPUExecutionProvider"], "f32")


@contextlib.contextmanager
def start_supervisor():
    """Yield a local session and its supervisor's process."""
    earlier_children = set(psutil.Process().children())
    with contextlib.closing(open_session(Device("pc"), Prompts(), print)) as session:
        (supervisor,) = set(psutil.Process().children()) - earlier_children
        yield session, supervisor


def compute_outputs(worker, model_spec):
    worker.load_model(model_spec, 1, 30)
    return worker.compute_outputs(30).outputs


def test_forked_workers_share_one_server_and_match_a_spawned_worker(model_spec):
    with start_supervisor() as (session, supervisor):
        with session.start_workers([LOCATION] * 3) as workers:
            (server,) = supervisor.children()
            assert len(server.children()) == 3
            forked_outputs = [compute_outputs(worker, model_spec) for worker in workers]
        assert server.children() == []
        session.stop_fork_servers()
        assert supervisor.children() == []
        with session.start_worker(LOCATION, may_fork=False) as worker:
            assert forked_outputs == [compute_outputs(worker, model_spec)] * 3


def test_workers_are_spawned_where_fork_is_disabled(model_spec, monkeypatch):
    monkeypatch.setenv("EDGE_BENCH_FORK", "0")
    with start_supervisor() as (session, supervisor), session.start_workers([LOCATION] * 2) as workers:
        assert [child.children() for child in supervisor.children()] == [[], []]
        assert compute_outputs(workers[0], model_spec) == compute_outputs(workers[1], model_spec)


def test_runtime_that_starts_a_thread_on_import_is_not_forked(tmp_path):
    source = "import threading, time\nthreading.Thread(target=time.sleep, args=(60,), daemon=True).start()\n"
    (tmp_path / "onnxruntime.py").write_text(source + "__version__ = '1'\nget_available_providers = list\n")
    location = RuntimeLocation("onnxruntime", [str(tmp_path)])
    with start_supervisor() as (session, supervisor), session.start_workers([location] * 2) as workers:
        assert [worker.runtime.can_fork for worker in workers] == [False, False]
        assert [child.children() for child in supervisor.children()] == [[], []]


def test_crash_of_a_forked_worker_names_its_signal(model_spec):
    with start_supervisor() as (session, supervisor), session.start_worker(LOCATION) as worker:
        os.kill(supervisor.children()[0].children()[0].pid, signal.SIGILL)
        with pytest.raises(WorkerError, match="terminated by SIGILL"):
            compute_outputs(worker, model_spec)


def test_killed_server_fails_its_workers_and_is_replaced(model_spec):
    with start_supervisor() as (session, supervisor):
        with session.start_worker(LOCATION) as worker:
            supervisor.children()[0].kill()
            with pytest.raises(WorkerError, match="SIGKILL"):
                compute_outputs(worker, model_spec)
        for _ in range(2):
            with session.start_worker(LOCATION) as worker:
                assert compute_outputs(worker, model_spec)


def test_killed_supervisor_leaves_no_server_or_worker():
    with start_supervisor() as (session, supervisor):
        context = session.start_workers([LOCATION] * 2)
        context.__enter__()
        descendants = supervisor.children(recursive=True)
        assert len(descendants) == 3
        supervisor.kill()

        def have_exited():
            with contextlib.suppress(psutil.NoSuchProcess):
                return all(not item.is_running() or item.status() == psutil.STATUS_ZOMBIE for item in descendants)

        device_fixtures.wait_until(have_exited)
        with contextlib.suppress(Exception):
            context.__exit__(None, None, None)
