"""int8 quantization of synthetic detector heads and of real models."""

import numpy as np
import onnx
import pytest

from exporters.errors import ModelError
from exporters.graph import graphs
from exporters.model import ModelRequest
from exporters.variants.quantization import quantize_model
from harness.cases import selection
from tests import device_fixtures
from tests.exporters.rewrites.networks import RandomGraphBuilder
from tests.support import get_reference_path

CHANNEL_SCALES = np.float32([640] * 4 + [1] * 2)


def quantize_file(path, output_directory, shapes=None):
    """Return the int8 graph, and the int8 and float32 outputs for a calibration sample."""
    model = selection.build_cases(
        [ModelRequest(str(path), batch=1, shapes=shapes or {})], device_fixtures.create_context()
    )[0].model
    samples = np.random.default_rng(0).random((4, *model.inputs[0].shape[1:]), np.float32)
    np.save(output_directory / "samples.npy", samples)
    (variant,) = quantize_model(model, output_directory / "samples.npy", True, output_directory).graphs
    feeds = {model.inputs[0].name: samples[:1]}
    actual, expected = (graphs.create_session(graph_path).run(None, feeds) for graph_path in (variant.path, model.path))
    return onnx.load(variant.path).graph, actual, expected


def count_int8_convolutions(graph):
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return sum(node.op_type == "Conv" and dequantized.issuperset(node.input[:2]) for node in graph.node)


def add_concat_head(net, features):
    boxes, scores = (net.add_node("Sigmoid", net.add_conv(features, count)) for count in (4, 2))
    return net.add_concat(net.add_node("Mul", boxes, np.float32(640)), scores)


HEADS = {
    "concat": add_concat_head,
    "scaled_channels": lambda net, x: net.add_node(
        "Mul", net.add_node("Sigmoid", net.add_conv(x, 6)), CHANNEL_SCALES[:, None, None]
    ),
    "single_convolution": lambda net, x: net.add_node(
        "Conv", x, net.sample_normal(6, 8, 1, 1) * CHANNEL_SCALES.reshape(6, 1, 1, 1)
    ),
    "decoder_after_concat": lambda net, x: net.add_node(
        "Conv", net.add_node("Relu", add_concat_head(net, x)), np.eye(6, dtype=np.float32)[:, :, None, None]
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_scores_that_share_an_output_with_boxes_are_preserved(tmp_path, head):
    net = RandomGraphBuilder(0, channels=3, size=(8, 8), opset=13)
    onnx.save(net.build_model(HEADS[head](net, net.add_node("Relu", net.add_conv("x", 8)))), tmp_path / "net.onnx")
    graph, (actual,), (expected,) = quantize_file(tmp_path / "net.onnx", tmp_path)
    assert count_int8_convolutions(graph) >= 1
    assert (np.abs(actual - expected).max((0, 2, 3)) < 0.05 * np.abs(expected).max((0, 2, 3))).all()


@pytest.mark.parametrize("opset", [7, 11, 18])
def test_batch_normalization_is_folded_and_all_convolutions_are_quantized(tmp_path, opset):
    net = RandomGraphBuilder(0, channels=3, size=(8, 8), opset=opset)
    features = net.add_node("Relu", net.add_batch_norm(net.add_conv(net.add_node("Relu", net.add_conv("x", 32)), 32)))
    onnx.save(net.build_model(net.add_classifier(net.add_global_pool(features))), tmp_path / "net.onnx")
    graph, (actual,), (expected,) = quantize_file(tmp_path / "net.onnx", tmp_path)
    assert count_int8_convolutions(graph) == 2
    assert "BatchNormalization" not in {node.op_type for node in graph.node}
    np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())


@pytest.mark.parametrize("bias_shape", [(), (1,), (5,), (1, 5)])
def test_gemm_with_alpha_beta_and_broadcast_bias_is_quantized(tmp_path, bias_shape):
    net = RandomGraphBuilder(0, channels=3, size=(4, 4), opset=13)
    output = net.add_node(
        "Gemm",
        net.add_node("Flatten", "x"),
        net.sample_normal(48, 5),
        3 + net.sample_normal(*bias_shape),
        alpha=0.5,
        beta=2.0,
    )
    onnx.save(net.build_model(output), tmp_path / "net.onnx")
    graph, (actual,), (expected,) = quantize_file(tmp_path / "net.onnx", tmp_path)
    assert [tensor.data_type for tensor in graph.initializer if tensor.dims == [48, 5]] == [onnx.TensorProto.INT8]
    np.testing.assert_allclose(actual, expected, atol=0.03 * np.abs(expected).max())


def test_model_without_linear_layers_is_refused(tmp_path):
    net = RandomGraphBuilder(0, opset=13)
    onnx.save(net.build_model(net.add_node("Relu", "x")), tmp_path / "net.onnx")
    with pytest.raises(ModelError, match="without --int8"):
        quantize_file(tmp_path / "net.onnx", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("onnx/mnist_opset7.onnx", None),
        ("onnx/mnist_external/mnist.onnx", None),
        ("onnx/tiny_vww_float.onnx", None),
        ("onnx/ultraface_rfb320.onnx", None),
        ("onnx/ppocrv3_det.onnx", {"x": (1, 3, 160, 160)}),
        ("native/FastestDet.onnx", None),
    ],
)
def test_real_model_is_quantized(tmp_path, name, shapes):
    graph, actual_outputs, expected_outputs = quantize_file(get_reference_path(name), tmp_path, shapes)
    assert count_int8_convolutions(graph) >= 0.75 * sum(node.op_type == "Conv" for node in graph.node)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).mean() < 0.1 * max(1, np.abs(expected).max())
