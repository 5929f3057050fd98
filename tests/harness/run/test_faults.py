"""Fault injection against a real sshd: the run ends, reports the cause, keeps its data and leaves no process."""

import contextlib
import dataclasses
import random
import signal
import sys
import time

import psutil
import pytest

from devices.agent.messages import Failure
from devices.client.session import Session
from devices.inventory import Device
from exporters.model import ModelRequest
from harness.cases import selection
from harness.measurement import jobs
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from tests import device_fixtures, onnx_models
from tests.benchmarks.cuts import interrupt_runs
from tests.sshd import Relay, can_mount
from tests.support import run_bench

LONG_RUN_OPTIONS = ("--device", "box", "--batch", "4", "--threads", "1", "--sustained", "600", "--out", "r.json")
SHORT_RUN_OPTIONS = ("--device", "box", *device_fixtures.FAST_RUN_OPTIONS)


@pytest.fixture
def project_directory(tmp_path, server):
    onnx_models.create_conv_chain(tmp_path / "a.onnx")
    onnx_models.create_conv_chain(tmp_path / "b.onnx", seed=1)
    device_fixtures.write_inventory(tmp_path, box=device_fixtures.create_ssh_entry(server))
    return tmp_path


def wait_for_samples(project_directory):
    device_fixtures.wait_until(
        lambda: any(row["processes"] for row in device_fixtures.read_saved_rows(project_directory / "r.json"))
    )


def assert_agents_exit(server):
    device_fixtures.wait_until(
        lambda: not device_fixtures.find_agent_processes(server.lock), timeout_seconds=14.5, poll_seconds=0.5
    )


@pytest.mark.parametrize(("fault", "cause"), [("cut", "connection dropped"), ("mute", "connection timed out")])
@pytest.mark.slow
def test_lost_connection_is_reported_and_samples_are_kept(project_directory, server, fault, cause):
    with Relay(server.port) as relay:
        device_fixtures.write_inventory(
            project_directory, box=device_fixtures.create_ssh_entry(server, port=relay.port)
        )
        with device_fixtures.start_bench("run", "a.onnx", *LONG_RUN_OPTIONS, cwd=project_directory) as process:
            wait_for_samples(project_directory)
            getattr(relay, fault)()
            assert_agents_exit(server)
            assert process.wait(30) == 3
    (row,) = device_fixtures.read_saved_rows(project_directory / "r.json")
    assert cause in row["message"] and row["processes"] and row["ms_per_image"] is None


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["Ctrl-C", "kill -9"]
)
@pytest.mark.slow
def test_interrupted_run_resumes_only_unfinished_rows(project_directory, server, signal_number, exit_code):
    arguments = ("run", "a.onnx", "b.onnx", *SHORT_RUN_OPTIONS, "--sustained", "3")
    with device_fixtures.start_bench(*arguments, cwd=project_directory) as process:
        results_path = device_fixtures.wait_until(lambda: next(project_directory.glob("results/*.json"), None))
        finished_row = device_fixtures.wait_until(
            lambda: [row for row in device_fixtures.read_saved_rows(results_path) if row["status"] == "ok"]
        )[0]
        process.send_signal(signal_number)
        assert process.wait(15) == exit_code and "Traceback" not in process.log.read_text()
    assert_agents_exit(server)
    assert [row["model"] for row in device_fixtures.read_saved_rows(results_path) if row["status"] == "ok"] == ["a"]
    run_bench("run", "--resume", cwd=project_directory)
    kept_row, resumed_row = device_fixtures.read_saved_rows(results_path)
    assert kept_row == finished_row and (resumed_row["model"], resumed_row["status"]) == ("b", "ok")


@pytest.mark.slow
def test_resume_keeps_processes_of_unfinished_row(project_directory):
    arguments = ("run", "a.onnx", "--device", "box", "--batch", "4", "--out", "r.json")
    with device_fixtures.start_bench(*arguments, "--max-time", "600", cwd=project_directory):
        wait_for_samples(project_directory)
    (checkpoint_row,) = device_fixtures.read_saved_rows(project_directory / "r.json")
    run_bench(*arguments, "--max-time", "0.1", "--resume", cwd=project_directory)
    (resumed_row,) = device_fixtures.read_saved_rows(project_directory / "r.json")
    assert (checkpoint_row["status"], resumed_row["status"]) == ("failed", "ok")
    assert (
        resumed_row["processes"][: len(checkpoint_row["processes"])]
        == checkpoint_row["processes"]
        != resumed_row["processes"]
    )


