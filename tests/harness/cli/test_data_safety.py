"""No command destroys a user's file, or writes one format under the suffix of another."""

import json
import shutil
import sys
from pathlib import Path

import onnx
import pytest

from harness import cli
from tests import onnx_models
from tests.exporters.small_graphs import write_graph
from tests.support import ROOT

NON_UTF8_NAME = "r\udce9seau"  # the Latin-1 byte 0xE9, as Python decodes it in a UTF-8 locale


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/harness/stored/version-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("suite.json").write_text(json.dumps({"models": ["net.onnx"]}))
    Path("notes.txt").write_text("user data")
    path = write_graph(tmp_path / "split.onnx", "(float[1,40] x) => (float[1,50] y) {y = MatMul(x, w)}", w=(40, 50))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs `bench` in this process, checks its exit code and returns its stderr."""

    def run_main(command, expected_code=0):
        monkeypatch.setattr(sys, "argv", ["bench", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        stderr = capsys.readouterr().err
        assert exit_info.value.code == expected_code, stderr
        return stderr

    return run_main


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_rejected(run_command, command, expected_message):
    """Assert that `command` exits with code 2 and one line, and changes no file."""
    original_files = read_files()
    (line,) = run_command(command, 2).splitlines()
    assert expected_message in line
    assert read_files() == original_files


def test_tune_force_keeps_user_files(run_command):
    onnx_models.save_model(Path("cos.onnx"), [onnx.helper.make_node("Cos", ["x"], ["y"])], [1, 4], output_shape=[1, 4])
    user_paths = [Path("tuned", name) for name in ("notes.txt", "plain/other.onnx", "data/labels.csv")]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    run_command("tune cos.onnx --goal memory --threads 1 --max-time 0.1 --out tuned --force")
    assert json.loads(Path("tuned/tuning.json").read_text())["result"]["model"] == "cos"
    assert [path.read_text() for path in user_paths] == ["user data"] * len(user_paths)


@pytest.mark.parametrize("name", ["notes.txt", "suite.json", "tuned/tuning.json", "weights.bin"])
def test_run_force_replaces_only_results_file(run_command, name):
    assert_rejected(run_command, f"run split.onnx --out {name} --force", "is not a results file")


@pytest.mark.parametrize("name", ["t.csv", "T.CSV", "t.md", "net.onnx"])
def test_run_rejects_suffix_of_other_format(run_command, name):
    assert_rejected(run_command, f"run net.onnx --out {name} --force", "is the JSON results file")


@pytest.mark.parametrize("format_option", ["--format md", ""])
def test_profile_writes_markdown(run_command, format_option):
    run_command(f"profile net.onnx --batch 1 --max-time 0.1 {format_option} --out x.md")
    lines = Path("x.md").read_text("utf-8").splitlines()
    assert any(line.startswith("|") and "Conv" in line for line in lines)
    assert any("---" in line and set(line) <= set("|-: ") for line in lines)


@pytest.mark.parametrize(
    "command",
    [
        "report results.json --format csv --out x.json",
        "report results.json --format pytest-benchmark --out x.md",
        "profile net.onnx --format json --out x.md",
        "profile net.onnx --format md --out x.JSON",
        "profile net.onnx --trace x.csv",
        "index net.onnx --data images --out x.json",
        "check results.json results.json --out x.csv",
    ],
)
def test_suffix_that_contradicts_format_is_rejected(run_command, command):
    assert_rejected(run_command, command, "would not contain")


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("export net.onnx --out net.onnx", "is an input"),
        ("export trained --out trained/model.onnx", "is an input"),
        ("export tuned --out tuned/plain/model.onnx", "is an input"),
        ("profile net.onnx --out net.onnx", "would not contain"),
        ("profile split.onnx --out weights.bin", "is an input"),
        ("profile trained --out trained/training.json", "is an input"),
        ("profile net --suite suite.json --trace suite.json", "is an input"),
        ("index split.onnx --data images --out weights.bin", "is an input"),
        ("index net.onnx --data notes.txt --out notes.txt", "is an input"),
        ("search query.png --out query.png", "is an input"),
        ("report results.json --out results.json", "is an input"),
        ("report . --out results.json", "is a results file"),
        ("compare query.png --out query.png", "is an input"),
        ("trend query.png --out query.png", "is an input"),
        ("check results.json results.json --out results.json", "is not replaced"),
        ("check baseline --out baseline/baseline.json", "is an input"),
        ("check net.onnx net.onnx --suite suite.json --out suite.json", "is an input"),
        ("baseline net.onnx --out net.onnx", "is not replaced"),
        ("baseline trained --out trained", "is not replaced"),
        ("tune net.onnx --out net.onnx", "is not replaced"),
        ("tune trained --out trained", "is not replaced"),
    ],
)
def test_output_does_not_replace_input(run_command, command, expected_message):
    assert_rejected(run_command, f"{command} --force", expected_message)


@pytest.mark.parametrize(
    "command",
    [
        "train gapcnn --data images --weights trained --out trained",
        "train gapcnn --data images --out images",
        "sweep --latency 1ms --list --groups 1 --blocks 1 --width 0.25..0.25 --out notes.txt",
    ],
)
def test_command_without_force_option_keeps_existing_files(run_command, command):
    original_files = read_files()
    run_command(command, 2)
    assert read_files() == original_files


@pytest.mark.parametrize(
    "command",
    [
        "run net.onnx --out @.json",
        "run net.onnx --data @",
        "run @.onnx",
        "tune net.onnx --out=@",
        "train gapcnn --data images --out @",
        "index net.onnx --data @",
    ],
)
def test_non_utf8_argument_is_rejected(run_command, command):
    assert_rejected(run_command, command.replace("@", NON_UTF8_NAME), "is not valid UTF-8")


@pytest.mark.parametrize("content", ["{", "[]", '{"format": "edge-bench-tuning", "version": 2}'])
@pytest.mark.parametrize("command", ["run tuned", "tune net.onnx --out tuned --force"])
def test_invalid_tuning_manifest_is_rejected(run_command, command, content):
    Path("tuned/tuning.json").write_text(content)
    assert_rejected(run_command, command, "tuning.json")


@pytest.mark.parametrize(
    "command", ["index pair.onnx --data images --out new.db", "search query.png --model pair.onnx"]
)
def test_image_search_rejects_model_with_several_inputs(run_command, command):
    write_graph(Path("pair.onnx"), "(float[1,3,8,8] a, float[1,3,8,8] b) => (float[1,3,8,8] y) {y = Add(a, b)}")
    assert_rejected(run_command, command, "does not take one Nx3xHxW input")
