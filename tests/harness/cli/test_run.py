import csv
import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest

from tests import device_fixtures, onnx_models
from tests.support import get_reference_path, run_bench

REQUIRED_KEYS = (
    "model device runtime variant batch threads status message warnings macs flops params ms_per_image ms_low ms_high"
)


@pytest.mark.slow
def test_run_defaults_to_table14_and_cached_run_does_not_import_torch(tmp_path):
    table = run_bench("run", "--max-time", "1", cwd=tmp_path).stdout
    assert all(text in table for text in ("Widening factor", "kFLOPs", "IoTNet-3-5", "499.8", "batch 128", "Untrained"))
    rows = device_fixtures.read_report_rows(tmp_path)
    assert [row["status"] for row in rows] == ["ok"] * 5
    assert {*REQUIRED_KEYS.split(), "memory_mb", "accuracy"} <= set(rows[0])
    profiled_process = run_bench(
        "run", "iotnet-3-2-k0.18-gtsrb", "--max-time", "0.1", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert re.search(r"\| +numpy$", profiled_process.stderr, re.M) and not re.search(
        r"\| +torch$", profiled_process.stderr, re.M
    )


def test_run_reports_median_call_time_divided_by_batch_size(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    run_bench("run", "net.onnx", "--batch", "2,16", "--threads", "1", "--out", "r.json", cwd=tmp_path)
    rows = device_fixtures.read_saved_rows(tmp_path / "r.json")
    assert [(row["batch"], row["threads"]) for row in rows] == [(2, 1), (16, 1)]
    for row in rows:
        call_seconds = [
            sample
            for process in row["processes"]
            for time_slice in process["slices"]
            if not time_slice["dropped"]
            for sample in time_slice["samples"]
        ]
        assert min(call_seconds) <= row["ms_per_image"] * row["batch"] / 1000 <= max(call_seconds)
        assert row["ms_low"] < row["ms_per_image"] < row["ms_high"] and len(row["processes"]) >= 3
        assert row["stopped"] in ("precise", "time limit") and row["peak_gmacs"] > 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["mobilnet"], "mobilenet"),
        (["--device", "cp"], "pc"),
        (["--suite", "tabel14"], "table14"),
        (["--runtime", "onnxrutime"], "onnxruntime"),
        (["--batch", "0"], "from 1 to"),
        (["--threads", "two"], "whole numbers"),
        (["--max-time", "-1"], "above 0"),
        (["--out", "existing.json"], "--resume"),
    ],
)
def test_run_rejects_invalid_argument_before_any_work(tmp_path, arguments, expected_message):
    (tmp_path / "existing.json").write_text("mine")
    process = run_bench("run", *arguments, cwd=tmp_path, code=2, env={"EDGE_BENCH_CACHE": str(tmp_path / "cache")})
    assert expected_message in process.stderr and len(process.stderr.splitlines()) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "existing.json"]
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["running"]  # only the command's own lock


