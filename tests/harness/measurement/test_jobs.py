import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from devices.errors import DeviceError
from devices.inventory import Device
from devices.runtimes.catalog import RuntimeSpec
from exporters.model import ModelRequest
from harness.cases import selection, tuned_directory
from harness.errors import UsageError
from harness.measurement import memory
from harness.measurement.device_pool import run_on_device
from harness.measurement.jobs import JobFactory
from tests import device_fixtures, onnx_models
from tests.exporters.small_graphs import write_graph


def create_case(path):
    return selection.build_case(ModelRequest(str(path)), device_fixtures.create_context(), None, None, RuntimeSpec())


def probe_case(case, **device_options):
    """Return the memory probe of `case` on the local device. Raises DeviceError if its worker fails."""

    def probe_job(lease):
        probe, _ = memory.probe_memory(lease.session, JobFactory(lease).create_job(case))
        return probe

    return run_on_device(Device("pc", **device_options), device_fixtures.create_context(), probe_job)


def copy_tuned_directory(tmp_path, **overrides):
    directory = shutil.copytree(Path(__file__).parents[1] / "stored/version-1/tuned", tmp_path / "tuned")
    settings_path = directory / "settings.json"
    settings_path.write_text(json.dumps(json.loads(settings_path.read_text()) | overrides))
    return directory


def test_tuned_directory_runs_without_executing_run_py(tmp_path):
    directory = copy_tuned_directory(tmp_path)
    (directory / "run.py").write_text("raise RuntimeError('run.py was executed')")
    assert probe_case(create_case(directory)).peak_mb > 0


@pytest.mark.parametrize(
    "overrides", [{"custom_ops": "x.so"}, {"threads": "2"}, {"streams": 0}, {"tile": 10**8}, {"input_axes": {"x": -1}}]
)
def test_invalid_settings_are_refused(tmp_path, overrides):
    with pytest.raises(UsageError, match=rf"settings\.json.*{next(iter(overrides))}"):
        tuned_directory.resolve_request(ModelRequest(str(copy_tuned_directory(tmp_path, **overrides))))


def test_thread_limit_applies_to_every_source(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    case = create_case(tmp_path / "net.onnx")
    with pytest.raises(UsageError, match=r"16 per core.*--threads"):
        probe_case(dataclasses.replace(case, threads=10**5))
    with pytest.raises(UsageError, match=r"16 per core.*inventory"):
        probe_case(case, threads=10**5)
    with pytest.raises(UsageError, match=r"16 per core.*settings\.json"):
        probe_case(create_case(copy_tuned_directory(tmp_path, streams=10**5)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/self/smaps")
def test_memory_includes_unread_external_weights(tmp_path):
    graph = helper.make_graph(
        [
            helper.make_node("ArgMax", ["x"], ["index"], axis=1, keepdims=0),
            helper.make_node("Gather", ["w", "index"], ["y"]),
        ],
        "embedding",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 256])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 100])],
        [numpy_helper.from_array(np.ones((150_000, 100), np.float32), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="weights.bin")
    assert 60 <= probe_case(create_case(tmp_path / "net.onnx")).memory_mb < 100


@pytest.mark.parametrize(("precision", "capability"), [("f32", "FP32"), ("f16", "FP16")])
def test_openvino_row_fails_unless_processor_supports_precision(tmp_path, monkeypatch, precision, capability):
    for name in ("openvino.tools.ovc", "openvino_telemetry"):  # None blocks the import, and so the telemetry
        monkeypatch.setitem(sys.modules, name, None)
    capabilities = pytest.importorskip("openvino").Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    case = dataclasses.replace(create_case(tmp_path / "net.onnx"), runtime=RuntimeSpec("openvino", precision=precision))
    if capability in capabilities:
        assert probe_case(case).peak_mb > 0
    else:
        with pytest.raises(DeviceError, match=f"does not support {precision}"):
            probe_case(case)


@pytest.mark.parametrize("batch_dimension", ["N", "1"])
def test_missing_kernel_is_named_at_batch_1(tmp_path, batch_dimension):
    graph = f"(double[{batch_dimension},1,4] x) => (double[] y) {{y = Conv(x, w)}}"
    request = ModelRequest(str(write_graph(tmp_path / "m.onnx", graph, w=np.ones((1, 1, 1)))))
    case = selection.build_case(request, device_fixtures.create_context(), 1, None, RuntimeSpec())
    with pytest.raises(DeviceError, match="no CPU kernel for Conv"):
        probe_case(case)
