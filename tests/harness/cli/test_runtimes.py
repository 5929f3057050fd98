"""ncnn and LiteRT: conversions, native files and `--runtime all`."""

import csv
import json
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from devices.agent.messages import InputSpec, ModelSpec, RuntimeTensor
from devices.agent.mobile_backends import _create_run_function
from devices.agent.tensors import pack_output
from devices.errors import WorkerError
from exporters.errors import ExportError, ModelError
from exporters.model import ModelRequest
from exporters.prepare import prepare_models
from exporters.variants import conversion
from harness.measurement import output_check
from tests import device_fixtures, onnx_models
from tests.support import get_reference_path, run_bench

SHORT_RUN = ("--max-time", "0.1", "--threads", "1", "--out", "r.json", "--force")
PARAM_TEXT = "7767517\n2 2\nInput data 0 1 data 0=4 1=5 2=3\nReLU relu 1 1 data out\n"


def run_and_read_rows(directory, *arguments, code=0):
    process = run_bench("run", *arguments, *SHORT_RUN, cwd=directory, code=code)
    return device_fixtures.read_saved_rows(directory / "r.json"), process


def prepare_model(path, **options):
    (model,) = prepare_models([ModelRequest(str(path), **options)], lambda text: None)
    return model


@pytest.mark.slow
@device_fixtures.requires_downloads
def test_zoo_model_runs_on_ncnn_and_litert_with_original_counts_and_exports_the_timed_files(tmp_path):
    # onnx2tf gives wrong outputs for gapcnn unless its BatchNormalization nodes are replaced.
    rows, process = run_and_read_rows(tmp_path, "gapcnn", "--runtime", "onnxruntime,ncnn,litert", "--batch", "3")
    assert [(row["runtime"], row["status"]) for row in rows] == [
        (name, "ok") for name in ("onnxruntime", "ncnn", "litert")
    ]
    assert len({row["flops"] for row in rows}) == 1
    assert [row["settings"] for row in rows] == [{}, {"per_image": True}, {}]
    assert "image by image" in process.stdout
    for row, name in zip(rows[1:], ("g.param", "g.tflite"), strict=True):
        run_bench(
            "export",
            "gapcnn",
            "--runtime",
            row["runtime"],
            "--batch",
            "3",
            "--out",
            f"{row['runtime']}/{name}",
            cwd=tmp_path,
        )
        size_mb = sum(path.stat().st_size for path in (tmp_path / row["runtime"]).iterdir()) / 1e6
        assert size_mb == pytest.approx(row["file_mb"], abs=1e-3)
    (row,), _ = run_and_read_rows(tmp_path, "ncnn", "--shape", "1x3x32x32")
    assert (row["runtime"], row["status"], row["flops"]) == ("ncnn", "ok", None)


@pytest.mark.slow
@device_fixtures.requires_downloads
def test_unconvertible_model_fails_only_an_explicit_runtime(tmp_path):
    onnx_models.save_model(tmp_path / "det.onnx", [helper.make_node("Det", ["x"], ["y"])], [1, 3, 3], output_shape=[1])
    rows, _ = run_and_read_rows(tmp_path, "det.onnx", "--runtime", "all")
    row_by_runtime = {row["runtime"]: row for row in rows}
    assert row_by_runtime["onnxruntime"]["status"] == "ok"
    assert "pnnx" in row_by_runtime["ncnn"]["message"] and row_by_runtime["ncnn"]["optional"]
    run_and_read_rows(tmp_path, "det.onnx", "--runtime", "onnxruntime,ncnn", code=3)


@pytest.mark.slow
@device_fixtures.requires_downloads
def test_native_files_run_locally_and_over_ssh_with_reference_counts(tmp_path, server):
    directory = get_reference_path("native")
    expected_macs = {
        row["file"]: int(row["macs"]) for row in csv.DictReader((directory / "cases.csv").read_text().splitlines())
    }
    paths = sorted(directory.glob("*.tflite"))
    device_fixtures.write_inventory(
        tmp_path, box=server.create_entry(python=sys.executable, workdir=str(tmp_path / "work"))
    )
    rows, _ = run_and_read_rows(tmp_path, *paths, "--device", "pc,box")
    assert [row["macs"] for row in rows] == [expected_macs[path.name] for path in paths for _ in range(2)]
    assert [row["runtime"] for row in rows] == ["litert", "litert", "litert:int8", "litert:int8"]
    rows, _ = run_and_read_rows(
        tmp_path, directory / "FastestDet.param", "--shape", "1x3x352x352", "--device", "pc,box"
    )
    assert [(row["runtime"], row["status"]) for row in rows] == [("ncnn", "ok")] * 2

    (tmp_path / "short.tflite").write_bytes(paths[0].read_bytes()[:100_000])
    assert "truncated" in run_bench("run", "short.tflite", cwd=tmp_path, code=2).stderr
    shutil.copy(directory / "FastestDet.param", tmp_path / "short.param")
    (tmp_path / "short.bin").write_bytes((directory / "FastestDet.bin").read_bytes()[:100_000])
    (row,), _ = run_and_read_rows(tmp_path, "short.param", "--shape", "1x3x352x352", code=3)
    assert "truncated" in row["message"]


