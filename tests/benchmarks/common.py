"""Helpers for the benchmark scripts. Run each with `python -m tests.benchmarks.NAME` on an otherwise idle machine."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from exporters import cache
from harness.context import Context
from tests.device_fixtures import SilentProgress

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

BENCH_EXECUTABLE = Path(sys.executable).with_name("bench")

PYTEST_BENCHMARK_SOURCE = """
import json, os
import numpy as np, onnxruntime, psutil, pytest

@pytest.mark.parametrize("index", range(len(json.loads(os.environ["MODELS"]))))
def test_model_latency(benchmark, index):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["THREADS"]) or psutil.cpu_count(logical=False)
    session = onnxruntime.InferenceSession(json.loads(os.environ["MODELS"])[index], options)
    (model_input,) = session.get_inputs()
    feeds = {model_input.name: np.random.rand(128, *model_input.shape[1:]).astype(np.float32)}
    for _ in range(3):
        session.run(None, feeds)
    benchmark(session.run, None, feeds)
"""


def create_context(max_seconds=None):
    """Return a silent Context that uses the default cache."""
    return Context(SilentProgress(), cache.get_cache_root(), max_seconds=max_seconds)


def time_bench(*args, cwd, env=None, exit_codes=(0,), executable=BENCH_EXECUTABLE):
    """Run `bench`, assert that it exits with one of `exit_codes`, and return its wall seconds and CompletedProcess."""
    start_time = time.perf_counter()
    result = subprocess.run(
        [executable, *map(str, args)], cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
    )
    seconds = time.perf_counter() - start_time
    assert result.returncode in exit_codes, result.stdout + result.stderr
    return seconds, result


def run_pytest_benchmark(directory, model_paths, max_time, thread_count=0, statistics=("median",)):
    """Return pytest-benchmark's wall seconds, and a list per name in `statistics` with its value for each model.

    A `thread_count` of 0 selects one thread per physical core.
    """
    (directory / "test_peer.py").write_text(PYTEST_BENCHMARK_SOURCE)
    options = ["--benchmark-json=peer.json", f"--benchmark-max-time={max_time}"]
    command = [sys.executable, "-m", "pytest", "-q", "test_peer.py", *options]
    env = os.environ | {"MODELS": json.dumps(list(map(str, model_paths))), "THREADS": str(thread_count)}
    start_time = time.perf_counter()
    subprocess.run(command, cwd=directory, env=env, check=True, capture_output=True)
    seconds = time.perf_counter() - start_time
    benchmarks = json.loads((directory / "peer.json").read_text())["benchmarks"]
    return seconds, *([benchmark["stats"][name] for benchmark in benchmarks] for name in statistics)


def print_row(*cells):
    """Print `cells` as one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
