import json
import shutil

import pytest
import torch
from torch import nn

from exporters import sources
from exporters.errors import ModelError
from exporters.model import ModelRequest
from exporters.prepare import validate_requests
from exporters.pytorch import checkpoints, user_models
from exporters.pytorch.torchscript import TORCHSCRIPT_FILENAME
from harness.cases.tuned_directory import resolve_request
from harness.errors import UsageError
from tests.exporters.small_graphs import in_process, prepare_single_model  # noqa: F401
from tests.support import ROOT, run_bench

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:no signature found", "ignore:The input to trace"
)

IMAGES = torch.rand(2, 3, 8, 8)
SHAPES = {"": (1, 3, 8, 8)}
CONV_MACS, LINEAR_MACS = 6 * 6 * 4 * 27, 144 * 5


class KeywordModule(nn.Linear):
    def forward(self, features, offset):
        return super().forward(features) + offset


def build_network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)).eval()


def save_program(directory, kind, module):
    path = directory / ("net.pt2" if kind.endswith("pt2") else "net.pt")
    if kind.endswith("pt2"):
        dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},) if kind == "dynamic pt2" else None
        torch.export.save(torch.export.export(module, (IMAGES,), dynamic_shapes=dynamic_shapes), path)
    else:
        script = torch.jit.script(module) if kind == "scripted" else torch.jit.trace(module, IMAGES, check_trace=False)
        (torch.jit.freeze(script) if kind == "frozen" else script).save(path)
    return path


@pytest.fixture
def in_process_export(in_process, monkeypatch):  # noqa: F811
    """Export without recording dependencies, since the audit hook cannot be removed from the test process."""
    monkeypatch.setattr(
        "exporters.pytorch.caching.recording.call_with_recording",
        lambda function, *args: (user_models.export_source(*args), None),
    )


@pytest.mark.usefixtures("in_process_export")
@pytest.mark.parametrize(
    ("kind", "expected_batch"),
    [
        ("traced", 1),
        ("scripted", 1),
        pytest.param("static pt2", 2, marks=pytest.mark.slow),
        pytest.param("dynamic pt2", 128, marks=pytest.mark.slow),
    ],
)
def test_program_has_the_counts_of_its_module(tmp_path, kind, expected_batch):
    path = save_program(tmp_path, kind, build_network())
    model = prepare_single_model(path, shapes={} if kind.endswith("pt2") else SHAPES)
    assert (model.name, model.inputs[0].shape) == ("net", (expected_batch, 3, 8, 8))
    assert (model.counts.macs, model.counts.params) == (CONV_MACS + LINEAR_MACS, 112 + 8 + 725)
    assert model.resizable == (kind != "static pt2")
    assert model.counts.flops == model.counts.macs + 3 * 144


@pytest.mark.usefixtures("in_process_export")
def test_parameters_of_frozen_torchscript_are_counted_from_the_graph(tmp_path):
    model = prepare_single_model(save_program(tmp_path, "frozen", build_network()), shapes=SHAPES)
    assert model.counts.params == 112 + 725  # freezing folds the batch normalization


@pytest.mark.slow
@pytest.mark.usefixtures("in_process_export")
def test_pt2_with_keyword_inputs_is_exported(tmp_path):
    program = torch.export.export(KeywordModule(3, 4), (torch.rand(1, 3),), {"offset": torch.rand(1, 4)})
    torch.export.save(program, tmp_path / "net.pt2")
    model = prepare_single_model(tmp_path / "net.pt2", batch=6)
    assert {spec.name: spec.shape for spec in model.inputs} == {"features": (6, 3), "offset": (6, 4)}


@pytest.mark.parametrize("kind", ["traced", "static pt2"])
def test_program_is_written_for_the_torch_runtime(tmp_path, kind):
    network = build_network()
    path = save_program(tmp_path, kind, network)
    request = ModelRequest(str(path), shapes={"": tuple(IMAGES.shape)})
    user_models.write_torchscript(sources.locate_source(str(path)), request, tmp_path)
    torch.testing.assert_close(torch.jit.load(tmp_path / TORCHSCRIPT_FILENAME)(IMAGES), network(IMAGES))


@pytest.mark.usefixtures("in_process_export")
@pytest.mark.parametrize("kind", ["traced", "static pt2"])
@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(3)])
def test_program_in_training_mode_is_refused(tmp_path, kind, layer):
    path = save_program(tmp_path, kind, nn.Sequential(layer))
    assert "call model.eval()" in str(prepare_single_model(path, shapes={"": tuple(IMAGES.shape)}))


@pytest.mark.usefixtures("in_process_export")
def test_torchscript_requires_a_shape(tmp_path):
    with pytest.raises(ModelError, match="add --shape input=1x3x224x224"):
        prepare_single_model(save_program(tmp_path, "scripted", build_network()))


@pytest.mark.parametrize("kind", ["traced", "static pt2"])
def test_program_is_not_loaded_from_a_directory_or_as_weights(tmp_path, monkeypatch, kind):
    path = save_program(tmp_path, kind, build_network())
    for loader in ("torch.jit.load", "torch.export.load"):
        monkeypatch.setattr(loader, lambda *args, **kwargs: pytest.fail("the program was loaded"))
    validate_requests([ModelRequest(sources.format_source(sources.locate_source(path.name, tmp_path)))])
    with pytest.raises(ModelError, match="cannot be loaded safely"):
        checkpoints.load_weights(build_network(), path)
    with pytest.raises(ModelError, match="TorchScript file contains its weights"):
        validate_requests([ModelRequest(str(path), weights=path)])
    (tmp_path / "renamed.onnx").write_bytes(path.read_bytes())
    (listed_model,) = sources.list_directory_models(str(tmp_path))
    with pytest.raises(ModelError, match=r"renamed\.onnx is a zip archive"):
        validate_requests([ModelRequest(listed_model)])


@pytest.mark.parametrize("filename", ["net.pt", "net.pt2"])
def test_checkpoint_is_not_a_program(tmp_path, filename):
    torch.save(build_network(), tmp_path / filename)
    with pytest.raises(ModelError, match=r"use FILE\.py:FUNCTION --weights"):
        validate_requests([ModelRequest(str(tmp_path / filename))])


def test_truncated_pt2_is_refused(tmp_path):
    (tmp_path / "net.pt2").write_bytes(b"PK\x03\x04")
    with pytest.raises(ModelError, match="truncated"):
        sources.locate_source(str(tmp_path / "net.pt2"))


def test_tuning_manifest_cannot_select_a_program(tmp_path):
    directory = shutil.copytree(ROOT / "tests/harness/stored/version-1/tuned", tmp_path / "tuned")
    manifest = json.loads((directory / "tuning.json").read_text())
    manifest["plain"]["path"] = save_program(directory, "traced", build_network()).name
    (directory / "tuning.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match=r"net\.pt must end in"):
        resolve_request(ModelRequest(str(directory)))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("traced", "shape: 1x3x8x8"), ("static pt2", "batch: 4")])
def test_program_in_a_suite_is_exported_by_the_command(tmp_path, kind, options):
    path = save_program(tmp_path, kind, build_network())
    (tmp_path / "suite.yaml").write_text(f"models:\n  small: {{source: {path.name}, {options}}}")
    (tmp_path / "out.onnx").write_text("previous export")
    result = run_bench("export", "small", "--suite", "suite.yaml", "--out", "out.onnx", "--force", cwd=tmp_path)
    assert "Warning" not in result.stderr
    assert prepare_single_model(tmp_path / "out.onnx").counts.macs == CONV_MACS + LINEAR_MACS
