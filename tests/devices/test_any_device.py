"""The contract of every device. Set EDGE_BENCH_TEST_DEVICE=NAME to include a device from ./inventory.yaml."""

import contextlib
import os
import sys

import pytest

from devices import inventory
from devices.client.bundle import Bundle, BundleFile
from devices.client.session import open_session
from devices.errors import WorkerError
from devices.inventory import Device
from devices.prompts import Prompts
from devices.runtimes import provisioning
from devices.runtimes.catalog import RuntimeSpec
from exporters.model import ModelRequest
from harness.cases import selection
from harness.measurement.device_pool import run_on_device
from harness.measurement.jobs import JobFactory
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from tests import device_fixtures, onnx_models
from tests.sshd import Dropbear, Sshd

INVENTORY_DEVICE_NAME = os.environ.get("EDGE_BENCH_TEST_DEVICE")
SHELL_METACHARACTERS = "a b'c\"d$(touch pwned)`touch pwned`;e"


@pytest.fixture(params=["local", "sshd", *(["inventory"] if INVENTORY_DEVICE_NAME else [])])
def device(request):
    if request.param == "inventory":
        return inventory.load_inventory(None).select_devices([INVENTORY_DEVICE_NAME])[0]
    return (
        Device("pc")
        if request.param == "local"
        else request.getfixturevalue("server").create_device(python=sys.executable)
    )


def test_model_is_measured_with_correct_outputs(device, tmp_path):
    context = device_fixtures.create_context(max_seconds=0.5)
    cases = selection.build_cases(
        [ModelRequest(str(onnx_models.create_conv_chain(tmp_path / f"{SHELL_METACHARACTERS}.onnx")), batch=4)], context
    )
    (row,) = measure_cases(cases, [device], context, open_journal(tmp_path / "r.json", []))
    assert (row.status, row.model) == ("ok", SHELL_METACHARACTERS), row.message
    assert 0 < row.memory_mb < row.peak_mb and row.machine.bits in (32, 64) and row.threads >= 1


def test_bundle_is_uploaded_once(device, tmp_path):
    (tmp_path / "file").write_bytes(os.urandom(300_000))
    (tmp_path / "empty").touch()
    bundle = Bundle(
        "files",
        (
            BundleFile.from_path(tmp_path / "empty"),
            BundleFile.from_path(tmp_path / "file", f"in/{SHELL_METACHARACTERS}"),
        ),
    )
    log_messages, uploaded_paths = [], []
    for _ in range(2):
        with contextlib.closing(open_session(device, Prompts(), log_messages.append)) as session:
            uploaded_paths.append(session.upload_bundle(bundle))
            assert session.has_bundle(bundle)
    assert uploaded_paths[0] == uploaded_paths[1] and len(log_messages) == (1 if device.ssh else 0)


def test_hung_worker_is_killed_and_session_stays_usable(device, tmp_path):
    context = device_fixtures.create_context()
    (case,) = selection.build_cases(
        [ModelRequest(str(onnx_models.create_loop_model(tmp_path / "hang.onnx", 10**14)))], context
    )

    def load_hanging_model(lease):
        job = JobFactory(lease).create_job(case)
        with lease.session.start_worker(job.runtime.location) as worker, pytest.raises(WorkerError) as failure:
            worker.load_model(job.model_spec, call_count=1, timeout_seconds=1.0)
        return failure.value.cause, lease.session.get_available_mb() > 0

    assert run_on_device(device, context, load_hanging_model) == ("hang", True)


@pytest.mark.parametrize(("server_class", "shell"), [(Sshd, "fish"), (Sshd, "tcsh"), (Sshd, "bash"), (Dropbear, "sh")])
def test_agent_starts_under_any_login_shell_and_paths_are_quoted(tmp_path, server_class, shell):
    with server_class(tmp_path / "server", shell=shell) as server:
        (server.home / ".bashrc").write_text(
            'printf \'Welcome! {"$type": "Heartbeat"} and no new line\'; echo noise >&2\n'
        )
        python = device_fixtures.write_script(tmp_path / SHELL_METACHARACTERS / "python", f'exec {sys.executable} "$@"')
        device = server.create_device(python=python, workdir=f"~/{SHELL_METACHARACTERS}")
        with contextlib.closing(open_session(device, Prompts(), print)) as session:
            assert provisioning.provision_runtime(session, RuntimeSpec(), tmp_path, print).version
            (path,) = session.upload_bundle(Bundle("a file", (BundleFile.from_path(server.home / ".bashrc"),))).values()
    assert path.startswith(str(server.home / SHELL_METACHARACTERS)) and not list(tmp_path.rglob("pwned"))
