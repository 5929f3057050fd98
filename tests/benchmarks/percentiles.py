"""Compares the reported percentiles of a model that stalls on 3% of its calls with those of a bare loop.

The two alternate. Each line gives the medians over the repetitions, and the median of their paired differences.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from devices.inventory import Device
from exporters.model import ModelRequest
from harness.cases import selection
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from tests import onnx_models
from tests.benchmarks.common import create_context, print_row

TIMING_SECONDS = 2
LOOP_SOURCE = """
import sys, time
import numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
feeds, samples = {"x": np.random.rand(1, 4).astype(np.float32)}, []
deadline = time.perf_counter() + float(sys.argv[2])
while (start := time.perf_counter()) < deadline:
    session.run(None, feeds)
    samples.append(time.perf_counter() - start)
print(*1000 * np.percentile(samples[10:], [50, 99]))
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=9)
    repetition_count = parser.parse_args().repetitions
    reported_ms, bare_ms = [], []
    with tempfile.TemporaryDirectory() as directory:
        path = onnx_models.create_stalling_model(Path(directory, "stalls.onnx"), 0.03)
        context = create_context(TIMING_SECONDS)
        cases = selection.build_cases([ModelRequest(str(path), batch=1)], context, threads=[1])
        for index in range(repetition_count):
            (row,) = measure_cases(cases, [Device("pc")], context, open_journal(Path(directory, f"{index}.json"), []))
            reported_ms.append((row.call_ms_p50, row.call_ms_p99))
            output = subprocess.check_output([sys.executable, "-c", LOOP_SOURCE, path, str(TIMING_SECONDS)])
            bare_ms.append(tuple(map(float, output.split())))
    print_row("Percentile", "Reported ms", "Bare loop ms", "Difference")
    for index, name in enumerate(("p50", "p99")):
        reported, bare = ([pair[index] for pair in pairs] for pairs in (reported_ms, bare_ms))
        ratio = statistics.median(first / second for first, second in zip(reported, bare, strict=True))
        print_row(name, f"{statistics.median(reported):.3f}", f"{statistics.median(bare):.3f}", f"{ratio - 1:+.1%}")
