"""Times a run on one SSH device and on twenty. Each has its own sshd and lock, and a runtime that only sleeps."""

import contextlib
import importlib.metadata
import sys
import tempfile
import time
from pathlib import Path

import psutil
from onnx import helper

from devices.agent import system
from tests import device_fixtures, onnx_models
from tests.benchmarks.common import print_row, time_bench
from tests.sshd import Sshd

DEVICE_COUNT = 20
FAKE_RUNTIME_SOURCE = f"""
import time
__version__ = {importlib.metadata.version("onnxruntime")!r}
def get_available_providers(): return ["CPUExecutionProvider"]
class SessionOptions: pass
class InferenceSession:
    def __init__(self, *args, **options): pass
    def disable_fallback(self): pass
    def get_providers(self): return get_available_providers()
    def run(self, names, feeds):
        time.sleep(0.5)  # about the paper's fastest batch on a Pi 3
        return list(feeds.values())
"""


def measure_run(directory, device_names):
    """Run on `device_names`, and return the wall seconds and the controller's peak MB and CPU seconds."""
    start_time, peak_mb, cpu_seconds = time.perf_counter(), 0, 0
    with device_fixtures.start_bench("run", "net.onnx", "--device", ",".join(device_names), cwd=directory) as process:
        while process.poll() is None:
            peak_mb = max(peak_mb, system.get_memory_usage(process.pid).peak or 0)
            cpu_seconds = sum(psutil.Process(process.pid).cpu_times()[:2])
            time.sleep(0.1)
    assert process.returncode == 0, process.log.read_text()
    return time.perf_counter() - start_time, peak_mb, cpu_seconds


def main(directory, exit_stack):
    onnx_models.save_model(
        directory / "net.onnx", [helper.make_node("Identity", ["x"], ["y"])], ["n", 4], output_shape=["n", 4]
    )
    (directory / "sleeper").mkdir()
    (directory / "sleeper/onnxruntime.py").write_text(FAKE_RUNTIME_SOURCE)
    python = device_fixtures.write_script(
        directory / "python", f'PYTHONPATH={directory}/sleeper exec {sys.executable} "$@"'
    )
    device_names = [f"board{index}" for index in range(DEVICE_COUNT)]
    servers = [
        exit_stack.enter_context(Sshd(directory / name, {"EDGE_BENCH_LOCK": directory / f"{name}.lock"}))
        for name in device_names
    ]
    device_fixtures.write_inventory(
        directory,
        **{name: server.create_entry(python=python) for name, server in zip(device_names, servers, strict=True)},
    )
    time_bench("run", "net.onnx", "--max-time", "0.1", cwd=directory)  # fills the controller's caches
    single_seconds, _, _ = measure_run(directory, device_names[:1])
    all_seconds, peak_mb, cpu_seconds = measure_run(directory, device_names)
    print_row("1 device", f"{single_seconds:.1f} s")
    print_row(
        f"{DEVICE_COUNT} devices",
        f"{all_seconds:.1f} s",
        f"{all_seconds / single_seconds:.2f}x",
        f"controller {peak_mb:.0f} MB, {cpu_seconds:.1f} s of CPU",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.ExitStack() as exit_stack:
        main(Path(temp_directory), exit_stack)
