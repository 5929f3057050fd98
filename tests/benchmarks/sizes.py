"""Times large jobs: the whole zoo, a 500 MB model, and a model that takes 5 s per call."""

import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
from onnx import helper

from devices.agent import boot
from tests import device_fixtures, onnx_models
from tests.benchmarks.common import print_row, time_bench
from tests.sshd import Sshd


def time_whole_zoo(directory):
    time_bench("run", "--suite", "all", "--max-time", "0.1", "--out", "warm.json", cwd=directory)
    run_seconds, _ = time_bench("run", "--suite", "all", cwd=directory)
    compare_seconds, _ = time_bench("compare", "--out", "compare.png", cwd=directory)
    print_row("bench run --suite all, then bench compare", f"{run_seconds:.0f} s + {compare_seconds:.1f} s")


def read_controller_mb(pid):
    """Return the RSS of the controller `pid` and its export processes, excluding the agent's processes."""
    total_bytes = 0
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            total_bytes += 0 if boot.COMMAND in process.cmdline() else process.memory_info().rss
    return total_bytes / 1e6


def time_large_model(directory):
    weights = {
        f"w{index}": np.random.default_rng(index).standard_normal((5000, 5000), np.float32) / 70 for index in range(5)
    }
    tensor_names = ["x", "t1", "t2", "t3", "t4", "y"]
    nodes = [
        helper.make_node("MatMul", [tensor_names[index], f"w{index}"], [tensor_names[index + 1]]) for index in range(5)
    ]
    onnx_models.save_model(directory / "large.onnx", nodes, ["n", 5000], weights, ["n", 5000])
    start_time, peak_mb = time.perf_counter(), 0
    with Sshd(directory / "sshd") as server:
        device_fixtures.write_inventory(directory, box=device_fixtures.create_ssh_entry(server))
        with device_fixtures.start_bench(
            "run", "large.onnx", "--device", "box", "--out", "large.json", cwd=directory
        ) as process:
            while process.poll() is None:
                peak_mb = max(peak_mb, read_controller_mb(process.pid))
                time.sleep(0.02)
    (row,) = device_fixtures.read_saved_rows(directory / "large.json")
    assert row["status"] == "ok" and row["macs"] == 5 * 5000**2, row["message"]
    print_row("a 500 MB model over SSH", f"{time.perf_counter() - start_time:.0f} s", f"controller {peak_mb:.0f} MB")


def time_slow_model(directory):
    session = onnxruntime.InferenceSession(onnx_models.create_loop_model(directory / "slow.onnx", 10**6))
    start_time = time.perf_counter()
    session.run(None, {"x": np.zeros((1, 4), np.float32)})
    onnx_models.create_loop_model(directory / "slow.onnx", int(5e6 / (time.perf_counter() - start_time)))
    seconds, result = time_bench("run", "slow.onnx", "--out", "slow.json", cwd=directory)
    (row,) = device_fixtures.read_saved_rows(directory / "slow.json")
    assert row["ms_low"] and "will take up to about" in result.stderr
    print_row(f"a model that takes {row['ms_per_image'] / 1000:.1f} s a call", f"{seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        for benchmark in (time_whole_zoo, time_large_model, time_slow_model):
            benchmark(Path(temp_directory))