@pytest.mark.parametrize(("signal_number", "cause"), [(signal.SIGKILL, "out of memory"), (signal.SIGILL, "SIGILL")])
@pytest.mark.slow
def test_killed_worker_fails_only_its_row(project_directory, server, signal_number, cause):
    with device_fixtures.start_bench(
        "run", "a.onnx", "b.onnx", *LONG_RUN_OPTIONS, "--sustained", "4", cwd=project_directory
    ) as process:
        wait_for_samples(project_directory)
        device_fixtures.find_worker_processes(server.lock)[0].send_signal(signal_number)
        assert process.wait(90) == 3
    failed_row, measured_row = device_fixtures.read_saved_rows(project_directory / "r.json")
    assert cause in failed_row["message"] and measured_row["status"] == "ok"


@pytest.mark.slow
def test_suspended_workers_exit_when_supervisor_is_killed(project_directory, server):
    with device_fixtures.start_bench(
        "run", "a.onnx", "b.onnx", "--device", "box", "--max-time", "600", "--out", "r.json", cwd=project_directory
    ) as process:
        wait_for_samples(project_directory)

        def find_suspended_worker_parent():
            for worker in device_fixtures.find_worker_processes(server.lock):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if worker.status() == psutil.STATUS_STOPPED:
                        return device_fixtures.find_supervisor(worker)
            return None

        device_fixtures.wait_until(find_suspended_worker_parent).kill()
        assert process.wait(30) == 3
    assert_agents_exit(server)


@pytest.mark.slow
def test_hung_model_times_out_and_next_model_is_measured(project_directory, server, monkeypatch):
    monkeypatch.setattr(jobs, "MIN_TIMEOUT_SECONDS", 4.0)
    monkeypatch.setattr(jobs, "START_TIMEOUT_FACTOR", 1)
    context = device_fixtures.create_context(max_seconds=0.2)
    requests = [
        ModelRequest(str(onnx_models.create_loop_model(project_directory / "hang.onnx", 10**14))),
        ModelRequest(str(project_directory / "a.onnx"), batch=4),
    ]
    device = server.create_device(python=sys.executable)
    hung_row, measured_row = measure_cases(
        selection.build_cases(requests, context), [device], context, open_journal(project_directory / "r.json", [])
    )
    assert hung_row.message.startswith("hung") and measured_row.status == "ok"
    assert_agents_exit(server)


@pytest.mark.skipif(not can_mount(), reason="needs root and a mount namespace, for a small disk")
@pytest.mark.slow
def test_full_disk_fails_only_oversized_model(project_directory, server):
    onnx_models.create_conv_chain(project_directory / "big.onnx", 2, channel_count=512, image_size=1)
    (project_directory / "disk").mkdir()
    mount_command = f'mount -n -t tmpfs -o size=28m none {project_directory}/disk && exec {sys.executable} "$@"'
    python = device_fixtures.write_script(
        project_directory / "python", f"exec unshare -m sh -c '{mount_command}' sh \"$@\""
    )
    device_fixtures.write_inventory(
        project_directory, box=server.create_entry(python=python, workdir=str(project_directory / "disk"))
    )
    run_bench("run", "big.onnx", "a.onnx", *SHORT_RUN_OPTIONS, cwd=project_directory, code=3)
    large_row, small_row = device_fixtures.read_report_rows(project_directory)
    assert "the disk is full" in large_row["message"] and small_row["status"] == "ok"


@pytest.mark.slow
def test_partial_or_corrupt_upload_is_not_reused(project_directory, server):
    onnx_models.create_conv_chain(project_directory / "big.onnx", 2, channel_count=256, image_size=1)
    store_directory = server.home / ".cache/edge-bench/store"
    with Relay(server.port, cut_after=2_500_000) as relay:
        device_fixtures.write_inventory(
            project_directory, box=device_fixtures.create_ssh_entry(server, port=relay.port)
        )
        assert (
            "connection dropped"
            in run_bench("run", "big.onnx", *SHORT_RUN_OPTIONS, cwd=project_directory, code=3).stdout
        )
        assert_agents_exit(server)
        assert list(store_directory.iterdir()) == []
        assert "uploading big" in run_bench("run", "big.onnx", *SHORT_RUN_OPTIONS, cwd=project_directory).stderr
        model = max(store_directory.rglob("*.onnx"), key=lambda path: path.stat().st_size)
        model.write_bytes(bytes(model.stat().st_size))
        assert "uploading big" in run_bench("run", "big.onnx", *SHORT_RUN_OPTIONS, cwd=project_directory).stderr


