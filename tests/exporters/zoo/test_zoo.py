import csv
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from exporters.errors import ModelError
from exporters.graph import graphs
from exporters.model import Counts, ModelRequest
from exporters.prepare import prepare_models
from exporters.zoo import catalog, iotnet_counts, networks
from tests.exporters.small_graphs import prepare_single_model
from tests.support import get_reference_path, run_bench


@pytest.fixture(scope="module")
def rows_by_model(tmp_path_factory):
    rows = json.loads(run_bench("models", "--format", "json", cwd=tmp_path_factory.mktemp("models")).stdout)
    return {row["model"]: row for row in rows}


def test_all_44_models_have_the_reference_counts_and_figures(rows_by_model):
    expected = list(csv.DictReader(get_reference_path("models.csv").read_text().splitlines()))
    assert list(rows_by_model) == [row["model"] for row in expected]
    for row in expected:
        actual = rows_by_model[row["model"]]
        assert (actual["macs"], actual["params"]) == (int(row["macs"]), int(row["params"])), row["model"]
        assert actual["fidelity"] == row["fidelity"]
        assert str(actual["published"]["flops"] or "") == row["published_flops"]
        assert (actual["published"]["flops_unit"] or "") == row["published_unit"]
        if row["model"].startswith("iotnet-"):
            assert actual["flops"] == int(row["rebuilt_in_that_unit"]), row["model"]


def test_published_flops_match_within_the_fidelity_tolerance(rows_by_model):
    assert len(rows_by_model) == 44
    for row in rows_by_model.values():
        published = row["published"]
        if published["flops"] and row["fidelity"] != "assumed" and published["paper"] == "IoTNet":
            actual_flops = 2 * row["macs"] if published["flops_unit"] == "2*MAC" else row["flops"]
            assert actual_flops == pytest.approx(published["flops"], rel=0.06 if row["fidelity"] == "close" else 0.015)


def test_closed_form_counts_equal_graph_counts():
    names = ["iotnet-1-1-k0.0625", "iotnet-2-3-k0.3-cifar100", "iotnet3x3-2-1-k0.45-gtsrb", "iotnet-3-5-k0.14-svhn"]
    models = prepare_models([ModelRequest(name) for name in names], lambda message: None)
    for model in models:
        spec = catalog.get_zoo_spec(model.name)
        square = spec.architecture == "iotnet3x3"
        assert iotnet_counts.compute_counts(spec.groups, spec.blocks, spec.k, spec.classes, square) == model.counts
    assert models[-1].counts == Counts(415_824, 499_792, 2_728)


def test_untrained_outputs_are_normal_floats_and_depend_on_the_image(rows_by_model):
    images = np.random.default_rng(0).random((3, 3, 32, 32), np.float32)
    for name in rows_by_model:
        model = prepare_single_model(name)
        assert model.metadata.trained is False
        (scores,) = graphs.create_session(model.path).run(None, {"image": images})
        scale = np.abs(scores).max()
        assert 0.01 < scale < 100, name
        assert np.abs(scores[0] - scores[1]).max() > 2e-3 * scale, name
        for tensor in onnx.load(model.path).graph.initializer:
            magnitudes = np.abs(onnx.numpy_helper.to_array(tensor))
            assert magnitudes[magnitudes > 0].min(initial=1) > 1e-30, (name, tensor.name)


def test_export_is_reproducible_and_contains_no_local_path(tmp_path):
    cached_bytes = prepare_single_model("shufflenet-svhn").path.read_bytes()
    run_bench(
        "export", "ShuffleNet-SVHN", "--out", "a.onnx", cwd=tmp_path, env={"EDGE_BENCH_CACHE": str(tmp_path / "new")}
    )
    assert (tmp_path / "a.onnx").read_bytes() == cached_bytes
    assert b".py" not in cached_bytes
    model = onnx.load_from_string(cached_bytes)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (8, 18)
    assert ("body.stage2.reduce.bn", "BatchNormalization") in [(node.name, node.op_type) for node in model.graph.node]
    metadata = prepare_single_model(tmp_path / "a.onnx").metadata
    assert (metadata.family, metadata.dataset, metadata.trained) == ("ShuffleNet", "SVHN", False)


def test_cached_prepare_imports_no_ml_library_and_starts_no_process():
    prepare_single_model("gapcnn")
    code = """if True:
        import subprocess, sys
        from exporters.model import ModelRequest
        from exporters.prepare import prepare_models
        subprocess.Popen = None
        (model,) = prepare_models([ModelRequest("gapcnn")], print)
        print(model.inputs[0].shape, sorted({"torch", "onnx", "onnxruntime"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(128, 3, 32, 32) []\n"


def test_truncated_export_is_rebuilt():
    model = prepare_single_model("iotnet-1-1-k0.0625")
    original_bytes = model.path.read_bytes()
    model.path.write_bytes(original_bytes[:100])
    assert prepare_single_model(model.name).path.read_bytes() == original_bytes


@pytest.mark.parametrize("name", ["IoTNet-3-4-K0.70", "iotnet-03-4-k.7-cifar10", " iotnet-3-4-k0.7 "])
def test_equivalent_names_resolve_to_the_same_spec(name):
    assert catalog.get_zoo_spec(name) == catalog.get_zoo_spec("iotnet-3-4-k0.7")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mobilnet", "did you mean 'mobilenet'"),
        ("munet-svnh", "did you mean 'munet-svhn'"),
        ("iotnet-4-2-k1", "G is 1 to 3"),
        ("iotnet-3-2-k0.06", "K is 0.0625 to 10"),
        ("table14", "--suite table14"),
    ],
)
def test_invalid_name_error_suggests_a_correction(name, message):
    with pytest.raises(ModelError, match=message):
        catalog.get_zoo_spec(name)


def test_widths_are_floored_without_float_error():
    assert iotnet_counts.compute_widths(0.7) == (11, 22, 44)
    assert iotnet_counts.compute_widths(catalog.get_zoo_spec("iotnet-3-1-k0.99999999999999999999").k) == (15, 31, 63)


@pytest.mark.parametrize(("name", "features"), [("gapcnn", 64), ("classic-cnn", 196), ("shufflenet-gtsrb", 512)])
def test_network_has_gradients_and_expected_feature_size(name, features):
    network = networks.build_network(catalog.get_zoo_spec(name), classes=7)
    images = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert network.body(images).shape == (2, features)
    network(images)[:, 6].sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