@pytest.mark.slow
@device_fixtures.requires_downloads
def test_native_file_works_in_baseline_and_check(tmp_path):
    (tmp_path / "net.param").write_text(PARAM_TEXT)
    (tmp_path / "net.bin").write_bytes(b"")
    for _ in range(2):
        run_bench(
            "baseline",
            "net.param",
            onnx_models.create_conv_chain(tmp_path / "other.onnx").name,
            "--force",
            cwd=tmp_path,
        )
    assert json.loads((tmp_path / "baseline/baseline.json").read_text())["runtime"]["name"] == "onnxruntime"
    assert "unchanged" in run_bench("check", "baseline", cwd=tmp_path).stdout
    (tmp_path / "net.param").write_text(
        PARAM_TEXT.replace("ReLU relu 1 1 data out", "Interp up 1 1 data out 0=2 1=99.0 2=99.0")
    )
    assert "slower" in run_bench("check", "baseline", cwd=tmp_path, code=1).stdout


def test_ort_file_runs_on_onnxruntime(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "net.ort")
    onnxruntime.InferenceSession(
        onnx.load(onnx_models.create_conv_chain(tmp_path / "net.onnx")).SerializeToString(), options
    )
    (row,), _ = run_and_read_rows(tmp_path, "net.ort", "--batch", "2", "--runtime", "ncnn")
    assert (row["runtime"], row["status"], row["batch"]) == ("onnxruntime", "ok", 2)
    assert "not an ONNX model" in run_bench("profile", "net.ort", cwd=tmp_path, code=2).stderr
    (tmp_path / "short.ort").write_bytes((tmp_path / "net.ort").read_bytes()[:500])
    with pytest.raises(ModelError, match="truncated"):
        prepare_model(tmp_path / "short.ort")


@pytest.mark.parametrize("text", [PARAM_TEXT, PARAM_TEXT.replace("\n", "\r\n") + "\r\n"], ids=["LF", "CRLF"])
def test_param_file_gives_its_input_shape(tmp_path, text):
    (tmp_path / "net.param").write_bytes(text.encode())
    (tmp_path / "net.bin").write_bytes(b"")
    for source in (tmp_path / "net.param", tmp_path):
        assert [(tensor.name, tensor.shape) for tensor in prepare_model(source, batch=2).inputs] == [
            ("data", (2, 3, 5, 4))
        ]


@pytest.mark.parametrize(
    ("text", "has_weights", "expected_message"),
    [
        (PARAM_TEXT, False, "put net.bin beside it"),
        (PARAM_TEXT[:45], True, "truncated"),
        ("not a model", True, "not an ncnn text model"),
        (PARAM_TEXT.replace(" 0=4 1=5 2=3", ""), True, "--shape data=SHAPE"),
    ],
)
def test_invalid_param_file_is_refused(tmp_path, text, has_weights, expected_message):
    (tmp_path / "net.param").write_text(text)
    if has_weights:
        (tmp_path / "net.bin").write_bytes(b"")
    with pytest.raises(ModelError, match=expected_message):
        prepare_model(tmp_path / "net.param")


def test_layout_is_converted_once_and_outputs_return_to_the_original_layout():
    tensor = InputSpec("x", "float32", (3, 2, 4, 5), 0, 0, 1, None)
    spec = ModelSpec(
        "", [], [tensor], 1, [], "f32", runtime_inputs=[RuntimeTensor("in0", (0, 2, 3, 1), None)], per_image=True
    )
    wrapped_shapes, feeds = [], {"x": np.random.default_rng(0).random(tensor.shape, np.float32)}

    def wrap_input(array):
        wrapped_shapes.append(array.shape)
        return array

    run = _create_run_function(spec, [RuntimeTensor("out0", (0, 3, 1, 2), (1, 2, 4, 5))], wrap_input, list)
    for _ in range(2):
        np.testing.assert_array_equal(run(feeds)[0], feeds["x"])
    assert wrapped_shapes == [(1, 4, 5, 2)] * 3


@pytest.mark.parametrize("inexact_reason", [None, "quantised"])
def test_wrong_conversion_fails_and_names_the_converter(inexact_reason):
    actual, expected = ([pack_output(np.full(4, value, np.float32))] for value in (1, 2))
    with pytest.raises(WorkerError, match="conversion by pnnx"):
        output_check.check_outputs(actual, expected, inexact_reason, converter="pnnx")


def test_missing_python_for_a_converter_says_how_to_install_it():
    with pytest.raises(ExportError, match=r"uv python install 3\.99"):
        conversion._find_python("3.99")
