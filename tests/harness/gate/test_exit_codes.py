"""`bench check` exits 0 only for what it checked, and 1 only for a regression."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from exporters.errors import ModelError
from exporters.model import ModelRequest
from harness import cli
from harness.cases import suites
from harness.cases.suites import Budget, SuiteEntry
from harness.errors import UsageError
from harness.gate import disclosure, entry_selection, results_check
from harness.gate.paths import make_relative
from harness.gate.policy import Policy
from reports.views.verdicts import Verdict
from tests import onnx_models
from tests.support import BENCH, ROOT, run_bench


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx_models.create_conv_chain(tmp_path / "net.onnx")


def write_results(name, *row_changes):
    results = json.loads((ROOT / "tests/harness/stored/version-1/results.json").read_text())
    row = results["rows"][0] | {"ms_per_image": 1, "ms_low": 0.99, "ms_high": 1.01, "spoiled": []}
    Path(name).write_text(json.dumps(results | {"rows": [row | changes for changes in row_changes]}))
    return Path(name)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"status": "failed", "model_hash": "other"}, "failed"),
        ({"status": "failed", "model_hash": None, "batch": None}, "failed"),
        ({"spoiled": ["under-voltage"]}, "inconclusive"),
        (
            {"model_hash": "other", "comparison": "later", "ms_per_image": 2, "ms_low": 1.9, "ms_high": 2.1},
            "regression",
        ),
    ],
)
def test_last_run_of_results_file_determines_verdict(changes, expected):
    new = write_results("new.json", {}, changes | {"date": "2999-01-01"})
    assert [
        verdict.verdict
        for verdict in results_check.check_results_files(write_results("old.json", {}), new, Policy(), {})
    ] == [expected]


def test_different_providers_are_refused():
    old, new = write_results("old.json", {"provider": "CPU"}), write_results("new.json", {"provider": "CUDA"})
    with pytest.raises(UsageError, match=r"provider is CPU in old\.json but CUDA in new\.json"):
        results_check.check_results_files(old, new, Policy(), {})


def test_tightest_budget_applies():
    entry = SuiteEntry(ModelRequest("net"), None, {"*": Budget(1, 500), "pc": Budget(9, 5)})
    limits = Policy(max_mb=50).get_limits("net", entry, "pc", 0.03)
    assert (limits.ms_per_image, limits.memory_mb) == (1, 5)


def test_verdict_names_unchecked_budgets_and_looser_limits():
    verdict = Verdict(model="net", device="pc", verdict="pass", threshold=9)
    old = SuiteEntry(ModelRequest("net"), 0.05, {"*": Budget(1, 5)})
    new = SuiteEntry(ModelRequest("net"), 0.09, {"*": Budget(2), "pi": Budget(memory_mb=7)})
    disclosure.add_limit_warnings([verdict], Policy(), {"net": new}, {"net": old})
    assert verdict.warnings == [
        "budget memory_mb=7 for pi was not checked, since pi is not in this check",
        "threshold 9% is looser than the baseline's 5%",
        "budget ms_per_image=2 is looser than the baseline's 1",
        "budget memory_mb=none is looser than the baseline's 5",
    ]


def test_suite_applies_to_file_arguments_or_is_refused():
    Path("suite.yaml").write_text("models: {a: {source: net.onnx, budgets: {memory_mb: 1}}}")
    shutil.copy("net.onnx", "other.onnx")
    entries = suites.load_suite("suite.yaml")
    assert [
        entry.budgets["*"].memory_mb
        for entry in entry_selection.select_model_entries("net.onnx", "other.onnx", entries)
    ] == [1, 1]
    with pytest.raises(UsageError, match="lists neither"):
        entry_selection.select_model_entries("other.onnx", "other.onnx", entries)


@pytest.mark.parametrize("value", ["", "null", "''", "{}", "[]"])
@pytest.mark.parametrize(
    "template",
    ["source: @", "batch: @", "shape: @", "input: {x: @}", "weights: @", "threshold: @", "budgets: @"]
    + [f"budgets: {{{key}: @}}" for key in ("pc", "memory_mb")],
)
def test_empty_suite_value_is_refused(template, value):
    Path("suite.yaml").write_text(f"models:\n  munet:\n    {template.replace('@', value)}")
    with pytest.raises(ModelError, match=r"line 3: .* has no value"):
        suites.load_suite("suite.yaml")


def test_alias_expansion_is_limited():
    lines = ["- &a0 [munet]"] + [f"- &a{level + 1} [{f'*a{level},' * 10}]" for level in range(9)]
    Path("suite.yaml").write_text("\n".join(lines))
    with pytest.raises(ModelError, match="aliases expanded"):
        suites.load_suite("suite.yaml")


def test_stored_paths_are_relative(tmp_path, monkeypatch):
    Path("main/ci").mkdir(parents=True)
    Path("link").symlink_to("main")
    monkeypatch.chdir("main/ci")
    for path in (tmp_path / "main/net.onnx", tmp_path / "link/net.onnx", "../../main/net.onnx"):
        assert make_relative(str(path)) == "./../net.onnx"


@pytest.mark.parametrize("error", [KeyError("a\nb"), EOFError(), BrokenPipeError(32, "Broken pipe")])
def test_unexpected_exception_exits_3_with_one_line(error, monkeypatch, capsys):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(Policy, "from_options", raise_error)
    monkeypatch.setattr(sys, "argv", ["bench", "check", "baseline"])
    with pytest.raises(SystemExit) as result:
        cli.main()
    assert result.value.code == 3
    assert capsys.readouterr().err.strip().splitlines()[-1].startswith("error: ")


@pytest.mark.parametrize(("batch", "expected_code"), [(1, 0), (2, 2)])
def test_closed_pipe_keeps_exit_code_and_output_file(batch, expected_code):
    files = write_results("old.json", {"batch": 1}), write_results("new.json", {"batch": batch})
    command = [*BENCH, "check", *files, "--out", "verdicts.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == expected_code
    assert Path("verdicts.json").exists() == (expected_code == 0)


@pytest.mark.parametrize(
    ("name", "expected_code"), [("~old.onnx", 0), ("r\udce9seau.onnx", 2)], ids=["tilde", "latin1"]
)
def test_unusual_file_name_is_stored_or_refused(tmp_path, name, expected_code):
    run_bench("baseline", shutil.copy("net.onnx", name), "--batch", 2, cwd=tmp_path, code=expected_code)


@pytest.mark.slow
def test_baseline_keeps_its_shape_and_rejects_another(tmp_path):
    onnx_models.create_conv_chain(tmp_path / "net.onnx", image_size="size")
    run_bench("baseline", "net.onnx", "--shape", "x=2x16x9x9", cwd=tmp_path)
    assert "unchanged" in run_bench("check", "baseline", cwd=tmp_path).stdout
    output = run_bench("check", "baseline", "--shape", "x=2x16x4x4", cwd=tmp_path, code=3).stdout
    assert "2x16x9x9" in output and "2x16x4x4" in output


@pytest.mark.slow
@pytest.mark.parametrize("runtimes", [("torch", "onnxruntime"), ("onnxruntime", "torch")])
def test_each_runtime_loads_its_own_file(runtimes):
    options = ("--old-runtime", runtimes[0], "--runtime", runtimes[1], "--batch", 2, "--max-time", 0.01)
    result = subprocess.run([*BENCH, "check", "gapcnn", *map(str, options), "--format", "json"], capture_output=True)
    (verdict,) = json.loads(result.stdout)
    assert verdict["pairs"] >= 1, verdict["reasons"]  # the outcome depends on each runtime's memory use
    assert tuple(verdict[side]["runtime"].split()[0] for side in ("old", "new")) == runtimes


def test_documented_workflow_stores_first_parent():
    workflow = re.findall(r"```yaml\n(name:.*?)```", (ROOT / "docs/gate.md").read_text(), re.S)[0]
    checkout, parent, baseline_step, merge = yaml.safe_load(workflow)["jobs"]["speed"]["steps"][:4]
    assert checkout["with"] == {"fetch-depth": 2}
    assert (
        parent["run"].endswith("HEAD^1")
        and baseline_step["run"].startswith("bench baseline")
        and "GITHUB_SHA" in merge["run"]
    )