def test_run_continues_after_failed_model_or_device(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    (tmp_path / "broken.py").write_text("def build():\n    raise RuntimeError('build failed')\n")
    device_fixtures.write_inventory(
        tmp_path, gone={"python": "/nonexistent/python"}, gpu={"providers": ["CUDAExecutionProvider"]}
    )
    run_bench(
        "run",
        "broken.py:build",
        "net.onnx",
        "--device",
        "pc,gone,gpu",
        *device_fixtures.FAST_RUN_OPTIONS,
        cwd=tmp_path,
        code=3,
    )
    row_by_key = {(row["model"], row["device"]): row for row in device_fixtures.read_report_rows(tmp_path)}
    assert row_by_key["net", "pc"]["status"] == "ok"
    assert "build failed" in row_by_key["broken.py:build", "pc"]["message"]
    assert "/nonexistent/python" in row_by_key["net", "gone"]["message"]
    assert "has no CUDAExecutionProvider" in row_by_key["net", "gpu"]["message"]


def test_run_fails_row_with_wrong_output_above_batch_1(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import onnxruntime as o\nrun = o.InferenceSession.run\n"
        "o.InferenceSession.run = lambda *a: [y[::-1] for y in run(*a)]\n"
    )
    device_fixtures.write_inventory(
        tmp_path,
        odd={
            "python": device_fixtures.write_script(tmp_path / "python", f'PYTHONPATH=site exec {sys.executable} "$@"')
        },
    )
    run_bench("run", "net.onnx", "--device", "odd", "--batch", "1,4", "--max-time", "0.1", cwd=tmp_path, code=3)
    single, batched = device_fixtures.read_report_rows(tmp_path)
    assert single["status"] == "ok" and "wrong output" in batched["message"] and batched["ms_per_image"] is None


def test_telemetry_is_disabled_in_every_process_that_imports_onnxruntime(tmp_path, server):
    """The audit hook blocks the import if telemetry is enabled, so a test failure sends no data."""
    onnx_models.create_conv_chain(tmp_path / "net.onnx", seed=14)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os, sys\n"
        "def hook(event, args):\n"
        "    if event == 'import' and args[0] == 'onnxruntime':\n"
        "        value = os.environ.get('ORT_DISABLE_TELEMETRY')\n"
        f"        print(value, file=open({str(tmp_path / 'seen')!r}, 'a'))\n"
        "        assert value == '1'\n"
        "sys.addaudithook(hook)\n"
    )
    python = device_fixtures.write_script(tmp_path / "python", f'PYTHONPATH={tmp_path}/site exec {sys.executable} "$@"')
    device_fixtures.write_inventory(tmp_path, box=server.create_entry(python=python))
    env = {"ORT_DISABLE_TELEMETRY": "0", "PYTHONPATH": str(tmp_path / "site")}
    for may_fork in "01":
        arguments = ("--device", "pc,box", *device_fixtures.FAST_RUN_OPTIONS)
        run_bench("run", "net.onnx", *arguments, cwd=tmp_path, env=env | {"EDGE_BENCH_FORK": may_fork})
    telemetry_values = (tmp_path / "seen").read_text().split()
    assert set(telemetry_values) == {"1"} and len(telemetry_values) > 10


def test_run_ignores_shadowing_modules_in_working_directory(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx", seed=15)
    for name in ("reports", "devices", "harness", "json", "numpy", "queue"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')\n")
    script = os.path.join(os.path.dirname(sys.executable), "bench")
    process = subprocess.run(
        [script, "run", "net.onnx", *device_fixtures.FAST_RUN_OPTIONS], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino")
@pytest.mark.slow
def test_run_compares_three_runtimes(tmp_path):
    env = {"HOME": str(tmp_path)}
    run_bench(
        "run",
        "gapcnn",
        "--runtime",
        "onnxruntime,torch,openvino",
        *device_fixtures.FAST_RUN_OPTIONS,
        cwd=tmp_path,
        env=env,
    )
    rows = device_fixtures.read_report_rows(tmp_path)
    assert [row["runtime"] for row in rows] == ["onnxruntime", "torch", "openvino"]
    assert len({row["comparison"] for row in rows}) == 1
    assert not any("differs" in warning for row in rows for warning in row["warnings"])
    assert not (tmp_path / "intel").exists()  # where OpenVINO's telemetry keeps its id


@pytest.mark.slow
def test_run_counts_reference_models_locally_and_over_ssh(tmp_path, server):
    directory = get_reference_path("onnx")
    cases = [row for row in csv.DictReader((directory / "cases.csv").open()) if row["ort_runs"] == "yes"]
    options = {
        "silero_vad.onnx": {"shape": {"input": "1x576", "state": "2x1x128"}, "input": {"sr": 16000}},
        "ppocrv3_det.onnx": {"shape": {"x": "1x3x160x160"}},
        "magika_int32.onnx": {"shape": {"bytes": "1x2048"}, "input": {"bytes": "0..255"}},
    }
    models = {row["file"]: {"source": str(directory / row["file"]), **options.get(row["file"], {})} for row in cases}
    (tmp_path / "suite.yaml").write_text(json.dumps({"models": models}))
    device_fixtures.write_inventory(tmp_path, box=device_fixtures.create_ssh_entry(server))
    run_bench("run", "--suite", "suite.yaml", "--device", "pc,box", "--threads", "1", "--max-time", "0.1", cwd=tmp_path)
    macs = {row["file"]: None if "silero" in row["file"] else int(row["macs"]) for row in cases}
    rows = device_fixtures.read_report_rows(tmp_path)
    for device in ("pc", "box"):
        assert {row["model"]: row["macs"] for row in rows if row["device"] == device} == macs
    assert len(macs) == 11 and {row["batch"] for row in rows} == {1, 3}
