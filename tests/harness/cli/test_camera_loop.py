"""Runs the commands of docs/camera-loop.md on small models, with this machine as the board."""

import re
import shlex

import numpy as np
import pytest
from onnx import helper

from tests import device_fixtures, image_fixtures, onnx_models
from tests.support import ROOT, run_bench

PAGE = (ROOT / "docs/camera-loop.md").read_text()


def create_color_classifier(path, channel_order):
    """Save a model whose score for class i is the mean of channel `channel_order[i]`."""
    nodes = [
        helper.make_node("Conv", ["x", "weights"], ["colors"], strides=[8, 8]),
        helper.make_node("GlobalAveragePool", ["colors"], ["means"]),
        helper.make_node("Flatten", ["means"], ["y"]),
    ]
    weights = np.eye(3, dtype=np.float32)[channel_order].reshape(3, 3, 1, 1)
    onnx_models.save_model(path, nodes, [1, 3, 224, 224], {"weights": weights}, [1, 3])


@pytest.mark.slow
@device_fixtures.requires_downloads
def test_commands_of_the_page_run(tmp_path):
    for name, channel_order in {"small": [0, 1, 2], "medium": [2, 1, 0], "large": [1, 0, 2]}.items():
        create_color_classifier(tmp_path / f"{name}.onnx", channel_order)
    (tmp_path / "labels.txt").write_text("blue\ngreen\nred\n")
    image_fixtures.write_color_dataset(tmp_path, {"frames": 2})
    device_fixtures.write_inventory(tmp_path, pi={"threads": 1, "power_command": "echo 4"})
    (tmp_path / "camera.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    # These two runtimes need no converter, which would take minutes to install.
    page = PAGE.replace("--sustained 600", "--sustained 1").replace("--runtime all", "--runtime onnxruntime,openvino")
    commands = re.findall(r"^bench (.*)", page, re.MULTILINE)
    outputs = [run_bench(*shlex.split(command), cwd=tmp_path).stdout for command in commands]

    rows = [row for row in device_fixtures.read_saved_rows(tmp_path / "camera.json") if row["status"] == "ok"]
    assert {(row["model"], round(row["accuracy"])) for row in rows} == {("small", 33), ("medium", 100), ("large", 0)}
    assert len({row["runtime"] for row in rows}) > 1
    assert all(row[key] for row in rows for key in ("call_ms_p50", "load_ms", "first_call_ms", "file_mb"))
    (warm_row,) = device_fixtures.read_saved_rows(tmp_path / "warm.json")
    assert (warm_row["model"], warm_row["power_w"]) == ("medium", 4) and warm_row["call_ms_p50"]
    listed_models = re.findall(r"^(small|medium|large) +(?:onnxruntime|openvino)", outputs[1], re.MULTILINE)
    assert listed_models == ["medium", "medium", "small", "small", "large", "large"]
    assert "p99 (ms)" in outputs[1] and "FLOPs" not in outputs[1]
    assert "unchanged" in outputs[-1].lower()
