"""Compares `--runtime halide` with the other runtimes, in time on this machine or in instructions on emulated ARM."""

import argparse
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from devices.agent.halide_backend import HALIDE_VERSION
from devices.inventory import Device
from devices.runtimes.catalog import RUNTIMES, RuntimeSpec
from exporters.compiler.library import MANIFEST_FILENAME, ensure_library
from exporters.compiler.targets import TARGETS
from exporters.graph import graphs
from exporters.model import ModelRequest
from exporters.zoo.catalog import SUITES
from harness.cases import selection
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from tests.benchmarks.common import create_context, print_row
from tests.benchmarks.tuning import MODELS as TUNING_MODELS
from tests.support import ROOT, get_reference_path

COMPILED_RUNTIME = "halide"
EMULATED_BATCH = 8
EMULATED_SOURCE = """
import sys
sys.path.insert(0, sys.argv[1])
import arm_count, numpy as np
from devices.agent.halide_backend import CompiledNetwork

for name, manifest_path, data_path in zip(*[iter(sys.argv[2:])] * 3):
    run, data = CompiledNetwork(manifest_path, 1).run, dict(np.load(data_path))
    feeds, outputs = {"images": data["images"]}, []
    instructions, misses = np.divide(arm_count.count_call(lambda: outputs.append(run(feeds)[0])), len(data["images"]))
    error = np.abs(outputs[-1] - data["expected"]).max() / np.abs(data["expected"]).max()
    print(f"| `{name}` | {instructions / 1000:.0f} | {misses:.0f} | {error:.1e} |", flush=True)
    assert error <= 1e-4, name
"""


def print_times(names, arguments, directory):
    """Time every model on every runtime in one interleaved run."""
    context, peers = create_context(arguments.max_time), arguments.peers.split(",")
    runtimes = [RuntimeSpec(name) for name in (COMPILED_RUNTIME, *peers)]
    cases = selection.build_cases(
        [ModelRequest(name, batch=arguments.batch) for name in names], context, runtimes=runtimes
    )
    rows = measure_cases(cases, [Device("pc")], context, open_journal(directory / "run.json", []))
    assert all(row.status == "ok" for row in rows), [row.message for row in rows if row.status != "ok"]
    print_row("Model", "MACs", *(f"{spec.name} µs" for spec in runtimes), "Against the fastest", "Share of peak")
    speedups = []
    for model in dict.fromkeys(row.model for row in rows):
        by_runtime = {row.runtime: row for row in rows if row.model == model}
        compiled, times = by_runtime[COMPILED_RUNTIME], [by_runtime[spec.name].ms_per_image for spec in runtimes]
        speedups.append(min(times[1:]) / times[0])
        peak_gmacs = max(row.peak_gmacs or 0 for row in by_runtime.values())
        share = f"{compiled.macs / times[0] / 1e6 / peak_gmacs:.0%}" if peak_gmacs and compiled.macs else ""
        print_row(f"`{model}`", compiled.macs, *(f"{1000 * ms:.1f}" for ms in times), f"{speedups[-1]:.2f}x", share)
    print_row("geometric mean", "", *[""] * len(runtimes), f"{statistics.geometric_mean(speedups):.2f}x", "")


def print_counts(names, target_name, directory):
    """Check each model's outputs on an emulated core, and print its counts per image."""
    script_arguments = []
    requests = [ModelRequest(name, batch=EMULATED_BATCH) for name in names]
    for index, case in enumerate(selection.build_cases(requests, create_context())):
        model, data_path = case.model, directory / f"{index}.npz"
        files = ensure_library(model, TARGETS[target_name], 1, HALIDE_VERSION, print)
        images = np.random.default_rng(0).random(model.inputs[0].shape, np.float32)
        expected = graphs.create_session(model.path).run(None, {model.inputs[0].name: images})[0]
        np.savez(data_path, images=images, expected=expected)
        script_arguments += [model.name, files[MANIFEST_FILENAME].path, data_path]
    print_row("Model", "Thousands of instructions", "Simulated L2 misses", "Relative error")
    command = [get_reference_path("arm-count/run"), "-c", EMULATED_SOURCE, ROOT, *script_arguments]
    subprocess.run(command, env=os.environ | {"ARCH": target_name}, check=True)


def main():
    suites = SUITES | {"twelve": TUNING_MODELS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["table14"], help=f"models, or any of {', '.join(suites)}")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--peers", default=",".join(name for name in RUNTIMES if name != COMPILED_RUNTIME))
    parser.add_argument("--max-time", type=float, default=30, help="seconds of timing")
    parser.add_argument("--emulate", choices=("arm64", "armhf"), help="arm64 needs SITE, a directory with ARM64 NumPy")
    arguments = parser.parse_args()
    names = [name for argument in arguments.models for name in suites.get(argument, [argument])]
    with tempfile.TemporaryDirectory() as directory:
        if arguments.emulate:
            print_counts(names, arguments.emulate, Path(directory))
        else:
            print_times(names, arguments, Path(directory))


if __name__ == "__main__":
    main()
