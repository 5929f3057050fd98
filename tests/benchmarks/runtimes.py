"""Compares onnxruntime, ncnn and LiteRT: times here, instruction counts on emulated ARM, and measurement overhead.

`counts` needs SITE, a directory of ARM64 packages, as the reference directory's arm-count/run describes.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from devices.agent import wire
from devices.inventory import Device
from devices.runtimes.catalog import RuntimeSpec
from exporters.model import ModelRequest
from exporters.zoo.catalog import SUITES
from harness.cases import selection
from harness.measurement.device_pool import run_on_device
from harness.measurement.jobs import JobFactory
from harness.measurement.reference import compute_reference_outputs
from harness.measurement.scheduler import Scheduler
from tests.benchmarks.common import create_context, print_row, time_bench
from tests.support import ROOT, get_reference_path

RUNTIME_NAMES = ("onnxruntime", "ncnn", "litert")
LARGE_MODELS = ("native/FastestDet.onnx", "onnx/ultraface_rfb320.onnx")
OVERHEAD_ROUND_COUNT = 60
COUNT_SOURCE = """
import sys
sys.path.insert(0, sys.argv[1])
import arm_count
from devices.agent import backends, tensors, wire

for runtime, path in zip(sys.argv[2::2], sys.argv[3::2]):
    spec = wire.read_request(open(path, "rb"))
    run, feeds = backends.BACKENDS[runtime]().load_model(spec), tensors.create_feeds(spec.inputs)
    print(arm_count.count_call(lambda: run(feeds))[0] // spec.inputs[0].shape[0], flush=True)
"""


def list_workloads(zoo_batch):
    return [(SUITES["table14"], zoo_batch), ([str(get_reference_path(name)) for name in LARGE_MODELS], 1)]


def build_cases(names, batch, context):
    requests = [ModelRequest(name, batch=batch) for name in names]
    return selection.build_cases(requests, context, threads=[1], runtimes=list(map(RuntimeSpec, RUNTIME_NAMES)))


def print_times(directory):
    print_row("ms per image", *RUNTIME_NAMES)
    for names, batch in list_workloads(128):
        options = ("--runtime", ",".join(RUNTIME_NAMES), "--batch", batch, "--format", "json")
        rows = json.loads(time_bench("run", *names, *options, cwd=directory)[1].stdout)
        for model in dict.fromkeys(row["model"] for row in rows):
            print_row(f"`{model}`", *(f"{row['ms_per_image']:.3g}" for row in rows if row["model"] == model))


def print_counts(directory):
    context, arguments = create_context(), []
    cases = [case for names, batch in list_workloads(2) for case in build_cases(names, batch, context)]
    jobs = run_on_device(Device("pc"), context, lambda lease: list(map(JobFactory(lease).create_job, cases)))
    for index, job in enumerate(jobs):
        (directory / str(index)).write_bytes(wire.encode_request(job.model_spec))
        arguments += [job.case.runtime.name, directory / str(index)]
    command = [get_reference_path("arm-count/run"), "-c", COUNT_SOURCE, ROOT, *arguments]
    counts = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()
    print_row("Thousands of instructions per image", *RUNTIME_NAMES)
    for start in range(0, len(jobs), len(RUNTIME_NAMES)):
        cells = (f"{int(count) // 1000:,}" for count in counts[start : start + len(RUNTIME_NAMES)])
        print_row(f"`{jobs[start].case.model.name}`", *cells)


def open_bare_onnxruntime(path, images):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"image": images})


def open_bare_ncnn(path, images):
    import ncnn

    net, matrices = ncnn.Net(), [ncnn.Mat(image).clone() for image in images]
    net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.load_param(path)
    net.load_model(path.removesuffix("param") + "bin")

    def run_batch():
        for matrix in matrices:
            extractor = net.create_extractor()
            extractor.input("in0", matrix)
            np.array(extractor.extract("out0")[1])

    return run_batch


def open_bare_litert(path, images):
    from ai_edge_litert.interpreter import Interpreter

    interpreter, batch = Interpreter(path, num_threads=1), np.ascontiguousarray(images.transpose(0, 2, 3, 1))
    interpreter.allocate_tensors()
    input_index, output_index = (
        interpreter.get_input_details()[0]["index"],
        interpreter.get_output_details()[0]["index"],
    )

    def run_batch():
        interpreter.set_tensor(input_index, batch)
        interpreter.invoke()
        interpreter.get_tensor(output_index)

    return run_batch


def time_calls(run_batch, call_count):
    seconds = []
    for _ in range(call_count + 1):
        start_time = time.perf_counter()
        run_batch()
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds[1:])


def print_overhead(directory):
    """Alternate the product's slices with a bare loop, and time the set-up of a job whose conversion is cached."""
    context, images = create_context(), np.random.default_rng(0).random((128, 3, 32, 32), np.float32)
    cases = build_cases(SUITES["table14"][-1:], len(images), context)
    references = compute_reference_outputs([cases[0].model], context)
    open_functions = (open_bare_onnxruntime, open_bare_ncnn, open_bare_litert)

    def measure_overhead(lease):
        factory, scheduler = JobFactory(lease), Scheduler(lease)
        for case, open_bare in zip(cases, open_functions, strict=True):
            job, _ = references.verify_job(lease, factory.create_job(case))
            start_time = time.perf_counter()
            factory.create_job(case)
            setup_seconds = time.perf_counter() - start_time
            sys.path += job.runtime.location.paths
            run_batch, ratios = open_bare(job.model_spec.path, images), []
            for _ in range(OVERHEAD_ROUND_COUNT):
                (time_slice,) = scheduler.run_generation({0: job}, round_count=1).processes[0].valid_slices
                ratios.append(statistics.median(time_slice.samples) / time_calls(run_batch, len(time_slice.samples)))
            print_row(case.runtime.name, f"{statistics.median(ratios) - 1:+.1%}", f"{1000 * setup_seconds:.1f} ms")

    print_row("Runtime", "Against a bare loop", "Cached conversion")
    run_on_device(Device("pc"), context, measure_overhead)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in sys.argv[1:] or ["times", "overhead"]:
            {"times": print_times, "counts": print_counts, "overhead": print_overhead}[name](Path(temp_directory))
