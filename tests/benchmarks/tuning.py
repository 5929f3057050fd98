"""Times tuned models against other runtimes. `single` tunes them at batch 1, and `files` tunes the reference files."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from devices.inventory import Device
from devices.runtimes.catalog import RuntimeSpec
from exporters.model import ModelRequest
from exporters.zoo.catalog import SUITES
from harness.cases import selection
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from tests.benchmarks.common import create_context, print_row, time_bench
from tests.support import get_reference_path

MODELS = (*SUITES["table14"], "munet", "mobilenet-1x", "mobilenet", "mobilenetv2", "shufflenet", "effnet-v1", "gapcnn")
FILE_OPTIONS = {
    "silero_vad": ["--shape", "input=1x576", "--shape", "state=2x1x128", "--input", "sr=16000"],
    "ppocrv3_det": ["--shape", "x=1x3x160x160"],
    "magika_int32": ["--shape", "bytes=1x2048", "--input", "bytes=0..255"],
}


def tune_model(directory, model, *options):
    seconds, _ = time_bench("tune", model, "--out", "tuned", "--force", *options, cwd=directory)
    return seconds, json.loads((directory / "tuned/tuning.json").read_text())["result"]


def time_with_peers(directory, model):
    """Return the ms per image of the tuned model, onnxruntime, onnxslim, OpenVINO and PyTorch, interleaved."""
    import onnx
    import onnxslim

    context = create_context()
    runtimes = [RuntimeSpec(name) for name in ("onnxruntime", "openvino", "torch")]
    plain, *other_runtime_cases = selection.build_cases([ModelRequest(model)], context, runtimes=runtimes)
    onnx.save(onnxslim.slim(onnx.load(plain.model.path)), directory / "slim.onnx")
    tuned, slim = selection.build_cases(
        [ModelRequest(str(directory / name)) for name in ("tuned", "slim.onnx")], context
    )
    rows = measure_cases(
        [tuned, plain, slim, *other_runtime_cases],
        [Device("pc")],
        context,
        open_journal(directory / f"{model}.json", []),
    )
    assert all(row.status == "ok" for row in rows), [row.message for row in rows]
    assert len({row.threads for row in rows[1:]}) == 1 and rows[0].threads <= rows[1].threads
    return [row.ms_per_image for row in rows]


def print_peer_comparison(directory):
    print_row(
        "Model", "Tuning", "Tuned", "Plain", "onnxslim", "OpenVINO", "PyTorch", "Against plain", "Against the fastest"
    )
    speedups = []
    for model in MODELS:
        seconds, result = tune_model(directory, model)
        tuned, *peer_ms = time_with_peers(directory, model)
        speedups.append((peer_ms[0] / tuned, min(peer_ms) / tuned))
        times = (f"{1000 * ms:.1f}" for ms in (tuned, *peer_ms))
        print_row(f"`{model}`", f"{seconds:.0f} s", *times, *(f"{speedup:.2f}x" for speedup in speedups[-1]))
        print(f"{result['speedup_low']}: {', '.join(result['changes'])}", file=sys.stderr)
    print_row(
        "geometric mean",
        *[""] * 6,
        *(f"{statistics.geometric_mean(column):.2f}x" for column in zip(*speedups, strict=True)),
    )
    seconds, result = tune_model(directory, MODELS[0], "--goal", "memory")
    sizes = (f"{result[side]['memory_mb']:.1f} MB" for side in ("plain", "tuned"))
    print_row("--goal memory", f"{seconds:.0f} s", *sizes, f"{result['speedup']:.2f}x")


def print_speedups(directory, arguments_by_name):
    for name, arguments in arguments_by_name.items():
        seconds, result = tune_model(directory, *arguments)
        speedup = "kept plain" if result["kept_plain"] else f"{result['speedup']:.2f}x"
        print_row(f"`{name}`", result["batch"], f"{seconds:.0f} s", speedup)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        if sys.argv[1:] == ["single"]:
            print_speedups(Path(temp_directory), {model: [model, "--batch", "1"] for model in MODELS})
        elif sys.argv[1:] == ["files"]:
            model_paths = [
                model_path
                for model_path in sorted(get_reference_path("onnx").rglob("*.onnx"))
                if "unloadable" not in model_path.name
            ]
            print_speedups(
                Path(temp_directory),
                {model_path.stem: [model_path, *FILE_OPTIONS.get(model_path.stem, [])] for model_path in model_paths},
            )
        else:
            print_peer_comparison(Path(temp_directory))
