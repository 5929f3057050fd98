import json
import os
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from devices.agent.images import convert_to_input, decode_image
from exporters import metadata
from exporters.datasets import load_dataset
from exporters.errors import ExportError, ModelError
from exporters.model import ModelRequest
from exporters.prepare import prepare_models
from exporters.training import (
    EpochResult,
    TrainingOptions,
    TrainingProgress,
    TrainingRequest,
    estimate_epoch_seconds,
    train_model,
)
from exporters.zoo.catalog import get_zoo_spec
from exporters.zoo.networks import build_network
from tests.image_fixtures import CLASS_COLORS, create_noise_image, encode_image, write_color_dataset, write_files

MODEL = "iotnet-3-1-k0.25"
OPTIONS = TrainingOptions(epochs=4, batch=16)


@pytest.fixture(scope="module", autouse=True)
def limit_to_one_thread():
    """Use one thread: for networks this small, synchronization costs more than parallelism saves."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = write_color_dataset(tmp_path_factory.mktemp("colours"), {"train": 20, "test": 5})
    # One wrong label, so that the expected accuracy is not 100.
    shutil.copy(directory / "test/red/0.png", directory / "test/blue/wrong.png")
    return load_dataset(directory, decode_image)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    return train_model(TrainingRequest(MODEL, tmp_path_factory.mktemp("trained"), OPTIONS), data)


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def load_weights(directory):
    return torch.load(directory / "weights.pt", weights_only=True)


def create_interrupting_callback(epoch_number):
    def raise_interrupt(event):
        if isinstance(event, TrainingProgress) and (event.epoch, event.step) == (epoch_number, 2):
            raise KeyboardInterrupt

    return raise_interrupt


def test_exported_model_normalizes_input_and_reproduces_reported_accuracy(data, trained):
    session = onnxruntime.InferenceSession(trained.directory / "model.onnx")
    properties = session.get_modelmeta().custom_metadata_map
    assert (properties[metadata.TRAINED_KEY], properties[metadata.ZOO_KEY]) == ("true", MODEL)
    (scores,) = session.run(None, {"image": convert_to_input(data.test.images)})
    is_correct = scores.argmax(1) == data.map_labels(data.test, json.loads(properties[metadata.CLASSES_KEY]))
    assert (trained.split, trained.image_count, scores.shape) == ("test", 16, (16, 3))
    assert trained.accuracy == 100 * is_correct.mean() == 100 * 15 / 16

    record = json.loads((trained.directory / "training.json").read_text())
    assert record["mean"] == pytest.approx(data.train.images.mean((0, 2, 3)) / 255)
    assert record["std"] == pytest.approx(data.train.images.std((0, 2, 3)) / 255)
    network = build_network(get_zoo_spec(MODEL), 3).eval()
    network.load_state_dict(load_weights(trained.directory))
    mean, std = (np.float32(record[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        assert np.allclose(
            network(torch.from_numpy((convert_to_input(data.test.images) - mean) / std)), scores, atol=1e-4
        )


def test_normalisation_adds_no_flops(trained):
    (model,) = prepare_models([ModelRequest(str(trained.directory))], lambda message: None)
    (untrained,) = prepare_models([ModelRequest(MODEL)], lambda message: None)
    # The zoo's head has 10 classes where this one has 3, on 16 features.
    assert model.counts.flops == untrained.counts.flops - 7 * 16
    assert model.metadata.classes == tuple(CLASS_COLORS)


def test_learning_rate_schedule_scales_to_epoch_count(trained):
    assert [epoch.rate for epoch in trained.history] == pytest.approx([0.1, 0.02, 0.004, 0.0008])


@pytest.mark.parametrize("model", ["classic-cnn", f"{MODEL}-svhn"], ids=["dropout", "adam"])
def test_resumed_training_equals_uninterrupted_training(data, tmp_path, model):
    options = TrainingOptions(epochs=2, batch=32, seed=5, rate=0.01)
    uninterrupted = train_model(TrainingRequest(model, tmp_path / "unbroken", options), data)
    with pytest.raises(KeyboardInterrupt):
        train_model(TrainingRequest(model, tmp_path / "broken", options), data, create_interrupting_callback(2))
    assert not (tmp_path / "broken/model.onnx").exists()
    events = []
    resumed = train_model(TrainingRequest(model, tmp_path / "broken", resume=True), data, events.append)
    assert [event.number for event in events if isinstance(event, EpochResult)] == [2]
    assert (resumed.directory / "model.onnx").read_bytes() == (uninterrupted.directory / "model.onnx").read_bytes()


def test_finished_training_is_returned_and_never_overwritten(data, trained, tmp_path):
    before = read_files(trained.directory)
    request = TrainingRequest(MODEL, trained.directory, OPTIONS)
    assert train_model(request, data) == trained
    for other_request, dataset, difference in (
        (replace(request, options=replace(OPTIONS, epochs=5)), data, "epochs 4, not 5"),
        (replace(request, options=TrainingOptions(seed=1), resume=True), data, "seed 0, not 1"),
        (replace(request, model="gapcnn"), data, f"{MODEL}, not gapcnn"),
        (
            request,
            load_dataset(write_color_dataset(tmp_path, {"train": 2, "test": 1}), decode_image),
            "the data differs",
        ),
    ):
        with pytest.raises(ModelError, match=difference):
            train_model(other_request, dataset)
    assert read_files(trained.directory) == before


def test_deleted_model_is_exported_again_from_checkpoint(data, trained, tmp_path):
    copied_directory = shutil.copytree(trained.directory, tmp_path / "copy")
    (copied_directory / "model.onnx").unlink()
    assert train_model(TrainingRequest(MODEL, copied_directory, OPTIONS), data).history == trained.history
    assert (copied_directory / "model.onnx").read_bytes() == (trained.directory / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.onnx": b"mine"}, "is not a training directory"),
        ({"training.json": b"[]"}, "not written by `bench train`"),
        ({"training.json": b'{"version": 2}'}, "version 2"),
    ],
)
def test_directory_with_other_files_is_rejected_and_unchanged(data, tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        train_model(TrainingRequest(MODEL, write_files(tmp_path, files), OPTIONS), data)
    assert read_files(tmp_path) == files


def test_concurrent_training_in_same_directory_is_rejected(data, tmp_path):
    request = TrainingRequest(MODEL, tmp_path, OPTIONS)
    with pytest.raises(ModelError, match="another training is writing"):
        train_model(request, data, lambda event: train_model(request, data))


def test_validation_uses_holdout_and_never_reads_test_images(data, tmp_path):
    without_test_images = replace(data, test=replace(data.test, images_file=tmp_path / "missing.npy"))
    result = train_model(
        TrainingRequest(MODEL, tmp_path, TrainingOptions(epochs=1), validate=True), without_test_images
    )
    assert (result.split, result.image_count) == ("held-out", 6)
    assert json.loads((tmp_path / "training.json").read_text())["training_images"] == 54


def test_fine_tuning_keeps_body_and_replaces_head(trained, tmp_path):
    two_class_dataset = load_dataset(
        write_color_dataset(tmp_path / "two", {"": 4}, {"dark": (30,) * 3, "red": CLASS_COLORS["red"]}), decode_image
    )
    train_model(
        TrainingRequest(MODEL, tmp_path / "tuned", TrainingOptions(epochs=1, weights=trained.directory, rate=1e-9)),
        two_class_dataset,
    )
    before, after = load_weights(trained.directory), load_weights(tmp_path / "tuned")
    assert torch.allclose(after["body.stem.weight"], before["body.stem.weight"], atol=1e-6)
    assert after["head.linear.bias"].shape == (2,)
    assert (
        train_model(
            TrainingRequest(MODEL, tmp_path / "rate", TrainingOptions(epochs=1, weights=trained.directory)),
            two_class_dataset,
        ).plan.recipe.rate
        == 0.01
    )
    with pytest.raises(ModelError, match=r"weights\.pt"):
        train_model(
            TrainingRequest("gapcnn", tmp_path / "other", TrainingOptions(epochs=1, weights=trained.directory)),
            two_class_dataset,
        )


def test_weights_and_checkpoint_cannot_execute_code(data, tmp_path):
    class CheckpointPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    request = TrainingRequest(MODEL, tmp_path / "out", OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        train_model(request, data, create_interrupting_callback(1))
    torch.save({"version": CheckpointPayload()}, request.output_directory / "checkpoint.pt")
    for unsafe_request in (
        request,
        TrainingRequest(MODEL, tmp_path / "tuned", TrainingOptions(weights=request.output_directory / "checkpoint.pt")),
    ):
        with pytest.raises(ModelError, match=r"checkpoint\.pt"):
            train_model(unsafe_request, data)
    assert not (tmp_path / "made").exists()


def test_divergence_is_reported_and_allows_retry_in_same_directory(data, tmp_path):
    with pytest.raises(ExportError, match="diverged in epoch 1"):
        train_model(TrainingRequest(MODEL, tmp_path, TrainingOptions(epochs=2, batch=8, rate=1e30)), data)
    assert not (tmp_path / "model.onnx").exists()
    assert len(train_model(TrainingRequest(MODEL, tmp_path, TrainingOptions(epochs=1)), data).history) == 1


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/1.png", "a/2.png"], "only one class"),
        (["a/1.png", "b/1.png"], "too few images"),
        (["train/a/1.png", "train/b/1.png", "test/c/1.png"], "no training images of c"),
    ],
)
def test_untrainable_dataset_is_rejected(tmp_path, names, message):
    dataset = load_dataset(
        write_files(tmp_path / "data", dict.fromkeys(names, encode_image(create_noise_image(0)))), decode_image
    )
    with pytest.raises(ModelError, match=message):
        train_model(TrainingRequest(MODEL, tmp_path / "out"), dataset)
    assert not (tmp_path / "out").exists()


def test_epoch_time_estimate_is_positive_and_finite(data):
    assert 0 < estimate_epoch_seconds(get_zoo_spec(MODEL), data) < float("inf")
