"""Helpers that write small ONNX files and prepare them without child processes."""

import importlib

import numpy as np
import onnx
import onnx.parser
import pytest

from devices.agent import images
from exporters import child_process
from exporters.model import ModelRequest
from exporters.prepare import prepare_models


def write_graph(path, text, opset=18, ir=8, **weights):
    """Save the graph `text`, in ONNX's text syntax. Each of `weights` is an array, or the shape of a seeded array."""
    header = f'<ir_version: {ir}, opset_import: ["" : {opset}, "com.microsoft" : 1, "acme" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    generator = np.random.default_rng(0)
    for name, value in weights.items():
        array = value if isinstance(value, np.ndarray) else generator.standard_normal(value, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def prepare_single_model(source, is_timed=True, **options):
    (result,) = prepare_models(
        [ModelRequest(str(source), **options)], lambda message: None, images.decode_image, is_timed
    )
    return result


@pytest.fixture
def in_process(monkeypatch):
    """Run child-process calls in the test process, since process startup would dominate the test time."""

    def call_in_process(function, *args, on_poll=None):
        module, _, name = function.partition(":")
        return getattr(importlib.import_module(module), name)(*args)

    monkeypatch.setattr(child_process, "call_function", call_in_process)
