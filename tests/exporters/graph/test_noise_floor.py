"""Noise floors excuse the error of saturated activations, and no other error."""

import numpy as np
import onnx
import pytest

from exporters.graph import graphs
from exporters.graph.noise_floor import ACTIVATION_NOISE, compute_noise_floors
from exporters.graph.tolerance import FLOAT32_TOLERANCE, compute_relative_error
from tests.exporters.small_graphs import in_process, prepare_single_model, write_graph  # noqa: F401

NOISE = np.random.default_rng(0).random((1, 64), np.float32)


def write_model(directory, body, constant):
    text = f"(float[1,64] x) => (float[] y) {{{body}}}"
    return write_graph(directory / "m.onnx", text, c=np.array(constant, np.float32))


def run_on_noise(path):
    """Return the model's output and its noise floor."""
    (output,) = graphs.create_session(path).run(None, {"x": NOISE})
    (noise_floor,) = compute_noise_floors(onnx.load(path))
    return output, noise_floor


def test_sigmoid_output_near_zero_is_within_tolerance(tmp_path):
    actual, noise_floor = run_on_noise(write_model(tmp_path, "s = Sub(x, c) y = Sigmoid(s)", 16))
    expected = 1 / (1 + np.exp(16 - NOISE.astype(np.float64)))
    assert compute_relative_error(actual, expected) > FLOAT32_TOLERANCE
    assert compute_relative_error(actual, expected, noise_floor) <= FLOAT32_TOLERANCE
    assert compute_relative_error(actual + 1e-5, expected, noise_floor) > FLOAT32_TOLERANCE


@pytest.mark.parametrize("body", ["y = Mul(x, c)", "s = Sigmoid(x) y = Mul(s, c)"])
def test_output_with_small_weights_is_checked_strictly(tmp_path, body):
    output, noise_floor = run_on_noise(write_model(tmp_path, body, 1e-8))
    assert 0 < output.max() < ACTIVATION_NOISE
    assert compute_relative_error(1.01 * output, output, noise_floor) > FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("body", "expected_floor"),
    [
        ("y = Transpose(s)", ACTIVATION_NOISE),
        ("y = Add(s, s)", 2 * ACTIVATION_NOISE),
        ("y = Mul(c, s)", 4 * ACTIVATION_NOISE),
        ("y = Div(s, c)", ACTIVATION_NOISE / 4),
        ("y = Sqrt(s)", ACTIVATION_NOISE**0.5),
        ("y = Mul(s, x)", 0),
        ("t = Transpose(x) y = MatMul(s, t)", 0),
        ("y = Relu(x)", 0),
    ],
)
def test_noise_floor_propagates_through_operators(tmp_path, body, expected_floor):
    path = write_model(tmp_path, f"s = Sigmoid(x) {body}", 4)
    assert compute_noise_floors(onnx.load(path)) == pytest.approx((expected_floor,))


@pytest.mark.usefixtures("in_process")
def test_prepared_model_has_one_noise_floor_per_output(tmp_path):
    text = "(float[1,4] x) => (float[] y, float[] z) {y = Relu(x) z = Sigmoid(x)}"
    assert prepare_single_model(write_graph(tmp_path / "m.onnx", text)).noise_floors == (0, ACTIVATION_NOISE)
