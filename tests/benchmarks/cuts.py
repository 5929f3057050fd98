"""Interrupts 50 runs at random times, and checks for leaked processes, corrupt uploads and unreadable results."""

import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

from devices.agent.store import BundleStore
from exporters.cache import hash_file
from reports.errors import ResultsError
from reports.results import store
from tests import device_fixtures, onnx_models
from tests.sshd import Relay, Sshd
from tests.support import run_bench


def interrupt_runs(directory, server, rng, run_count, faults=("kill", "cut")):
    """Interrupt `run_count` runs, cycling through `faults`, and return a description of each problem.

    A fault is "kill" (SIGKILL to the controller), "cut" (close the connection) or "mute" (stop forwarding data).
    """
    model = onnx_models.create_conv_chain(directory / "cut.onnx", 8, channel_count=256, image_size=1)
    arguments = ("run", model, "--device", "box", "--batch", "2", "--max-time", "1")
    workdir = server.home / ".cache/edge-bench"
    device_fixtures.write_inventory(directory, box=device_fixtures.create_ssh_entry(server))
    run_bench(*arguments, cwd=directory)
    expected_hashes = {hash_file(path) for path in workdir.rglob("*.onnx")}
    start_time = time.monotonic()
    run_bench(*arguments, cwd=directory)
    run_seconds = time.monotonic() - start_time
    problems = []
    for run_index in range(run_count):
        shutil.rmtree(workdir, ignore_errors=True)  # so that some faults occur during an upload
        with Relay(server.port) as relay:
            device_fixtures.write_inventory(directory, box=device_fixtures.create_ssh_entry(server, port=relay.port))
            with device_fixtures.start_bench(*arguments, cwd=directory) as process:
                time.sleep(rng.uniform(0, run_seconds))
                fault = faults[run_index % len(faults)]
                if fault == "kill":
                    process.send_signal(signal.SIGKILL)
                else:
                    getattr(relay, fault)()
                if fault == "cut":
                    process.wait(60)
                deadline = time.monotonic() + 15
                while device_fixtures.find_agent_processes(server.lock) and time.monotonic() < deadline:
                    time.sleep(0.1)
                problems += [
                    f"run {run_index} leaked process {agent_process.pid}"
                    for agent_process in device_fixtures.find_agent_processes(server.lock)
                ]
                process.wait(90)
                if "Traceback" in process.log.read_text():
                    problems.append(f"run {run_index} printed a traceback")
        complete_bundles = [
            entry
            for entry in workdir.glob("store/*")
            if not entry.suffix and BundleStore(str(workdir)).find_bundle(entry.name)
        ]
        problems += [
            f"run {run_index} stored the corrupt file {path}"
            for bundle in complete_bundles
            for path in bundle.glob("*.onnx")
            if hash_file(path) not in expected_hashes
        ]
    for path in directory.glob("results/*.json"):
        try:
            store.load_results(path)
        except ResultsError as error:
            problems.append(str(error))
    device_fixtures.write_inventory(directory, box=device_fixtures.create_ssh_entry(server))
    run_bench(*arguments, cwd=directory)
    return problems


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        lock = Path(temp_directory, "lock")
        with Sshd(Path(temp_directory, "sshd"), {"EDGE_BENCH_LOCK": lock}) as sshd:
            sshd.lock = lock
            problems = interrupt_runs(
                Path(temp_directory), sshd, random.Random(), 50, ("kill", "cut") * 4 + ("kill", "mute")
            )
    print("\n".join(problems) or "50 runs were interrupted, with no problems")
    raise SystemExit(bool(problems))
