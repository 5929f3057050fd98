import json
import subprocess

import onnx
import pytest

from tests.image_fixtures import write_color_dataset
from tests.support import BENCH, run_bench


@pytest.fixture(autouse=True)
def limit_threads(monkeypatch):
    """Use one thread, because OpenMP barriers are very slow when parallel tests contend for the CPU."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.slow
def test_train_resumes_after_kill_with_same_command(tmp_path):
    write_color_dataset(tmp_path / "colours", {"": 20})
    command = ["train", "iotnet-1-1-k0.25", "--data", "colours", "--out", "run", "--epochs", "20", "--batch", "8"]
    with subprocess.Popen([*BENCH, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith("epoch 2:"):
                process.kill()
    assert process.returncode and not (tmp_path / "run/model.onnx").exists()

    result = run_bench(*command, cwd=tmp_path)
    assert "6 of the 60 training images are held out" in result.stderr
    assert "resuming after epoch" in result.stderr and "epoch 2:" not in result.stderr
    assert "100.00% top-1 on 6 held-out images" in result.stdout
    record = json.loads((tmp_path / "run/training.json").read_text())
    assert [epoch["number"] for epoch in record["history"]] == list(range(1, 21))
    assert run_bench(*command[:6], "--resume", cwd=tmp_path).stdout == result.stdout


@pytest.mark.slow
def test_train_resizes_head_of_user_network(tmp_path):
    write_color_dataset(tmp_path / "colours", {"train": 20, "val": 2})
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def make():\n"
        "    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1000))\n"
    )
    result = run_bench("train", "net.py:make", "--data", "colours", "--out", "run", "--epochs", 20, cwd=tmp_path)
    assert "100.00% top-1 on 6 validation images" in result.stdout
    assert onnx.load(tmp_path / "run/model.onnx").graph.output[0].type.tensor_type.shape.dim[1].dim_value == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gapcn"], "did you mean 'gapcnn'"),
        ([f"{__file__}:nothing"], "has no function 'nothing'"),
        (["gapcnn", "--epochs", "0"], "--epochs is 0"),
        (["gapcnn", "--weights", "none.pt"], "none.pt does not exist"),
        (["gapcnn"], "missing does not exist"),
    ],
)
def test_train_rejects_invalid_argument_without_writing(tmp_path, arguments, message):
    result = run_bench("train", *arguments, "--data", "missing", "--out", "run", cwd=tmp_path, code=2)
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())