@pytest.mark.slow
def test_second_run_waits_for_device_lock_until_timeout(project_directory, server):
    with device_fixtures.start_bench("run", "a.onnx", *LONG_RUN_OPTIONS, cwd=project_directory) as holder:
        wait_for_samples(project_directory)
        refused_run = run_bench("run", "a.onnx", *SHORT_RUN_OPTIONS, "--wait", "1", cwd=project_directory, code=3)
        assert "still holds this machine's lock" in refused_run.stdout
        with device_fixtures.start_bench("run", "a.onnx", *SHORT_RUN_OPTIONS, cwd=project_directory) as waiter:
            device_fixtures.wait_until(lambda: "another run is using this machine" in waiter.log.read_text())
            holder.kill()
            assert waiter.wait(90) == 0


@pytest.mark.slow
def test_two_entries_for_one_machine_run_sequentially(project_directory, server):
    device_fixtures.write_inventory(
        project_directory,
        alias_a=device_fixtures.create_ssh_entry(server),
        alias_b=device_fixtures.create_ssh_entry(server),
    )
    arguments = (
        "--device",
        "alias_a,alias_b",
        *device_fixtures.FAST_RUN_OPTIONS,
        "--sustained",
        "2",
        "--wait",
        "0.5",
        "--out",
        "r.json",
    )
    with device_fixtures.start_bench("run", "a.onnx", *arguments, cwd=project_directory) as process:
        while process.poll() is None:
            supervisor_pids = set()
            for worker in device_fixtures.find_worker_processes(server.lock):
                try:
                    supervisor_pids.add(device_fixtures.find_supervisor(worker).pid)
                except (psutil.NoSuchProcess, IndexError):  # it has just exited
                    continue
            assert len(supervisor_pids) <= 1
            time.sleep(0.3)
    assert [row["status"] for row in device_fixtures.read_saved_rows(project_directory / "r.json")] == ["ok", "ok"]


@pytest.mark.slow
def test_randomly_interrupted_runs_leave_no_corrupt_state(project_directory, server):
    """tests/benchmarks/cuts.py repeats this 50 times."""
    assert interrupt_runs(project_directory, server, random.Random(0), run_count=2) == []


@pytest.mark.slow
def test_resume_reuses_no_row_of_other_case_or_file_of_other_command(project_directory):
    run_bench(
        "run", "a.onnx", *device_fixtures.FAST_RUN_OPTIONS, "--threads", "13", "--out", "r.json", cwd=project_directory
    )
    run_bench("run", "a.onnx", *device_fixtures.FAST_RUN_OPTIONS, "--out", "r.json", "--resume", cwd=project_directory)
    assert len({row["threads"] for row in device_fixtures.read_saved_rows(project_directory / "r.json")}) == 2
    run_bench("run", "a.onnx", *SHORT_RUN_OPTIONS, cwd=project_directory)
    run_bench("run", "b.onnx", *device_fixtures.FAST_RUN_OPTIONS, "--resume", cwd=project_directory)
    assert [len(device_fixtures.read_saved_rows(path)) for path in project_directory.glob("results/*.json")] == [1, 1]


def test_resume_does_not_connect_to_finished_device(project_directory):
    run_bench("run", "a.onnx", *SHORT_RUN_OPTIONS, cwd=project_directory)
    device_fixtures.write_inventory(project_directory, box={"python": "/nonexistent/python"})
    assert "resuming: bench run a.onnx" in run_bench("run", "--resume", "--wait", "5", cwd=project_directory).stderr


def test_worker_stopped_by_memory_pressure_is_timed_again_in_own_group(project_directory, monkeypatch):
    run_round = Session.run_round

    def inject_memory_pressure(session, requests):
        monkeypatch.setattr(Session, "run_round", run_round)
        result = run_round(session, requests)
        intact_turn, failed_turn = result.turns
        failed_turn = dataclasses.replace(failed_turn, result=Failure("out of memory", "pressure"))
        return dataclasses.replace(result, turns=[intact_turn, failed_turn])

    monkeypatch.setattr(Session, "run_round", inject_memory_pressure)
    context = device_fixtures.create_context(max_seconds=0.2)
    cases = selection.build_cases(
        [ModelRequest(str(project_directory / name), batch=4) for name in ("a.onnx", "b.onnx")], context
    )
    first_row, second_row = measure_cases(
        cases, [Device("pc")], context, open_journal(project_directory / "r.json", [])
    )
    assert first_row.status == second_row.status == "ok" and first_row.comparison != second_row.comparison
