import os
import py_compile
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

from exporters import child_process
from exporters.errors import ExportError, ModelError
from exporters.graph import parameter_record
from exporters.model import Counts, ModelRequest
from exporters.prepare import prepare_models, validate_requests
from exporters.pytorch import user_models
from exporters.pytorch.export import export_module
from exporters.zoo import catalog, networks
from tests.exporters.small_graphs import in_process, prepare_single_model  # noqa: F401

NET_SOURCE = """
from torch import nn
from devices.parts import KERNEL
from exporters import CLASSES
from reports import WIDTH

def make():
    conv = nn.Conv2d(3, WIDTH, KERNEL, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(WIDTH), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, CLASSES))

def broken():
    return 1 / 0
"""


def test_function_export_handles_shadowing_modules_and_reflects_edits(tmp_path):
    (tmp_path / "devices").mkdir()
    files = {
        "net.py": NET_SOURCE,
        "reports.py": "WIDTH = 4",
        "exporters.py": "CLASSES = 2",
        "devices/parts.py": "KERNEL = 3",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    shapes = {"": (2, 3, 8, 8)}
    requests = [ModelRequest(f"{tmp_path}/net.py:{name}", shapes=shapes) for name in ("broken", "make")]
    failure, model = prepare_models(requests, lambda message: None)
    assert str(failure) == "net.py, line 12: ZeroDivisionError: division by zero"
    assert (model.name, model.batch, model.resizable) == ("make", 2, True)
    assert model.counts == Counts(macs=36 * 108 + 8, flops=36 * 108 + 8 + 2 * 144, params=108 + 8 + 10)
    assert b".py" not in model.path.read_bytes()
    assert not list(tmp_path.rglob("__pycache__"))

    # This edit preserves the file size and mtime, so Python's bytecode cache would miss it.
    reports_path = tmp_path / "reports.py"
    py_compile.compile(reports_path)
    original_stat = reports_path.stat()
    reports_path.write_text("WIDTH = 8")
    os.utime(reports_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert prepare_single_model(requests[1].source, shapes=shapes).counts.macs == 2 * model.counts.macs


class GatedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x) * x.sigmoid()


class StatefulModule(nn.Module):
    calls = 0

    def forward(self, x):
        StatefulModule.calls += 1
        return x * StatefulModule.calls


def test_traced_export_is_reproducible_and_has_a_dynamic_batch(tmp_path):
    for name in ("a.onnx", "b.onnx"):
        torch.manual_seed(0)
        export_module(GatedLinear(), {"x": (1, 4)}, tmp_path / name, {"key": "value"})
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    model = onnx.load(tmp_path / "a.onnx")
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert (model.graph.node[0].name, model.ir_version, model.metadata_props[0].value) == ("linear", 8, "value")


class ReusedLayerWithBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16, bias=False)
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("mask", torch.rand(8, 16))

    def forward(self, x):
        return self.layer(self.layer(x).relu()) * self.mask * self.gain


@pytest.mark.usefixtures("in_process")
def test_params_equal_the_pytorch_count_until_the_export_is_edited(tmp_path):
    path = tmp_path / "a.onnx"
    export_module(ReusedLayerWithBuffer(), {"x": (1, 8, 16)}, path, {})
    assert prepare_single_model(path).counts.params == 257
    model = onnx.load(path)
    model.graph.name = "edited"
    onnx.save(model, path)
    assert parameter_record.read_record(path) is None


def test_export_that_differs_from_pytorch_is_not_written(tmp_path):
    with pytest.raises(ExportError, match="differs from PyTorch"):
        export_module(StatefulModule(), {"x": (1, 4)}, tmp_path / "a.onnx", {})
    assert not (tmp_path / "a.onnx").exists()


def test_module_without_example_requires_a_shape():
    with pytest.raises(ModelError, match="--shape x=1x3x224x224"):
        user_models._unpack_result(GatedLinear(), ModelRequest("net.py:make"))


@pytest.mark.usefixtures("in_process")
def test_weights_are_exported_and_cannot_run_code(tmp_path):
    state = networks.build_network(catalog.get_zoo_spec("gapcnn")).state_dict()
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "w.pt")
    model = prepare_single_model("gapcnn", weights=tmp_path / "w.pt")
    initializers = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(model.path).graph.initializer
    }
    assert (initializers["head.linear.weight"] == state["head.linear.weight"].numpy()).all()
    assert model.metadata.trained
    assert "do not fit" in str(prepare_single_model("mobilenet", weights=tmp_path / "w.pt"))

    class FileCreatingPickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(FileCreatingPickle(), tmp_path / "object.pt")
    with pytest.raises(ModelError, match="cannot be loaded safely"):
        prepare_single_model("gapcnn", weights=tmp_path / "object.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [("net.py:mak", "did you mean .*net.py:make"), ("net.py", "needs the function"), ("nte.py:make", "mean .*net.py")],
)
def test_misspelled_function_is_rejected_before_execution(tmp_path, source, message):
    (tmp_path / "net.py").write_text(NET_SOURCE)
    with pytest.raises(ModelError, match=message):
        validate_requests([ModelRequest(f"{tmp_path}/{source}")])


def test_child_crash_or_timeout_raises_export_error(monkeypatch):
    with pytest.raises(ExportError, match="exit code 7"):
        child_process.call_function("os:_exit", 7)
    monkeypatch.setattr(child_process, "TIMEOUT_SECONDS", 0.5)
    with pytest.raises(ExportError, match="did not finish"):
        child_process.call_function("time:sleep", 600)
