import io
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from devices.runtimes.catalog import RuntimeSpec
from exporters import cache
from exporters.graph import parameter_record
from exporters.model import ModelRequest
from harness.image_search import classifier, indexing
from tests import device_fixtures
from tests.exporters.small_graphs import in_process, write_graph  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")


def write_classifier(path, flatten_nodes):
    text = f"(float[N,3,2,2] x) => (float[] y) {{{flatten_nodes} y = MatMul(f, w)}}"
    return write_graph(path, text, s=np.array([1, 12]), w=(12, 4))


def load_classifier(path):
    return classifier.build_classifier(
        ModelRequest(str(path)), device_fixtures.create_context(), None, RuntimeSpec()
    ).model


def encode_gray_image(level):
    file = io.BytesIO()
    Image.new("RGB", (2, 2), (level,) * 3).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "flatten_nodes", ["f = Reshape(x, s)", "a = Flatten(x) f = ReduceMax<keepdims=1>(a, zero)", "f = Flatten(x)"]
)
def test_index_stores_the_feature_of_each_image_whether_or_not_the_model_batches(tmp_path, flatten_nodes):
    path = write_classifier(tmp_path / "m.onnx", f"zero = Constant<value_ints=[0]>() {flatten_nodes}")
    levels = [51, 102, 255]
    files = [(f"{level}.png", None, encode_gray_image(level)) for level in levels]
    progress = device_fixtures.SilentProgress()
    assert indexing.build_index(load_classifier(path), "m.onnx", files, tmp_path / "i.db", progress) == 3
    with closing(sqlite3.connect(tmp_path / "i.db")) as database:
        rows = database.execute("SELECT feature FROM images ORDER BY id").fetchall()
    np.testing.assert_allclose([np.frombuffer(feature, "<f4")[0] for (feature,) in rows], [0.2, 0.4, 1])


def test_parameter_record_does_not_change_the_hash_that_an_index_stores(tmp_path):
    path = write_classifier(tmp_path / "m.onnx", "f = Flatten(x)")
    expected_sha256 = cache.hash_file(path)
    path.write_bytes(parameter_record.append_record(path.read_bytes(), 7))
    model = load_classifier(path)
    assert (model.sha256, model.counts.params) == (expected_sha256, 7)
