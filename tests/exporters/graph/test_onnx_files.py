import csv

import numpy as np
import onnx
import pytest

from exporters.batching import trials
from exporters.errors import ExportError, ModelError
from exporters.graph import graphs
from exporters.model import ModelRequest
from exporters.prepare import validate_requests
from tests.exporters.small_graphs import in_process, prepare_single_model, write_graph  # noqa: F401
from tests.support import get_reference_path

pytestmark = pytest.mark.usefixtures("in_process")

MATMUL_GRAPH = "(float[N,40] x) => (float[] y) {y = MatMul(x, w)}"
REFERENCE_OPTIONS = {
    "silero_vad.onnx": {"shapes": {"input": (1, 576)}, "values": {"sr": "16000"}},
    "ppocrv3_det.onnx": {"shapes": {"": (1, 3, 160, 160)}},
    "magika_int32.onnx": {"values": {"bytes": "0..255"}},
}


def prepare_reference_model(name, **options):
    return prepare_single_model(get_reference_path("onnx") / name, **REFERENCE_OPTIONS.get(name, {}), **options)


def test_reference_models_have_expected_macs_and_batch_sizes():
    rows = list(csv.DictReader(get_reference_path("onnx/cases.csv").read_text().splitlines()))
    models = {row["file"]: prepare_reference_model(row["file"]) for row in rows if row["ort_runs"] == "yes"}
    expected = {row["file"]: int(row["macs"]) for row in rows if row["macs"]} | {"silero_vad.onnx": None}
    assert {name: model.counts.macs for name, model in models.items()} == expected
    batches = {name: model.batch for name, model in models.items() if model.batch != 1}
    assert batches == {"logreg_iris_zipmap.onnx": 3, "magika_int32.onnx": 128}
    with pytest.raises(ModelError, match="names no opset"):
        prepare_reference_model("superres_ir1_unloadable.onnx")


def test_rebatching_of_reference_models_succeeds_or_names_the_failing_node():
    for name in ("mnist_opset7.onnx", "mnist_external/mnist.onnx", "logreg_iris_zipmap.onnx", "dtln_lstm.onnx"):
        model = prepare_reference_model(name, batch=7)
        feed = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in model.inputs}
        assert len(graphs.create_session(model.path).run(None, feed)[0]) == model.batch == 7
    assert [spec.shape for spec in prepare_reference_model("silero_vad.onnx", batch=7).inputs] == [
        (7, 576),
        (2, 7, 128),
        (),
    ]
    assert "Squeeze node 'Squeeze_1'" in str(prepare_reference_model("ppocrv3_det.onnx", batch=7))


def test_constant_reshape_is_rebatched_only_on_request(tmp_path):
    text = "(float[1,2,3] x) => (float[1,4] y) {f = Reshape(x, s) y = MatMul(f, w)}"
    path = write_graph(tmp_path / "m.onnx", text, s=np.array([1, -1]), w=(6, 4))
    original_bytes = path.read_bytes()
    assert (prepare_single_model(path).batch, prepare_single_model(path).path) == (1, path)
    model = prepare_single_model(path, shapes={"x": (5, 2, 3)})
    assert (model.batch, model.counts.macs, path.read_bytes()) == (5, 24, original_bytes)
    x = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
    (batch_output,) = graphs.create_session(model.path).run(None, {"x": x})
    assert np.allclose(batch_output[4:], graphs.create_session(path).run(None, {"x": x[4:]})[0])


@pytest.mark.parametrize("batch", ["1", "N"])
@pytest.mark.parametrize("node", ["Softmax<axis=0>(r)", "ReduceMean(r)", "Gather(r, first)"])
def test_rebatching_fails_when_graph_mixes_or_drops_samples(tmp_path, batch, node):
    text = f"(float[{batch},4] x) => (float[] y) {{r = Relu(x) m = {node} y = Add(m, x)}}"
    error = prepare_single_model(write_graph(tmp_path / "m.onnx", text, first=np.array([0])), batch=8)
    assert isinstance(error, ExportError)
    assert "_1' mixes" in str(error)


