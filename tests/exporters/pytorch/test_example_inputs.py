import pytest
import torch
from torch import nn

from exporters import sources
from exporters.errors import ExportError, ModelError
from exporters.model import ModelRequest
from exporters.pytorch import user_models
from exporters.pytorch.examples import find_batch_axes, flatten_examples
from harness.gate.paths import make_relative
from tests.exporters.small_graphs import prepare_single_model

X = torch.ones(2, 3)


class StructuredModule(nn.Module):
    def forward(self, batch, state=(0, 0), scale=1):
        return (batch["image"] + state[0] + state[1]) * scale


@pytest.mark.parametrize(
    ("example", "names", "expected"),
    [
        ({"image": X}, ["batch.image"], 1),
        (({"image": X}, (X, X), 2), ["batch.image", "state.0", "state.1"], 6),
        ({"scale": X * 4, "batch": {"image": X}}, ["batch.image", "scale"], 4),
    ],
)
def test_structured_example_is_flattened(example, names, expected):
    module, tensors = flatten_examples(StructuredModule(), [example])
    assert list(tensors) == names and (module(*tensors.values()) == expected).all()


@pytest.mark.parametrize(("batch_first", "shape", "axis"), [(False, (7, 2, 3), 1), (True, (2, 7, 3), 0)])
def test_batch_axes_of_a_recurrent_layer_are_found(batch_first, shape, axis):
    examples = {"x": torch.rand(shape), "state": torch.rand(1, 2, 4)}
    assert find_batch_axes(nn.GRU(3, 4, batch_first=batch_first), examples) == {"x": axis, "state": 1}


def test_bfloat16_and_quantized_modules_are_refused():
    quantized = nn.Sequential(torch.ao.nn.quantized.dynamic.Linear(3, 2))
    for module, message in ((nn.Linear(3, 2).bfloat16(), "bfloat16"), (quantized, "'0' is quantised")):
        with pytest.raises(ExportError, match=message):
            user_models._unpack_result((module, X), ModelRequest("net.py:make"))


def test_builder_arguments_are_literals_and_survive_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("def make(): pass")
    text = sources.format_source(sources.locate_source("net.py:make(2, path='a//../b')"))
    assert make_relative(text) == "./net.py:make(2, path='a//../b')"
    with pytest.raises(ModelError, match="not Python literals"):
        sources.locate_source("net.py:make(print(1))")


@pytest.mark.slow
def test_time_first_module_with_arguments_is_counted_per_sample(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, batch): return super().forward(batch['x']).cumsum(0)\n"
        "def make(width): return Net(3, width), {'x': torch.rand(7, 1, 3)}"
    )
    model = prepare_single_model(f"{tmp_path}/net.py:make(width=4)", batch=6)
    assert (model.inputs[0].shape, model.counts.macs) == ((7, 6, 3), 7 * 3 * 4)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["timm:resnet18.a1_in1k", "torchvision:resnet18"])
def test_package_model_is_counted(source):
    pytest.importorskip(source.partition(":")[0])
    counts = prepare_single_model(source, batch=1).counts
    assert (counts.macs, counts.params) == (1_814_073_344, 11_689_512)
