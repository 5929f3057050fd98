"""End-to-end tests of `bench check`. The models differ so much that no verdict depends on the machine's speed."""

import json
import re
import shlex
import shutil
from xml.etree import ElementTree

import onnx
import pytest
import yaml

from tests import device_fixtures, onnx_models
from tests.support import ROOT, run_bench

LENIENT_OPTIONS = ("--batch", "4", "--threads", "1", "--threshold", "60%")


def run_check(directory, *args, code=0, env=None):
    return json.loads(run_bench("check", *args, "--format", "json", cwd=directory, code=code, env=env).stdout)


@pytest.fixture
def directory(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx", 8)
    onnx_models.create_conv_chain(tmp_path / "twin.onnx", 8, seed=1)
    onnx_models.create_conv_chain(tmp_path / "deep.onnx", 40)
    return tmp_path


def test_slower_model_is_regression_in_every_output_format(directory):
    files = ("--out", "v.xml", "--out", "v.json", "--out", "v.md")
    env = {"GITHUB_STEP_SUMMARY": str(directory / "summary")}
    result = run_bench("check", "net.onnx", "deep.onnx", *LENIENT_OPTIONS, *files, cwd=directory, code=1, env=env)
    (verdict,) = json.loads((directory / "v.json").read_text())
    assert 0 < verdict["change_low"] < verdict["change"] < verdict["change_high"]
    assert verdict["new"]["flops"] == 5 * verdict["old"]["flops"]
    assert "REGRESSION" in result.stdout and "+400.0%" in result.stdout
    assert (directory / "v.md").read_text() in (directory / "summary").read_text()
    assert ElementTree.parse(directory / "v.xml").find(".//failure").get("type") == "regression"


def test_different_weights_pass_and_identical_file_is_unchanged(directory):
    (verdict,) = run_check(directory, "net.onnx", "twin.onnx", *LENIENT_OPTIONS)
    assert verdict["verdict"] == "pass" and verdict["pairs"] >= 3
    shutil.copy(directory / "net.onnx", directory / "copy.onnx")
    (verdict,) = run_check(directory, "net.onnx", "copy.onnx", *LENIENT_OPTIONS)
    assert (verdict["verdict"], verdict["pairs"], verdict["change"]) == ("unchanged", 0, None)


def test_static_batch_size_applies_to_both_models(directory):
    static_model = onnx.load(directory / "net.onnx")
    for tensor in (*static_model.graph.input, *static_model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(static_model, directory / "net.onnx")
    run_bench("baseline", "net.onnx", "--threads", "1", cwd=directory)
    for old in ("net.onnx", "baseline"):
        (verdict,) = run_check(directory, old, "deep.onnx", "--threads", "1", "--threshold", "60%", code=1)
        assert verdict["old"]["batch"] == verdict["new"]["batch"] == 1


def test_check_is_inconclusive_when_max_time_expires(directory):
    (verdict,) = run_check(directory, "net.onnx", "twin.onnx", *LENIENT_OPTIONS, "--max-time", "0.01", code=4)
    assert "--max-time" in verdict["reasons"][0]


def test_memory_growth_is_a_regression(directory):
    onnx_models.create_high_memory_model(directory / "small.onnx", 1)
    onnx_models.create_high_memory_model(directory / "large.onnx", 5)
    (verdict,) = run_check(
        directory,
        "small.onnx",
        "large.onnx",
        "--batch",
        "4",
        "--threads",
        "1",
        "--threshold",
        "9000%",
        "--max-time",
        "1",
        code=1,
    )
    assert [reason.split()[:2] for reason in verdict["reasons"]] == [["memory", "grew"]]


def test_unchanged_model_fails_on_exceeded_budget_or_unavailable_device(directory):
    (directory / "suite.yaml").write_text(
        "models:\n  net: {source: net.onnx, budgets: {pc: {ms_per_image: 0.000001}}}\n"
    )
    run_bench("baseline", "--suite", "suite.yaml", "--batch", "4", cwd=directory)
    assert "over the budget" in run_check(directory, "baseline", code=1)[0]["reasons"][0]
    device_fixtures.write_inventory(directory, gone={"python": "/nonexistent/python"})
    assert run_check(directory, "baseline", "--device", "gone", code=3)[0]["verdict"] == "failed"
    (directory / "suite.yaml").write_text("models:\n  net: {source: net.onnx, budgets: {goen: {memory_mb: 1}}}\n")
    assert "did you mean gone" in run_bench("check", "baseline", cwd=directory, code=2).stderr


def test_check_fails_when_baseline_or_model_is_missing(directory):
    assert "no baseline" in run_bench("check", "baseline", cwd=directory, code=2).stderr
    (directory / "suite.yaml").write_text("models: {net: net.onnx, twin: twin.onnx}\n")
    run_bench("baseline", "--suite", "suite.yaml", "--batch", "4", cwd=directory)
    (directory / "suite.yaml").write_text("models: {net: net.onnx, deep: deep.onnx}\n")
    net, twin, deep = run_check(directory, "baseline", code=3)
    assert net["verdict"] == "unchanged"
    assert "missing from the current models" in twin["reasons"][0] and "no baseline" in deep["reasons"][0]


def test_baseline_has_relative_paths_and_is_protected_from_modification(directory):
    run_bench("baseline", directory / "net.onnx", "twin.onnx", "--batch", "4", cwd=directory)
    assert str(directory) not in (directory / "baseline/baseline.json").read_text()
    assert "--force" in run_bench("baseline", "deep.onnx", cwd=directory, code=2).stderr
    (directory / "twin.onnx").unlink()
    assert [verdict["verdict"] for verdict in run_check(directory, "baseline", code=3)] == ["unchanged", "failed"]
    shutil.copy(directory / "deep.onnx", next((directory / "baseline").rglob("*.onnx")))
    assert "has changed since it was stored" in run_bench("check", "baseline", cwd=directory, code=2).stderr


@pytest.mark.parametrize("new", ["net.onnx", "twin.onnx"])
def test_under_voltage_is_inconclusive_and_constant_soft_limit_passes(directory, new):
    board = device_fixtures.FakeBoard(directory)
    board.set_readings(throttled=["50005"])
    (verdict,) = run_check(directory, "net.onnx", new, *LENIENT_OPTIONS, "--max-time", "1", code=4, env=board.env)
    assert "under-voltage" in verdict["reasons"][0]
    board.set_readings(throttled=["80008"], mhz=[1200])
    assert run_check(directory, "net.onnx", new, *LENIENT_OPTIONS, env=board.env)[0]["verdict"] in ("pass", "unchanged")


@device_fixtures.requires_downloads
def test_runtime_version_change_is_timed_in_pairs(directory):
    run_bench(
        "baseline", "net.onnx", "--batch", "4", "--threads", "1", "--runtime", "onnxruntime==1.22.1", cwd=directory
    )
    (verdict,) = run_check(directory, "baseline", "--threshold", "900%")
    assert verdict["old"]["runtime"] == "onnxruntime 1.22.1" != verdict["new"]["runtime"]
    assert verdict["pairs"] >= 3


def test_results_files_are_compared_only_with_equal_settings(directory):
    run_bench("run", "net.onnx", *device_fixtures.FAST_RUN_OPTIONS, "--out", "old.json", cwd=directory)
    results = json.loads((directory / "old.json").read_text())

    def write_results(name, ms_per_image, **changes):
        row = results["rows"][0] | {
            "ms_per_image": ms_per_image,
            "ms_low": ms_per_image * 0.98,
            "ms_high": ms_per_image * 1.02,
        }
        (directory / name).write_text(json.dumps(results | {"rows": [row | changes]}))
        return name

    write_results("old.json", 1.0)
    (verdict,) = run_check(directory, "old.json", write_results("new.json", 1.1))
    assert (verdict["verdict"], verdict["threshold"]) == ("pass", 25)
    run_check(directory, "old.json", write_results("new.json", 1.3), code=1)
    run_check(directory, "old.json", write_results("new.json", 1.0, spoiled=["under-voltage"]), code=4)
    run_check(directory, "old.json", write_results("new.json", 1.0, model="other"), code=3)
    for key, value in (("batch", 8), ("threads", 77), ("device", "pi3")):
        result = run_bench("check", "old.json", write_results("new.json", 1.0, **{key: value}), cwd=directory, code=2)
        assert f"{key} is " in result.stderr and f"but {value} in new.json" in result.stderr


MODEL_TEMPLATE = """
import torch
def build():
    layers = [torch.nn.Conv2d(3, {0}, 3), torch.nn.ReLU(), torch.nn.Conv2d({0}, {0}, 3), torch.nn.AdaptiveAvgPool2d(1)]
    return torch.nn.Sequential(*layers), torch.rand(1, 3, 16, 16)
"""


@pytest.mark.slow
def test_documented_workflow_detects_wider_model(tmp_path, server):
    page = (ROOT / "docs/gate.md").read_text()
    suite, workflow = (
        next(block for block in re.findall(r"```yaml\n(.*?)```", page, re.S) if key in block)
        for key in ("models:", "jobs:")
    )
    lines = [
        line for step in yaml.safe_load(workflow)["jobs"]["speed"]["steps"] for line in step.get("run", "").splitlines()
    ]
    baseline_command, check_command = (
        shlex.split(next(line for line in lines if line.startswith(f"bench {name}"))) for name in ("baseline", "check")
    )
    (tmp_path / "models.yaml").write_text(suite)
    device_fixtures.write_inventory(tmp_path, pi3=device_fixtures.create_ssh_entry(server))
    (tmp_path / "model.py").write_text(MODEL_TEMPLATE.format(16))
    run_bench(*baseline_command[1:], cwd=tmp_path)
    assert "unchanged" in run_bench(*check_command[1:], cwd=tmp_path).stdout
    (tmp_path / "model.py").write_text(MODEL_TEMPLATE.format(96))
    assert "REGRESSION" in run_bench(*check_command[1:], cwd=tmp_path, code=1).stdout
