"""Device fixtures: inventories, fake sensors, and helpers that monitor a run's files and processes."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from devices.agent import boot
from harness.context import Context
from tests.support import BENCH, get_reference_path, run_bench

FAST_RUN_OPTIONS = ("--batch", "4", "--threads", "1", "--max-time", "0.2")
requires_downloads = pytest.mark.skipif(
    not os.environ.get("EDGE_BENCH_TEST_DOWNLOADS"), reason="downloads wheels; set EDGE_BENCH_TEST_DOWNLOADS=1"
)


def write_inventory(directory, **devices):
    (directory / "inventory.yaml").write_text(yaml.safe_dump({"devices": devices}))


def create_ssh_entry(server, **overrides):
    """Return an inventory entry that uses the test interpreter, which has the runtime and so needs no download."""
    return server.create_entry(**{"python": sys.executable, **overrides})


def read_report_rows(directory, *files):
    return json.loads(run_bench("report", *files, "--format", "json", cwd=directory).stdout)


def read_saved_rows(path):
    """Return the rows of the results file at `path` with their samples, or [] if it does not exist."""
    return json.loads(path.read_text())["rows"] if path.exists() else []


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def create_bare_python(directory):
    """Create a virtual environment without packages, as on a stock device, and return its interpreter's path."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "bare"], check=True)
    return str(directory / "bare/bin/python")


def wait_until(condition, timeout_seconds=90, poll_seconds=0.1):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(poll_seconds)
    return result


@contextlib.contextmanager
def start_bench(*args, cwd, env=None):
    """Start `bench` and yield its process. The process's `log` attribute is the path of its stdout and stderr."""
    log_path = Path(cwd) / f"log-{time.monotonic_ns()}"
    with log_path.open("w") as file:
        command = [*BENCH, *map(str, args)]
        process = subprocess.Popen(
            command, cwd=cwd, env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    process.log = log_path
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def find_agent_processes(lock_path):
    """Return the supervisors and workers of the device that uses `lock_path`, including orphaned processes."""
    agents = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if boot.COMMAND in process.cmdline() and process.environ().get("EDGE_BENCH_LOCK") == str(lock_path):
                agents.append(process)
    return agents


def find_supervisor(worker):
    return [process for process in worker.parents() if boot.COMMAND in process.cmdline()][-1]


def find_worker_processes(lock_path):
    """Return the agent processes that have a parent agent and no child, which excludes active fork servers."""
    agents, workers = find_agent_processes(lock_path), []
    for process in agents:
        with contextlib.suppress(psutil.Error):
            if process.parent() in agents and not process.children():
                workers.append(process)
    return workers


class SilentProgress:
    def log_message(self, message):
        pass

    def update_status(self, topic, message):
        pass


def create_context(**overrides):
    return Context(SilentProgress(), Path(os.environ["EDGE_BENCH_CACHE"]), **overrides)


class FakeBoard:
    """A fake vcgencmd. Each call consumes the next value passed to `set_readings`, and the last value repeats."""

    def __init__(self, directory):
        self.directory = directory / "board"
        write_script(
            self.directory / "vcgencmd",
            f'cd "{self.directory}"; head -n 1 "$1"\n'
            f'[ "$(wc -l <"$1")" -le 1 ] || {{ tail -n +2 "$1" >next; mv next "$1"; }}',
        )
        self.env = {"PATH": f"{self.directory}:{os.environ['PATH']}"}
        self.set_readings(throttled=["0"], mhz=[1400])
        (self.directory / "measure_temp").write_text("temp=52.1'C\n")

    def set_readings(self, throttled=(), mhz=()):
        if throttled:
            (self.directory / "get_throttled").write_text("".join(f"throttled=0x{bits}\n" for bits in throttled))
        if mhz:
            (self.directory / "measure_clock").write_text("".join(f"frequency(45)={clock}002000\n" for clock in mhz))


class StandIn:
    """An emulated Raspberry Pi behind a real sshd. Its latency and memory figures are not valid for a real Pi."""

    def __init__(self, port, **settings):
        directory = Path(os.environ.get("EDGE_BENCH_STANDIN_DIR", "/tmp/pi-standin"))
        self._env = {**os.environ, "DIR": str(directory), "PORT": str(port), **settings}
        self._script = get_reference_path("pi-standin")
        self.root = directory / f"{settings.get('SUITE', 'bookworm')}-{settings.get('ARCH', 'arm64')}"
        self.entry = {"ssh": "pi", "ssh_config": str(directory / f"run-{port}" / "ssh_config")}

    def __enter__(self):
        if os.geteuid():
            pytest.skip("the emulated Pi needs root")
        subprocess.run(["bash", self._script, "up"], env=self._env, check=True, capture_output=True)
        self.set_sensors()
        return self

    def __exit__(self, *_):
        self.set_sensors()
        subprocess.run(["bash", self._script, "down"], env=self._env, check=True)

    def set_sensors(self, throttled="0", celsius=48):
        (self.root / "sys/devices/platform/soc/soc:firmware/get_throttled").write_text(f"{throttled}\n")
        (self.root / "sys/class/thermal/thermal_zone0/temp").write_text(f"{celsius * 1000}\n")
