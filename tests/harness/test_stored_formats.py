"""Files written by an earlier release load without data loss. The files in stored/ are never regenerated."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from exporters.training.directory import TrainingDirectory
from tests import device_fixtures
from tests.support import run_bench


@pytest.fixture
def version_1_directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/version-1", tmp_path / "copy")


def test_results_file_keeps_every_measurement(version_1_directory):
    (stored_row,) = device_fixtures.read_saved_rows(version_1_directory / "results.json")
    (reported_row,) = device_fixtures.read_report_rows(version_1_directory, "results.json")
    assert all(
        reported_row[key] == stored_row[key] for key in ("model_hash", "ms_per_image", "ms_low", "memory_mb", "machine")
    )


def test_baseline_is_timed_again(version_1_directory):
    manifest_path = version_1_directory / "baseline/baseline.json"
    document = json.loads(manifest_path.read_text())
    document["runtime"]["ceiling"] = None  # use the installed runtime, so that nothing is downloaded
    manifest_path.write_text(json.dumps(document))
    assert "unchanged" in run_bench("check", "baseline", cwd=version_1_directory).stdout
    model = onnx.load(version_1_directory / "net.onnx")
    model.doc_string = "different bytes, so that both models are timed"
    onnx.save(model, version_1_directory / "net.onnx")
    output = run_bench("check", "baseline", "--threshold", "9000%", "--format", "json", cwd=version_1_directory).stdout
    (verdict,) = json.loads(output)
    assert verdict["pairs"] >= 3 and verdict["old"]["ms_per_image"] > 0 and verdict["old"]["batch"] == 4


def test_baseline_with_absolute_source_needs_new_argument(version_1_directory, tmp_path):
    manifest_path = version_1_directory / "baseline/baseline.json"
    document = json.loads(manifest_path.read_text())
    document["runtime"]["ceiling"] = None
    document["models"][0]["request"]["source"] = str(shutil.copy(version_1_directory / "net.onnx", tmp_path))
    manifest_path.write_text(json.dumps(document))
    assert "another checkout" in run_bench("check", "baseline", cwd=version_1_directory, code=2).stderr
    assert "unchanged" in run_bench("check", "baseline", "net.onnx", cwd=version_1_directory).stdout


def test_training_record_keeps_every_field(version_1_directory):
    directory = TrainingDirectory(version_1_directory / "trained")
    expected = json.loads((directory.path / "training.json").read_text())
    record = directory.read_record()
    assert json.loads(json.dumps(dataclasses.asdict(record))).items() >= expected.items()
    assert directory.find_finished_result(record, record.plan).accuracy == 50


def test_stored_weights_reproduce_stored_model_outputs(version_1_directory):
    import onnxruntime
    import torch

    from exporters.zoo.catalog import get_zoo_spec
    from exporters.zoo.networks import build_network

    record = TrainingDirectory(version_1_directory / "trained").read_record()
    network = build_network(get_zoo_spec(record.plan.model), len(record.classes)).eval()
    network.load_state_dict(torch.load(version_1_directory / "trained/weights.pt", weights_only=True))
    images = np.random.default_rng(0).random((2, 3, 32, 32), np.float32)
    mean, std = (np.float32(values)[:, None, None] for values in (record.mean, record.std))
    (expected,) = onnxruntime.InferenceSession(version_1_directory / "trained/model.onnx").run(None, {"image": images})
    assert np.allclose(network(torch.from_numpy((images - mean) / std)).detach(), expected, atol=1e-4)


@pytest.mark.slow
def test_unfinished_training_resumes_from_checkpoint(version_1_directory):
    stored_record = TrainingDirectory(version_1_directory / "unfinished").read_record()
    assert stored_record.accuracy is None and stored_record.history
    result = run_bench(
        "train",
        stored_record.plan.model,
        "--data",
        "images",
        "--out",
        "unfinished",
        "--resume",
        cwd=version_1_directory,
    )
    assert f"resuming after epoch {len(stored_record.history)}" in result.stderr
    finished_record = TrainingDirectory(version_1_directory / "unfinished").read_record()
    assert finished_record.history[: len(stored_record.history)] == stored_record.history
    assert len(finished_record.history) == stored_record.plan.recipe.epochs and finished_record.accuracy is not None


def test_tuned_directory_is_measured(version_1_directory):
    run_bench("run", "tuned", *device_fixtures.FAST_RUN_OPTIONS, cwd=version_1_directory)
    assert device_fixtures.read_report_rows(version_1_directory)[0]["variant"] == "tuned"


def test_zoo_name_takes_precedence_over_directory_name(version_1_directory):
    (version_1_directory / "tuned").rename(version_1_directory / "gapcnn")
    assert (
        "write ./gapcnn"
        in run_bench("run", "gapcnn", *device_fixtures.FAST_RUN_OPTIONS, cwd=version_1_directory).stderr
    )
    assert device_fixtures.read_report_rows(version_1_directory)[0]["variant"] == "plain"


def test_search_uses_stored_training_directory_and_index(version_1_directory):
    result = json.loads(run_bench("search", "query.png", "--format", "json", cwd=version_1_directory).stdout)
    assert result["hits"][0]["similarity"] == pytest.approx(1) and result["predicted"] in ("dark", "light")
