"""Alternates this checkout's `bench` with another installation's, and compares their times to an answer.

Each trial is saved in --out, and the summary covers all trials there, so several invocations can be pooled.
"""

import argparse
import contextlib
import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from exporters.zoo.catalog import SUITES
from tests import onnx_models
from tests.benchmarks.common import BENCH_EXECUTABLE, print_row, run_pytest_benchmark, time_bench
from tests.benchmarks.gate import BACKGROUND_LOAD_SOURCE
from tests.benchmarks.table14 import format_ratio_spread

GATE_LAYER_COUNTS = {"unchanged": 100, "slower": 103, "unchanged-loaded": 100, "slower-loaded": 103}
PEER_SECONDS_PER_MODEL = 0.8  # gives pytest-benchmark about the wall time of `bench run`


def run_trial(workload, executable, directory):
    """Return the wall seconds of one command, and its rows or its verdict."""
    if workload in GATE_LAYER_COUNTS:
        old = onnx_models.create_conv_chain(directory / "old.onnx", 100)
        new = onnx_models.create_conv_chain(directory / "new.onnx", GATE_LAYER_COUNTS[workload], seed=1)
        arguments = ("check", old, new, "--format", "json")
        seconds, process = time_bench(*arguments, cwd=directory, exit_codes=(0, 1, 4), executable=executable)
        return {"seconds": seconds, "verdict": json.loads(process.stdout)[0]["verdict"]}
    (directory / "r.json").unlink(missing_ok=True)
    seconds, _ = time_bench("run", "--suite", workload, "--out", "r.json", cwd=directory, executable=executable)
    return {"seconds": seconds, "results": json.loads((directory / "r.json").read_text())}


def run_peer_trial(directory):
    paths = [directory / f"{name}.onnx" for name in SUITES["table14"]]
    for path in paths:
        if not path.exists():
            time_bench("export", path.stem, "--out", path, cwd=directory)
    seconds, medians, minima = run_pytest_benchmark(directory, paths, PEER_SECONDS_PER_MODEL, 0, ("median", "min"))
    return {"seconds": seconds, "medians": medians, "minima": minima}


@contextlib.contextmanager
def create_background_load():
    with subprocess.Popen([sys.executable, "-c", BACKGROUND_LOAD_SOURCE]) as process:
        try:
            yield
        finally:
            process.kill()


def collect_trials(arguments, directory):
    executables = {"other": arguments.other_bench, "this": BENCH_EXECUTABLE}
    for executable in executables.values() if arguments.run_count and not arguments.warm else ():
        run_trial(arguments.workload, executable, directory)
    deadline = time.monotonic() + arguments.seconds
    for index in range(arguments.run_count):
        if time.monotonic() > deadline:
            break
        names = list(executables)[:: 1 if index % 2 else -1]
        trial = {name: run_trial(arguments.workload, executables[name], directory) for name in names}
        if arguments.workload == "table14":
            trial["pytest-benchmark"] = run_peer_trial(directory)
        (arguments.out / f"{arguments.workload}.{secrets.token_hex(4)}.json").write_text(json.dumps(trial))


def describe_spread(label, times_by_run):
    deviation = np.log(times_by_run).std(axis=0, ddof=1).mean()
    return f"{label}: times vary by {deviation:.1%}, ratios by {format_ratio_spread(times_by_run)}"


def describe_trials(trials):
    if "verdict" in trials[0]:
        return [dict(Counter(trial["verdict"] for trial in trials))]
    if "medians" in trials[0]:
        return [describe_spread(key, [trial[key] for trial in trials]) for key in ("medians", "minima")]
    runs = [trial["results"]["rows"] for trial in trials]
    keys = [key for key in ("ms_per_image", "ms_best") if runs[0][0].get(key)]
    cells = [describe_spread(key, [[row[key] for row in rows] for rows in runs]) for key in keys]
    medians = np.median([[row["ms_per_image"] for row in rows] for rows in runs], axis=0)
    covered = [
        row["ms_low"] <= median <= row["ms_high"] for rows in runs for row, median in zip(rows, medians, strict=True)
    ]
    return [*cells, f"{sum(covered)} of {len(covered)} intervals contain the median of all runs"]


def print_summary(workload, output_directory):
    trials = [json.loads(path.read_text()) for path in output_directory.glob(f"{workload}.*.json")]
    for name in trials[0] if len(trials) > 1 else ():
        median, slowest_tenth = np.percentile([trial[name]["seconds"] for trial in trials], [50, 90])
        times = f"{len(trials)} runs, median {median:.1f} s, 90th percentile {slowest_tenth:.1f} s"
        print_row(workload, name, times, *describe_trials([trial[name] for trial in trials]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_bench", type=Path)
    parser.add_argument("workload", choices=["table14", "all", *GATE_LAYER_COUNTS])
    parser.add_argument("--runs", dest="run_count", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no trial after this time")
    parser.add_argument("--warm", action="store_true", help="both caches are already filled")
    parser.add_argument("--out", type=Path, default=Path(tempfile.mkdtemp()))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    load = create_background_load() if arguments.workload.endswith("loaded") else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as temp_directory, load:
        collect_trials(arguments, Path(temp_directory))
    print_summary(arguments.workload, arguments.out)
