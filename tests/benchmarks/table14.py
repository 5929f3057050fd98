"""Measures the wall time of `bench run`, and the spread of its ratios against pytest-benchmark's.

Arguments, such as --threads 1, are passed to `bench run`.
"""

import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from exporters.zoo.catalog import SUITES
from tests import device_fixtures
from tests.benchmarks.common import print_row, run_pytest_benchmark, time_bench

RUN_COUNT = 10


def format_ratio_spread(times_by_run):
    """Return the mean and maximum, over pairs of models, of the standard deviation of their log ratio, as text."""
    log_times = np.log(times_by_run)
    spreads = [
        100 * np.std(log_times[:, first] - log_times[:, second], ddof=1)
        for first, second in itertools.combinations(range(5), 2)
    ]
    return f"{np.mean(spreads):.2f}% (worst pair {max(spreads):.2f}%)"


def main(directory, options):
    env = {"EDGE_BENCH_CACHE": str(directory / "cache")}

    def time_run():
        seconds, _ = time_bench("run", "--out", "r.json", "--force", *options, cwd=directory, env=env)
        return seconds, device_fixtures.read_saved_rows(directory / "r.json")

    print_row("first run, empty cache", f"{time_run()[0]:.1f} s")
    print_row("bench --help", f"{statistics.median(time_bench('--help', cwd=directory)[0] for _ in range(9)):.2f} s")
    model_paths = [directory / f"{name}.onnx" for name in SUITES["table14"]]
    for model_path in model_paths:
        time_bench("export", model_path.stem, "--out", model_path, cwd=directory, env=env)
    wall_seconds, peer_wall_seconds, rows_by_run, peer_medians = [], [], [], []
    peer_max_time = 1.5
    for _ in range(RUN_COUNT):
        seconds, rows = time_run()
        wall_seconds.append(seconds)
        rows_by_run.append(rows)
        peer_seconds, medians = run_pytest_benchmark(directory, model_paths, peer_max_time, rows[0]["threads"])
        peer_max_time += (statistics.median(wall_seconds) - peer_seconds) / len(model_paths) / 2
        peer_wall_seconds.append(peer_seconds)
        peer_medians.append(medians)
    ms_per_image = np.array([[row["ms_per_image"] for row in rows] for rows in rows_by_run])
    print_row("peak of this machine", f"{statistics.median(rows[0]['peak_gmacs'] for rows in rows_by_run):.0f} GMAC/s")
    print_row("warm run", f"median {statistics.median(wall_seconds):.1f} s, longest {max(wall_seconds):.1f} s")
    print_row("sd of ratios, bench run", format_ratio_spread(ms_per_image))
    print_row(
        "sd of ratios, pytest-benchmark",
        format_ratio_spread(peer_medians),
        f"median {statistics.median(peer_wall_seconds):.1f} s a run",
    )
    median_ms = np.median(ms_per_image, axis=0)
    covered = [
        row["ms_low"] <= median <= row["ms_high"]
        for rows in rows_by_run
        for row, median in zip(rows, median_ms, strict=True)
    ]
    print_row("intervals that contain the median of all runs", f"{sum(covered)} of {len(covered)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory), sys.argv[1:])
