import numpy as np
import pytest
import yaml
from onnx import helper
from PIL import Image

from devices.agent import evaluation, images
from devices.agent.messages import Preprocessing
from devices.inventory import Device
from exporters.errors import ModelError
from harness.cases import selection, suites
from harness.cases.evaluation import attach_evaluation_sets
from harness.errors import UsageError
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from harness.run.suite_options import apply_suite_options
from tests import device_fixtures, image_fixtures, onnx_models

OPTIONS = {"labels": ["blue", "green", "red"], "resize": 10, "interpolation": "bicubic", "channels": "BGR"}
OPTIONS |= {"pixel_range": "0..255", "mean": 127.5, "std": 127.5, "layout": "NHWC"}


def load_entries(directory, **changes_by_name):
    models = {
        name: {"source": "net.onnx", "batch": 4, "classifier": {k: v for k, v in (OPTIONS | changes).items() if v}}
        for name, changes in changes_by_name.items()
    }
    (directory / "suite.yaml").write_text(yaml.safe_dump({"models": models}, sort_keys=False))
    return suites.load_suite(directory / "suite.yaml")


def build_cases(directory, **changes_by_name):
    entries, context = load_entries(directory, **changes_by_name), device_fixtures.create_context()
    cases = apply_suite_options(
        selection.build_cases([item.request for item in entries], context, threads=[1]), entries
    )
    return attach_evaluation_sets(cases, directory / "data", context.progress)


@pytest.fixture
def directory(tmp_path):
    """Write an NHWC model whose scores are the means of its channels, and images whose class is their color."""
    node = helper.make_node("ReduceMean", ["x", "axes"], ["y"], keepdims=0)
    onnx_models.save_model(tmp_path / "net.onnx", [node], ["n", 8, 8, 3], {"axes": [1, 2]}, ["n", 3])
    image_fixtures.write_color_dataset(tmp_path / "data", {"test": 2})
    return tmp_path


def test_accuracy_follows_the_suite_entry(directory):
    extra_label = {"labels": ["background", *OPTIONS["labels"]]}
    cases = build_cases(
        directory, right={}, swapped={"channels": "RGB"}, shifted={"mean": [0, 999, 999]}, a=extra_label
    )
    context = device_fixtures.create_context(max_seconds=0.01)
    *rows, failed_row = measure_cases(cases, [Device("pc")], context, open_journal(directory / "r.json", []))
    assert [round(row.accuracy) for row in rows] == [100, 33, 33]
    assert len({row.accuracy_data for row in rows}) == 3
    assert "has 4 `labels`, but the model's first output has 3" in failed_row.message


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        *(({key: None}, f"lacks {key}") for key in OPTIONS),
        ({"std": [1, 0, 1]}, "above 0"),
        ({"mean": [1, 2]}, "list of three"),
        ({"resize": "224x224"}, "shorter side"),
        ({"pixel_range": "-1..1"}, "0..1 or 0..255"),
        ({"layout": "NCHW"}, "the model takes x float32 Nx8x8x3"),
        ({"resize": 7}, "too small"),
        ({"labels": ["blue", "green", "rot"]}, "no class 'red'"),
        ({"labels": ["blue", "green", "red", "red"]}, "more than once"),
    ],
)
def test_incomplete_or_inconsistent_entry_is_refused(directory, changes, expected):
    with pytest.raises((ModelError, UsageError), match=expected):
        build_cases(directory, net=changes)


def test_labels_file_as_saved_on_windows(directory):
    (directory / "labels.txt").write_bytes("\ufeffsea\xa0lion \r\n\r\ngreen\r\nred".encode())
    (entry,) = load_entries(directory, net={"labels": "labels.txt"})
    assert entry.classifier.labels == ("sea lion", "green", "red")


def test_each_resizing_has_its_own_cached_images(directory):
    cases = build_cases(directory, a={}, b={"resize": "stretch"}, c={"interpolation": "nearest"})
    assert len({np.load(case.evaluation_set.images).tobytes() for case in cases}) == 3


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_center_crop_equals_resizing_and_then_cropping(interpolation):
    pixels = image_fixtures.create_noise_image(0, 50, 77)
    expected = np.asarray(Image.fromarray(pixels).resize((49, 32), Image.Resampling[interpolation.upper()]))[
        2:30, 12:36
    ]
    actual = images.decode_image(image_fixtures.encode_image(pixels), (28, 24), 32, interpolation)
    assert np.abs(actual.transpose(1, 2, 0).astype(int) - expected).max() <= 1


def test_normalization_and_integer_inputs():
    batch = np.array([0, 51, 255], np.uint8).reshape(1, 3, 1, 1)
    spec = Preprocessing(True, False, 1, [0.5, 0.1, 0.2], [0.25, 0.5, 0.1], 2)
    actual = evaluation.preprocess_images(batch, spec, np.dtype("float32"))
    assert actual.shape == (1, 3, 1, 1) and actual.ravel() == pytest.approx([2, 0.2, -2])
    spec = Preprocessing(False, True, 255, [127, 0.4, 127], [1, 1, 1], 2)
    assert evaluation.preprocess_images(batch, spec, np.dtype("int8")).tolist() == [[[[-127, 51, 127]]]]
