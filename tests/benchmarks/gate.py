"""Runs `bench check` and pytest-benchmark on models with a known slowdown. The argument `neighbour` adds CPU load."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from devices.inventory import Device
from exporters.model import ModelRequest
from harness.cases import selection
from harness.measurement import memory
from harness.measurement.device_pool import run_on_device
from harness.measurement.jobs import JobFactory
from harness.measurement.scheduler import Scheduler
from reports.results.estimates.paired import compute_paired_log_ratios, to_series
from tests import onnx_models
from tests.benchmarks.common import create_context, print_row, run_pytest_benchmark, time_bench

TRIAL_COUNTS = {100: 40, 102: 10, 103: 40, 105: 10, 110: 10}  # by the new model's layer count; the old model has 100
LOADED_TRIAL_COUNT = 25
PEER_TRIAL_COUNT = 15
PEER_MAX_RATIO = 1.025  # equivalent to --benchmark-compare-fail=median:2.5%
REFERENCE_PAIR_COUNT = 40
BACKGROUND_LOAD_SOURCE = """
import random, time
stop = time.monotonic() + 3600
while time.monotonic() < stop:
    end = time.monotonic() + random.uniform(0.05, 1)
    while time.monotonic() < end:
        pass
    time.sleep(random.uniform(0.05, 1))
"""


def measure_true_change(old_path, new_path):
    """Return the slowdown and two standard errors, as text. The pair count is fixed, so no stopping rule biases it."""
    context = create_context()
    cases = selection.build_cases([ModelRequest(str(old_path)), ModelRequest(str(new_path))], context)

    def measure_log_ratios(lease):
        factory = JobFactory(lease)
        jobs = [factory.create_job(case) for case in cases]
        lease.begin_timing()
        probed_jobs = {
            index: job.add_probe(memory.probe_memory(lease.session, job)[0]) for index, job in enumerate(jobs)
        }
        scheduler = Scheduler(lease)
        generations = [scheduler.run_generation(probed_jobs) for _ in range(REFERENCE_PAIR_COUNT)]
        return compute_paired_log_ratios(
            *(to_series([generation.processes[index] for generation in generations]) for index in probed_jobs)
        )

    log_ratios = run_on_device(Device("pc"), context, measure_log_ratios)
    standard_error = statistics.stdev(log_ratios) / math.sqrt(len(log_ratios))
    return f"{math.expm1(statistics.mean(log_ratios)):+.1%} ± {2 * standard_error:.1%}"


def run_trials(directory, old_path, new_path, trial_count):
    """Run `trial_count` checks, and return the table cells that summarize them."""
    verdicts, check_seconds, peer_failure_count, peer_seconds = Counter(), [], 0, []
    for trial_index in range(trial_count):
        elapsed_seconds, result = time_bench(
            "check", old_path, new_path, "--format", "json", cwd=directory, exit_codes=(0, 1, 4)
        )
        verdicts[json.loads(result.stdout)[0]["verdict"]] += 1
        check_seconds.append(elapsed_seconds)
        if trial_index >= PEER_TRIAL_COUNT:
            continue
        (old_wall_seconds, (old_median,)), (new_wall_seconds, (new_median,)) = (
            run_pytest_benchmark(directory, [model], 1.0) for model in (old_path, new_path)
        )
        peer_failure_count += new_median / old_median > PEER_MAX_RATIO
        peer_seconds.append(old_wall_seconds + new_wall_seconds)
    verdict_counts = [verdicts[name] for name in ("regression", "pass", "inconclusive")]
    return (
        trial_count,
        *verdict_counts,
        f"{statistics.median(check_seconds):.1f} s",
        f"{peer_failure_count} of {len(peer_seconds)}",
        f"{statistics.median(peer_seconds):.1f} s",
    )


def main(directory, has_background_load):
    old_path = onnx_models.create_conv_chain(directory / "old.onnx", 100)
    print_row(
        "Layers",
        "True change",
        "Trials",
        "Regression",
        "Pass",
        "Inconclusive",
        "Median time",
        "Peer fails",
        "Peer time",
    )
    if has_background_load:
        with subprocess.Popen([sys.executable, "-c", BACKGROUND_LOAD_SOURCE]) as process:
            try:
                print_row(
                    100,
                    "",
                    *run_trials(
                        directory,
                        old_path,
                        onnx_models.create_conv_chain(directory / "new.onnx", 100, seed=1),
                        LOADED_TRIAL_COUNT,
                    ),
                )
            finally:
                process.kill()
        return
    for layer_count, trial_count in TRIAL_COUNTS.items():
        new_path = onnx_models.create_conv_chain(directory / f"new{layer_count}.onnx", layer_count, seed=1)
        print_row(
            layer_count,
            measure_true_change(old_path, new_path),
            *run_trials(directory, old_path, new_path, trial_count),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory), sys.argv[1:] == ["neighbour"])
