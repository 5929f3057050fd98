"""Alternates `edge_bench.run` with the same `bench run` command, and prints the median difference in wall time."""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import edge_bench
from tests.benchmarks.common import print_row, time_bench
from tests.exporters.small_graphs import write_graph

DURATION_SECONDS = 30
OPTIONS = {"batch": 1, "threads": 1, "max_time": 0.2}


def time_api_call(model_path, output_path):
    start_time = time.perf_counter()
    edge_bench.run(model_path, out=output_path, **OPTIONS)
    return time.perf_counter() - start_time


def time_command(model_path, output_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    return time_bench("run", model_path, f"--out={output_path}", *flags, cwd=Path.cwd())[0]


def measure_pairs(directory, repetition_count):
    """Yield (API seconds, command seconds) `repetition_count` times or, if that is None, for DURATION_SECONDS."""
    model_path = write_graph(directory / "m.onnx", "(float[N,64] x) => (float[N,64] y) {y = MatMul(x, w)}", w=(64, 64))
    time_command(model_path, directory / "warm-up.json")  # fills the cache
    deadline = time.monotonic() + DURATION_SECONDS
    for index in itertools.islice(itertools.count(), repetition_count):
        timers = (time_command, time_api_call) if index % 2 else (time_api_call, time_command)
        seconds = {timer: timer(model_path, directory / f"{timer.__name__}-{index}.json") for timer in timers}
        yield seconds[time_api_call], seconds[time_command]
        if repetition_count is None and time.monotonic() > deadline:
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, help=f"pairs of runs (default: as many as fit {DURATION_SECONDS} s)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        pairs = list(measure_pairs(Path(temp_directory), arguments.repetitions))
    for name, seconds in zip(("edge_bench.run", "bench run"), zip(*pairs, strict=True), strict=True):
        print_row(name, f"{statistics.median(seconds):.2f} s")
    difference = statistics.median(api_seconds - command_seconds for api_seconds, command_seconds in pairs)
    print_row(f"Median difference of {len(pairs)} pairs", f"{difference:+.2f} s")
