"""The keys of baseline.json, and the files that `bench baseline` writes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from devices.inventory import load_inventory
from harness.errors import UsageError
from harness.gate import baseline, dispatch
from harness.gate.baseline_schema import BaselineManifest
from tests import device_fixtures, onnx_models
from tests.exporters.small_graphs import write_graph
from tests.support import ROOT, run_bench

VERSION_1_BASELINE = ROOT / "tests/harness/stored/version-1/baseline"
TOKEN_MODEL_TEMPLATE = """
import torch
def build():
    layers = [torch.nn.Embedding(1000, 16), *(torch.nn.Linear(16, 16) for _ in range({layer_count}))]
    return torch.nn.Sequential(*layers), torch.randint(0, 1000, (2, 12))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_key_paths(schema, definitions, prefix=""):
    """Return the dotted path of every key that the JSON `schema` declares."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    paths = set()
    for key, child in schema.get("properties", {}).items():
        paths |= {prefix + key} | list_key_paths(child, definitions, f"{prefix}{key}.")
    for child in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            paths |= list_key_paths(child, definitions, prefix)
    return paths


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_manifest_keys_are_those_of_version_1():
    keys_by_prefix = {
        "": "format version commit suite_file whole_suite batch threads runtime models",
        "runtime.": "name version ceiling precision",
        "models.": "name plain tuned tuned_sha256 request in_suite threshold budgets",
        "models.plain.": "path sha256 batch shapes ranges arrays",
        "models.request.": "source name batch shapes values weights",
        "models.budgets.": "ms_per_image memory_mb call_ms_p99 load_ms file_mb",
    }
    expected = {prefix + key for prefix, keys in keys_by_prefix.items() for key in keys.split()}
    for mode in ("validation", "serialization"):
        schema = BaselineManifest.model_json_schema(mode=mode)
        assert list_key_paths(schema, schema["$defs"]) == expected


def test_version_1_manifest_loads_without_data_loss():
    expected = json.loads((VERSION_1_BASELINE / "baseline.json").read_text())
    assert baseline.load_baseline(VERSION_1_BASELINE).model_dump(mode="json") == expected


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"version": 2}, "newer format version 2"),
        ({"format": "other"}, "not an edge-bench baseline"),
        ({"models": [{}]}, r"damaged at models\.0\.name"),
        ({"runtime": {"name": "other"}}, "unknown runtime 'other'"),
    ],
)
def test_invalid_manifest_is_refused(changes, expected_message):
    path = shutil.copytree(VERSION_1_BASELINE, Path("baseline")) / "baseline.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UsageError, match=expected_message):
        baseline.load_baseline(path.parent)


def test_input_files_are_stored_as_relative_paths(tmp_path):
    write_graph("net.onnx", "(float[1,3,8,8] x, float[1,3,8,8] z) => (float[1,3,8,8] y) {y = Add(x, z)}")
    Image.new("RGB", (8, 8), "orange").save("photo.PNG")
    np.save("array.npy", np.ones((1, 3, 8, 8), np.float32))
    input_options = ("--input", f"x={tmp_path / 'photo.PNG'}", "--input", f"z={tmp_path / 'array.npy'}")
    run_bench("baseline", "net.onnx", *input_options, cwd=tmp_path)
    (model,) = baseline.load_baseline(Path("baseline")).models
    assert model.request.values == {"x": "./photo.PNG", "z": "./array.npy"}
    (verdict,) = dispatch.run_check(
        dispatch.CheckRequest("baseline"), load_inventory(None), device_fixtures.create_context()
    )
    assert verdict.verdict == "unchanged", verdict.reasons


def test_force_in_project_root_keeps_project_files(tmp_path):
    Path("models").mkdir()
    onnx_models.create_conv_chain(tmp_path / "models/own.onnx")
    Path("notes.txt").write_text("project file")
    project_files = read_files(tmp_path)
    arguments = ("baseline", "models/own.onnx", "--batch", 2, "--out", ".", "--force")
    assert "has no baseline.json" in run_bench(*arguments, cwd=tmp_path, code=2).stderr
    assert read_files(tmp_path) == project_files
    shutil.copytree(VERSION_1_BASELINE, tmp_path, dirs_exist_ok=True)
    run_bench(*arguments, cwd=tmp_path)
    assert read_files(tmp_path).items() >= project_files.items()
    assert [model.name for model in baseline.load_baseline(tmp_path).models] == ["own"]
    assert not Path("models/01-net").exists()


@pytest.mark.slow
def test_model_with_random_token_ids_is_comparable_after_layer_change(tmp_path):
    options = ("--batch", 2, "--threads", 1)
    token_ids = []
    for layer_count, directory in ((1, Path("baseline")), (3, Path("changed"))):
        Path("model.py").write_text(TOKEN_MODEL_TEMPLATE.format(layer_count=layer_count))
        run_bench("baseline", "model.py:build", *options, "--out", directory, cwd=tmp_path)
        (array_path,) = baseline.load_baseline(directory).models[0].plain.arrays.values()
        token_ids.append(np.load(directory / array_path))
    assert not np.array_equal(*token_ids)  # initializing more layers advances the random generator
    result = run_bench("check", "baseline", "--max-time", 0.01, "--format", "json", cwd=tmp_path, code=4)
    (verdict,) = json.loads(result.stdout)
    assert verdict["pairs"] >= 1 and verdict["new"]["flops"] == 3 * verdict["old"]["flops"]
