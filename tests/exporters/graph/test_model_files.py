import subprocess

import numpy as np
import onnx
import pytest

from exporters.errors import ModelError
from exporters.model import ModelRequest
from exporters.prepare import prepare_models
from harness.cli import options
from harness.errors import UsageError
from tests.exporters.small_graphs import in_process, prepare_single_model, write_graph  # noqa: F401

MATMUL = "(float[N,40] x) => (float[] y) {y = MatMul(x, w)}"


def test_directory_of_models_is_prepared_in_shared_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_BENCH_CACHE", str(tmp_path / "cache"))
    for width in range(1, 7):
        write_graph(tmp_path / f"{width}.onnx", MATMUL, w=(40, width))
    processes, start_process = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(start_process(*a, **k)) or processes[-1])
    requests = [entry.request for entry in options.load_entries([str(tmp_path)], None)]
    assert [model.counts.macs for model in prepare_models(requests, print)] == [40, 80, 120, 160, 200, 240]
    assert 1 <= len(processes) <= 3 and all(process.returncode is not None for process in processes)
    with pytest.raises(UsageError, match="contains 6 models"):
        options.load_request(str(tmp_path), None, None, None, None)


@pytest.mark.usefixtures("in_process")
def test_only_links_to_the_blobs_of_a_hugging_face_repository_are_followed(tmp_path):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    model = onnx.load(write_graph(tmp_path / "m.onnx", MATMUL, w=(40, 50)))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    for index, name in enumerate(("m.onnx", "weights")):
        (snapshot / name).symlink_to((tmp_path / name).rename(blobs / str(index)))
    assert prepare_single_model(snapshot / "m.onnx").counts.macs == 2000
    (blobs / "1").symlink_to((blobs / "1").rename(tmp_path / "outside"))
    with pytest.raises(ModelError, match="outside the model's directory"):
        prepare_single_model(snapshot / "m.onnx")


@pytest.mark.usefixtures("in_process")
def test_empty_state_is_accepted_but_not_an_empty_batch(tmp_path):
    text = "(float[N,length,4] past, float[N,1,4] x) => (float[] y) {k = Concat<axis=1>(past, x) y = MatMul(k, w)}"
    path = write_graph(tmp_path / "m.onnx", text, w=(4, 4))
    assert prepare_single_model(path, shapes={"past": (1, 0, 4)}).counts.macs == 16
    with pytest.raises(ModelError, match="must not be 0"):
        prepare_single_model(path, shapes={"past": (0, 1, 4)})


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("mixes_samples", [False, True])
def test_dynamic_quantization_does_not_count_as_mixing_samples(tmp_path, mixes_samples):
    text = f"""(float[N,40] x) => (float[] y) {{
        q, scale, zero = DynamicQuantizeLinear(x) d = DequantizeLinear(q, scale, zero) e = Mul(d, gain) s = Sin(e)
        y = Softmax<axis={0 if mixes_samples else 1}>(s)}}"""
    path = write_graph(tmp_path / "m.onnx", text, gain=np.array(500, np.float32))
    (result,) = prepare_models([ModelRequest(str(path), batch=4)], print)
    assert "cannot change the batch size" in str(result) if mixes_samples else result.batch == 4


@pytest.mark.usefixtures("in_process")
def test_missing_kernel_is_named(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(double[N,1,4] x) => (double[] y) {y = Conv(x, w)}", w=np.ones((1, 1, 1)))
    assert "no CPU kernel for Conv" in str(prepare_single_model(path))


@pytest.mark.usefixtures("in_process")
def test_shape_that_empties_every_input_is_refused(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(float[N,length] x) => (float[] y) {y = Relu(x)}")
    with pytest.raises(ModelError, match="every input empty"):
        prepare_single_model(path, shapes={"x": (1, 0)})
