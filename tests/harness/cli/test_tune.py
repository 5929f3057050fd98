"""`bench tune`. The memory goal has a deterministic result, so these tests do not depend on the machine's speed."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from PIL import Image

from devices.agent import runner
from exporters.model import ModelRequest
from exporters.variants import candidates
from harness.cases import selection
from harness.tuning.search import TuningObjective
from harness.tuning.space import SearchSpace
from tests import device_fixtures, onnx_models
from tests.exporters.rewrites.networks import RandomGraphBuilder
from tests.support import run_bench

FAST_TUNE_OPTIONS = ("--threads", "1", "--max-time", "0.1", "--out", "t")
DEPLOYMENT_SCRIPT = """
import sys
for name in ("harness", "devices", "exporters", "reports", "onnx"):
    sys.modules[name] = None
import numpy as np
from run import Runner
np.save("y.npy", Runner.load()(np.load("x.npy")))
"""


def read_result(directory):
    return json.loads((directory / "tuning.json").read_text())["result"]


def assert_runs_standalone(directory, plain_path, shape):
    images = np.random.default_rng(0).random(shape, np.float32)
    np.save(directory / "x.npy", images)
    subprocess.run([sys.executable, "-c", DEPLOYMENT_SCRIPT], cwd=directory, check=True)
    session = onnxruntime.InferenceSession(plain_path)
    expected_outputs = np.concatenate(
        [session.run(None, {session.get_inputs()[0].name: image[None]})[0] for image in images]
    )
    np.testing.assert_allclose(
        np.load(directory / "y.npy"), expected_outputs, atol=1e-4 * np.abs(expected_outputs).max()
    )


@pytest.mark.slow
def test_tuned_directory_runs_standalone_and_is_measured_as_tuned(tmp_path, server):
    plain_path = onnx_models.create_conv_chain(tmp_path / "net.onnx", 3, channel_count=5, image_size=32)
    device_fixtures.write_inventory(tmp_path, box=device_fixtures.create_ssh_entry(server))
    run_bench("tune", "net.onnx", "--device", "box", "--goal", "memory", "--max-time", "1", "--out", "t", cwd=tmp_path)
    result = read_result(tmp_path / "t")
    assert result["tuned"]["memory_mb"] < result["plain"]["memory_mb"] and result["output_error"] <= 1e-4
    assert (tmp_path / "t/run.py").read_bytes() == Path(runner.__file__).read_bytes()
    assert_runs_standalone(tmp_path / "t", plain_path, (7, 5, 32, 32))
    assert "--force" in run_bench("tune", "net.onnx", "--out", "t", cwd=tmp_path, code=2).stderr

    run_bench("run", "t", "net.onnx", "--device", "box", "--batch", "5", "--max-time", "0.1", cwd=tmp_path)
    tuned, untuned = device_fixtures.read_report_rows(tmp_path)
    assert (tuned["variant"], untuned["variant"], tuned["batch"]) == ("tuned", "plain", 5)
    assert tuned["flops"] == untuned["flops"]
    run_bench("baseline", "t", "net.onnx", cwd=tmp_path)
    check_output = run_bench("check", "baseline", cwd=tmp_path).stdout
    assert "2 unchanged" in check_output and "net (tuned)" in check_output
    with (tmp_path / "t/run.py").open("a") as file:
        file.write("\nraise RuntimeError('run.py was executed')\n")
    assert "run.py was executed" not in run_bench("run", "t", *device_fixtures.FAST_RUN_OPTIONS, cwd=tmp_path).stdout


def test_tune_keeps_plain_model_without_improvement(tmp_path):
    plain_path = onnx_models.save_model(
        tmp_path / "net.onnx", [helper.make_node("Cos", ["x"], ["y"])], [1, 4], output_shape=[1, 4]
    )
    process = run_bench("tune", "net.onnx", "--goal", "memory", *FAST_TUNE_OPTIONS, cwd=tmp_path)
    assert "no candidate outperformed the plain model" in process.stdout
    assert (tmp_path / "t/model.onnx").read_bytes() == plain_path.read_bytes()
    assert_runs_standalone(tmp_path / "t", plain_path, (3, 4))


def test_tune_writes_nothing_if_memory_limit_is_not_met(tmp_path):
    onnx_models.create_high_memory_model(tmp_path / "net.onnx", 2)
    process = run_bench(
        "tune", "net.onnx", "--batch", "2", "--max-memory", "1", *FAST_TUNE_OPTIONS, cwd=tmp_path, code=3
    )
    assert "no candidate fits in 1 MB" in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]


@pytest.mark.parametrize(("axis", "expected_tiling"), [(0, False), (1, True)])
def test_batch_is_tiled_only_if_independence_is_proved(tmp_path, axis, expected_tiling):
    path = onnx_models.save_model(
        tmp_path / "net.onnx", [helper.make_node("Softmax", ["x"], ["y"], axis=axis)], ["n", 4], None, ["n", 4]
    )
    (case,) = selection.build_cases([ModelRequest(str(path), shapes={"x": (8, 4)})], device_fixtures.create_context())
    # Model preparation detects this interaction too. Override its result, so that only the proof can prevent tiling.
    inputs = tuple(dataclasses.replace(spec, batch_axis=0) for spec in case.model.inputs)
    model = dataclasses.replace(case.model, inputs=inputs, batch=8, resizable=True)
    space = SearchSpace(model, candidates.write_rewritten_variants(model, 16, tmp_path), core_count=4, is_int8=False)
    (first,) = space.propose_initial(prefers_low_memory=True)
    proposals = (
        first,
        *space.propose_partitions(first),
        *space.propose_session_options(first),
        *space.propose_graphs(first, [first]),
    )
    assert any(space.create_tuned_model(candidate).settings["tile"] for candidate in proposals) == expected_tiling


@pytest.mark.slow
def test_int8_result_reports_variant_and_output_error(tmp_path):
    assert "--data" in run_bench("tune", "gapcnn", "--int8", "--out", "t", cwd=tmp_path, code=2).stderr
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"photos/{number}.png")
    process = run_bench(
        "tune", "gapcnn", "--int8", "--data", "photos", "--batch", "4", *FAST_TUNE_OPTIONS, cwd=tmp_path
    )
    assert ("SLOWER" in process.stdout) == ((read_result(tmp_path / "t")["speedup_high"] or 1) < 1)
    table = run_bench("run", "t", "--max-time", "0.1", cwd=tmp_path).stdout
    (row,) = device_fixtures.read_report_rows(tmp_path)
    assert row["variant"] == "int8" and 1e-4 < row["output_error"] < 0.2 and 50 <= row["top1_agreement"] <= 100
    assert "int8" in table and "agree" in table


@pytest.mark.slow
def test_int8_error_is_that_of_worst_channel_of_any_output(tmp_path):
    builder = RandomGraphBuilder(0, channels=3, size=(1, 1), opset=13)
    features = builder.add_node("Relu", builder.add_conv("x", 8))
    scaled = builder.add_node("Mul", builder.add_conv(features, 2), np.float32([1, 640]).reshape(2, 1, 1))
    onnx.save(builder.build_model(builder.add_node("Relu", "x"), scaled), tmp_path / "net.onnx")
    # Multiples of 0.9 / 255 are exact in int8, so the first output, which reads the quantized input, has no error.
    sample = np.float32([0.3, 0.9, 0.6]).reshape(1, 3, 1, 1)
    np.save(tmp_path / "samples.npy", sample.repeat(6, axis=0))
    run_bench("tune", "net.onnx", "--int8", "--data", "samples.npy", "--batch", "2", *FAST_TUNE_OPTIONS, cwd=tmp_path)
    actual_outputs = runner.Runner.load(tmp_path / "t").run({"x": sample})
    expected_outputs = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x": sample})
    errors = [
        np.abs(actual / expected - 1).max() for actual, expected in zip(actual_outputs, expected_outputs, strict=True)
    ]
    whole_tensor_error = np.abs(actual_outputs[1] - expected_outputs[1]).max() / np.abs(expected_outputs[1]).max()
    assert errors[1] > 2 * max(errors[0], whole_tensor_error)  # the worst channel is the small one of the second output
    assert read_result(tmp_path / "t")["output_error"] == pytest.approx(errors[1], rel=0.01)


def test_int8_refuses_non_finite_samples(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx", 1, channel_count=1, image_size=2)
    np.save(tmp_path / "samples.npy", np.full((4, 1, 2, 2), np.nan, np.float32))
    process = run_bench("tune", "net.onnx", "--int8", "--data", "samples.npy", *FAST_TUNE_OPTIONS, cwd=tmp_path, code=2)
    assert "NaN or infinite" in process.stderr


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (TuningObjective(), [True, True, True, True]),
        (TuningObjective(minimizes_memory=True), [True, True, False, False]),
        (TuningObjective(max_mb=30), [True, True, True, False]),
        (TuningObjective(max_mb=5), [True, True, False, False]),
    ],
)
def test_objective_bounds_memory_of_eligible_candidates(objective, expected):
    assert [memory_mb <= objective.compute_memory_bound(10.0) for memory_mb in (10.0, 10.3, 20.0, 80.0)] == expected