def test_sample_mixing_is_detected_with_a_constant_input(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(float[1,4] x) => (float[] y) {m = ReduceMean(x) y = Add(m, x)}")
    assert "mixes" in str(prepare_single_model(path, batch=8, values={"x": "0.5"}))


def test_rebatched_graph_stores_large_weights_externally(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "MAX_INLINE_BYTES", 1000)
    text = "(float[1,80] x) => (float[1,50] y) {f = Reshape(x, s) y = MatMul(f, w)}"
    model = prepare_single_model(write_graph(tmp_path / "m.onnx", text, s=np.array([1, 80]), w=(80, 50)), batch=2)
    assert [file.path.stat().st_size for key, file in model.files.items() if key != model.entry] == [16_000]
    assert graphs.create_session(model.path).run(None, {"x": np.ones((2, 80), np.float32)})[0].shape == (2, 50)


def test_non_batch_first_axis_gives_batch_size_one(tmp_path):
    body = "=> (float[] y) {y = Softmax<axis=0>(x)}"
    assert prepare_single_model(write_graph(tmp_path / "static.onnx", f"(float[3,8,8] x) {body}")).batch == 1
    path = write_graph(tmp_path / "dynamic.onnx", f"(float[?,8] x) {body}")
    with pytest.raises(ModelError, match="--shape x=SIZEx8"):
        prepare_single_model(path)
    model = prepare_single_model(path, shapes={"x": (50, 8)})
    assert (model.batch, model.inputs[0].shape, model.inputs[0].batch_axis) == (1, (50, 8), None)


def test_dynamic_batch_with_constant_reshape_defaults_to_one(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(float[N,6] x) => (float[] y) {y = Reshape(x, s)}", s=np.array([1, 2, 3]))
    assert (
        prepare_single_model(path).batch,
        prepare_single_model(path).resizable,
        prepare_single_model(path, batch=4).batch,
    ) == (1, False, 4)


def test_batch_axis_of_recurrent_state_is_inferred(tmp_path):
    text = """(float[1,5,4] x, float[1,1,3] h) => (float[] y, float[] last)
        {t = Transpose<perm=[1,0,2]>(x) y, last = RNN<hidden_size=3>(t, w, r, "", "", h)}"""
    model = prepare_single_model(write_graph(tmp_path / "m.onnx", text, w=(1, 3, 4), r=(1, 3, 3)), batch=6)
    assert [spec.shape for spec in model.inputs] == [(6, 5, 4), (1, 6, 3)]


def test_missing_shapes_and_values_are_reported_in_one_error(tmp_path):
    text = "(int64[batch,tokens] ids, float[batch,tokens] mask) => (float[] y) {e = Gather(w, ids) y = Mul(e, mask)}"
    path = write_graph(tmp_path / "m.onnx", text, w=(9,))
    with pytest.raises(ModelError, match=r"--shape ids=1xTOKENS --shape mask=1xTOKENS --input ids=LOW\.\.HIGH"):
        prepare_single_model(path)
    ids, mask = prepare_single_model(path, shapes={"ids": (2, 16)}, values={"ids": "0..8"}).inputs
    assert (ids.shape, ids.low, ids.high, mask.shape) == ((2, 16), 0, 8, (2, 16))
    assert "check --shape and --input" in str(prepare_single_model(path, shapes={"ids": (2, 16)}, values={"ids": "99"}))
    with pytest.raises(ModelError, match=r"cannot hold 0\.5"):
        prepare_single_model(path, shapes={"ids": (2, 16)}, values={"ids": "0.5"})


def test_npy_input_sets_the_shape_and_is_listed_in_model_files(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(float16[N,width] x) => (float16[] y) {y = Relu(x)}")
    np.save(tmp_path / "x.npy", np.arange(10.0).reshape(2, 5))
    model = prepare_single_model(path, values={"": str(tmp_path / "x.npy")})
    assert (model.inputs[0].shape, model.inexact) == ((128, 5), "half-precision")
    assert model.files[model.inputs[0].file].path == tmp_path / "x.npy"


def test_input_name_is_rejected_only_if_no_model_has_it(tmp_path):
    path = str(write_graph(tmp_path / "m.onnx", MATMUL_GRAPH, w=(40, 2)))
    validate_requests([ModelRequest(source, shapes={"x": (1, 40)}) for source in (path, "munet")])
    with pytest.raises(ModelError, match="did you mean 'image'"):
        validate_requests([ModelRequest(source, shapes={"imgae": (1, 40)}) for source in (path, "munet")])
    with pytest.raises(ModelError, match="munet: input 'image' has shape BATCHx3x32x32"):
        validate_requests([ModelRequest("munet", shapes={"image": (1, 3, 64, 64)})])


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda valid_bytes: b"", "is empty"),
        (lambda valid_bytes: b"<!DOCTYPE html>", "is not an ONNX file"),
        (lambda valid_bytes: valid_bytes[: len(valid_bytes) // 2], "truncated"),
        (lambda valid_bytes: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda valid_bytes: b"PK\x03\x04" + valid_bytes, "--weights"),
    ],
)
def test_invalid_onnx_file_is_rejected_with_its_cause(tmp_path, corrupt_bytes, message):
    path = write_graph(tmp_path / "m.onnx", MATMUL_GRAPH, w=(40, 2))
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        validate_requests([ModelRequest(str(path))])


@pytest.mark.parametrize(
    ("text", "versions", "message"),
    [
        (MATMUL_GRAPH, {"opset": 99}, "needs ai.onnx opset 99, newer than onnxruntime"),
        (MATMUL_GRAPH, {"ir": 99}, "needs IR version 99"),
        ("(float[1] x) => (float[] y) {y = acme.Warp(x)}", {}, "custom operator 'acme:Warp'"),
        ("(seq(float[1]) x) => (int64 y) {y = SequenceLength(x)}", {}, "of type sequence"),
    ],
)
def test_unsupported_feature_is_named_in_the_error(tmp_path, text, versions, message):
    with pytest.raises(ModelError, match=message):
        validate_requests([ModelRequest(str(write_graph(tmp_path / "m.onnx", text, **versions, w=(40, 2))))])


@pytest.fixture
def external_model_path(tmp_path):
    (tmp_path / "model").mkdir()
    path = write_graph(tmp_path / "model" / "model.onnx", MATMUL_GRAPH, w=(40, 50))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    return path


def test_external_weights_are_listed_hashed_and_validated(external_model_path):
    model = prepare_single_model(external_model_path.parent)
    assert (model.name, sorted(model.files), model.counts.params) == ("model", ["model.onnx", "w.bin"], 2000)
    weights = external_model_path.with_name("w.bin")
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])
    assert prepare_single_model(external_model_path).sha256 != model.sha256
    weights.write_bytes(bytes(10))
    with pytest.raises(ModelError, match="truncated"):
        prepare_single_model(external_model_path)
    weights.unlink()
    with pytest.raises(ModelError, match="is missing"):
        prepare_single_model(external_model_path)


@pytest.mark.parametrize("location", ["../w.bin", "ABSOLUTE", "link.bin"])
def test_weights_outside_the_model_directory_are_rejected(external_model_path, tmp_path, location):
    outside_path = external_model_path.with_name("w.bin").rename(tmp_path / "w.bin")
    external_model_path.with_name("link.bin").symlink_to(outside_path)
    model = onnx.load(external_model_path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.replace("ABSOLUTE", str(outside_path))
    external_model_path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's directory"):
        prepare_single_model(external_model_path)
