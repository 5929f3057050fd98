import json

import pytest

from tests import device_fixtures
from tests.support import get_reference_path, run_bench


def run_profile(directory, *args):
    return json.loads(run_bench("profile", *args, "--format", "json", cwd=directory).stdout)


def test_profile_preserves_layer_names_and_total_flops(tmp_path, server):
    device_fixtures.write_inventory(tmp_path, box=device_fixtures.create_ssh_entry(server))
    profile = run_profile(tmp_path, "iotnet-3-2-k0.18-gtsrb", "--batch", "4", "--device", "box", "--trace", "t.json")
    layers = {layer["name"]: layer for layer in profile["layers"]}
    assert sum(layer["flops"] for layer in layers.values()) == 301_593
    assert layers["body.group1.block1.main.conv1x3"]["fused"] == ["Relu"]
    assert sum(layer["operator"] == "Conv" and layer["ms_per_image"] is not None for layer in layers.values()) == 15
    assert layers["between kernels"]["overhead"] and "added by the runtime" not in layers
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert sum(event["name"] == "body.stem" and event["ph"] == "X" for event in events) == profile["calls"]


@pytest.mark.parametrize("name", ["mnist_opset7", "tiny_resnet8_qdq_nhwc", "dtln_lstm"])
def test_profile_times_every_linear_layer_of_reference_model(tmp_path, name):
    layers = run_profile(tmp_path, get_reference_path(f"onnx/{name}.onnx"))["layers"]
    linear_layers = [layer for layer in layers if layer["operator"] in ("Conv", "MatMul", "Gemm", "LSTM")]
    assert linear_layers and all(layer["ms_per_image"] is not None for layer in linear_layers)
