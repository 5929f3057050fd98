"""Accuracy, image search and sweeps, with a model that is trained briefly on generated images."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from devices.agent import images
from exporters.model import ModelRequest
from exporters.variants.features import add_feature_output
from harness.cases import selection
from tests import device_fixtures
from tests.support import run_bench

CLASSES = ("blue", "green", "red")


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    """`data` has tinted noise with some wrong labels, so that no accuracy is 0 or 100. `net` is trained on it."""
    trained_directory, generator = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    for split, count in (("train", 40), ("test", 15)):
        for index, name in enumerate(CLASSES):
            (trained_directory / "data" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(0, 150, (32, 32, 3), np.uint8)
                pixels[..., (2 - index + (number % 7 == 3)) % 3] += 100
                Image.fromarray(pixels).save(trained_directory / "data" / split / name / f"{number}.png")
    run_bench(
        "train",
        "gapcnn",
        "--data",
        "data",
        "--out",
        "net",
        "--epochs",
        "3",
        "--batch",
        "16",
        cwd=trained_directory,
        env=ONE_THREAD,
    )
    return trained_directory


ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.mark.slow
def test_accuracy_over_ssh_matches_pytorch_and_is_absent_for_untrained_model(trained_directory, tmp_path, server):
    device_fixtures.write_inventory(tmp_path, box=device_fixtures.create_ssh_entry(server))
    run_bench(
        "run",
        trained_directory / "net",
        "gapcnn",
        "--data",
        trained_directory / "data",
        "--device",
        "box",
        *device_fixtures.FAST_RUN_OPTIONS,
        cwd=tmp_path,
    )
    trained, untrained = device_fixtures.read_report_rows(tmp_path)
    training_record = json.loads((trained_directory / "net/training.json").read_text())
    assert 50 < trained["accuracy"] < 100 and untrained["accuracy"] is None
    assert f"{trained['accuracy']:.6f}"[:-1] in json.dumps(training_record)
    assert trained["params"] == 20234 - 7 * 65 and trained["accuracy_data"] == "45 test images of data"


@pytest.mark.slow
def test_accuracy_excludes_training_images(trained_directory, tmp_path):
    run_bench(
        "train",
        "gapcnn",
        "--data",
        trained_directory / "data/train",
        "--out",
        "net",
        "--epochs",
        "1",
        cwd=tmp_path,
        env=ONE_THREAD,
    )
    run_bench("run", "net", "--data", trained_directory / "data/train", *device_fixtures.FAST_RUN_OPTIONS, cwd=tmp_path)
    assert device_fixtures.read_report_rows(tmp_path)[0]["accuracy_data"] == "12 held-out images of train"
    extended_directory = shutil.copytree(trained_directory / "data/train", tmp_path / "grown")
    shutil.copy(trained_directory / "data/test/red/0.png", extended_directory / "red/new.png")
    assert "was trained on" in run_bench("run", "net", "--data", extended_directory, cwd=tmp_path, code=2).stderr


def run_search(directory, *args):
    return json.loads(run_bench("search", *args, "--format", "json", cwd=directory).stdout)


@pytest.mark.slow
def test_search_on_device_matches_numpy_ranking(trained_directory, tmp_path, server):
    shutil.copytree(trained_directory / "net", tmp_path / "project/net")
    run_bench("index", "net", "--data", trained_directory / "data", "--split", "test", cwd=tmp_path / "project")
    directory = (tmp_path / "project").rename(tmp_path / "moved")
    device_fixtures.write_inventory(directory, box=device_fixtures.create_ssh_entry(server))
    query = trained_directory / "data/test/red/4.png"
    result = run_search(directory, query, "--device", "box", "--out", "hits.png")

    files = sorted((trained_directory / "data/test").rglob("*.png"))
    model = add_feature_output(
        selection.build_cases([ModelRequest(str(trained_directory / "net"))], device_fixtures.create_context())[0].model
    )
    pixels = images.convert_to_input(np.stack([images.decode_image(file.read_bytes()) for file in files]))
    features = onnxruntime.InferenceSession(model.path).run(None, {"image": pixels})[1].astype(np.float64)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    ranking = np.argsort(-features @ features[files.index(query)])[:5]
    assert features.shape[1] == 64
    assert [hit["name"] for hit in result["hits"]] == [
        files[index].relative_to(trained_directory / "data").as_posix() for index in ranking
    ]
    assert result["hits"][0]["similarity"] == pytest.approx(1, abs=1e-6)
    assert set(result["costs"]["stage_ms"]) == {"decode", "feature", "rank", "fetch"}
    assert Image.open(directory / "hits.png").width > 500

    narrowed = run_search(directory, query, "--narrow", "--top", "45")
    assert {hit["predicted"] for hit in narrowed["hits"]} == {narrowed["predicted"]} and len(narrowed["hits"]) < 45
    score = run_search(directory, trained_directory / "data/test")
    assert (score["queries"], score["own"]) == (45, 45) and 50 < score["precision"] < 100
    assert "another model" in run_bench("search", query, "--model", "gapcnn", cwd=directory, code=2).stderr
    assert "cannot read" in run_bench("search", "inventory.yaml", cwd=directory, code=2).stderr


@pytest.mark.slow
def test_search_supports_classic_cnn_features(trained_directory, tmp_path):
    run_bench("index", "classic-cnn", "--data", trained_directory / "data/test/red", "--out", "c.db", cwd=tmp_path)
    (best, *_) = run_search(tmp_path, trained_directory / "data/test/red/2.png", "--index", "c.db")["hits"]
    assert best["name"] == "2.png"
    assert (
        "another model"
        in run_bench("search", "c.db", "--index", "c.db", "--model", "gapcnn", cwd=tmp_path, code=2).stderr
    )


@pytest.mark.slow
def test_latency_sweep_runs_all_steps_and_resumes(trained_directory, tmp_path):
    grid_options = ("--groups", "1,2", "--blocks", "1", "--width", "0.25..0.25", "--batch", "4", "--max-time", "0.1")
    run_bench("sweep", "--latency", "1e-9", "--list", cwd=tmp_path, code=2)
    assert (
        "the evaluated costs are"
        in run_bench("sweep", "--latency", "900ms", *grid_options, "--list", cwd=tmp_path, code=2).stderr
    )
    # The budget comes from the saved timings, which the sweep reuses, so the machine's speed does not matter.
    budget = max(row["ms_per_image"] for row in device_fixtures.read_saved_rows(tmp_path / "sweep/timings.json")) * 1.01
    training_options = (
        "--data",
        trained_directory / "data",
        "--short-epochs",
        "1",
        "--epochs",
        "2",
        "--keep",
        "1",
        "--format",
        "json",
    )
    first = run_bench(
        "sweep", "--latency", f"{budget:.9f}", *grid_options, *training_options, cwd=tmp_path, env=ONE_THREAD
    )
    best, *other_candidates = json.loads(first.stdout)
    assert best["full_accuracy"] is not None and all(
        candidate["full_accuracy"] is None for candidate in other_candidates
    )
    assert all(budget / 2 <= candidate["ms_per_image"] <= budget for candidate in (best, *other_candidates))
    assert "training will take about" in first.stderr
    assert '"held-out"' in (tmp_path / "sweep/full" / best["model"] / "training.json").read_text()
    assert device_fixtures.read_saved_rows(tmp_path / "sweep/results.json")[0]["accuracy"] is not None
    second = run_bench(
        "sweep", "--latency", f"{budget:.9f}", *grid_options, *training_options, cwd=tmp_path, env=ONE_THREAD
    )
    assert second.stdout == first.stdout and "loss" in first.stderr and "loss" not in second.stderr
