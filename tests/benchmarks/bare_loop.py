"""Compares the reported time with a plain `session.run` loop that runs after every round, locally and over SSH."""

import contextlib
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from unittest import mock

from devices.inventory import Device
from exporters.model import ModelRequest
from exporters.zoo.catalog import SUITES
from harness.cases import selection
from harness.measurement.scheduler import Scheduler
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from tests.benchmarks.common import create_context, print_row
from tests.sshd import Sshd

TIMING_SECONDS = 50  # per model and device
LOOP_SOURCE = """
import statistics, sys, time
import numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1], options)
feeds = {"image": np.random.rand(128, 3, 32, 32).astype(np.float32)}
for _ in sys.stdin:
    samples = []
    while len(samples) < 2 or sum(samples[1:]) < 0.02:
        start = time.perf_counter()
        session.run(None, feeds)
        samples.append(time.perf_counter() - start)
    print(statistics.median(samples[1:]) * 1000 / 128, flush=True)
"""


def time_loop_slice(loop):
    """Return the ms per image of one slice. `loop` is then suspended, since its idle threads would slow the worker."""
    loop.send_signal(signal.SIGCONT)
    print(file=loop.stdin, flush=True)
    ms_per_image = float(loop.stdout.readline())
    loop.send_signal(signal.SIGSTOP)
    return ms_per_image


def measure_difference(model, device, directory):
    """Return the relative difference between the reported time of `model` and the plain loop's, as text."""
    context = create_context(max_seconds=TIMING_SECONDS)
    (case,) = selection.build_cases([ModelRequest(model)], context)
    loop_ms = []

    def run_generation(scheduler, jobs, round_count):
        (job,) = jobs.values()
        command = [sys.executable, "-c", LOOP_SOURCE, case.model.path, str(job.threads)]
        with contextlib.ExitStack() as stack:
            loop = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True))
            stack.callback(loop.kill)
            time_loop_slice(loop)
            generation = stack.enter_context(scheduler.start_generation(jobs))
            for _ in range(round_count):
                scheduler.run_round(generation)
                loop_ms.append(time_loop_slice(loop))
        return generation

    journal = open_journal(directory / f"{model}-{device.name}.json", [])
    with mock.patch.object(Scheduler, "run_generation", run_generation):
        (row,) = measure_cases([case], [device], context, journal)
    return f"{row.ms_per_image / statistics.median(loop_ms) - 1:+.1%}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory, Sshd(Path(temp_directory, "sshd")) as sshd:
        for name, device in (("local", Device("pc")), ("SSH", sshd.create_device(python=sys.executable))):
            print_row(name, *(measure_difference(model, device, Path(temp_directory)) for model in SUITES["table14"]))
