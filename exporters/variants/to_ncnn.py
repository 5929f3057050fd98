"""Converts a model to ncnn with pnnx. Runs in a child process."""

import re
import shutil
from pathlib import Path

import onnx

from exporters import cache
from exporters.model import Model
from exporters.variants.conversion import Conversion, TensorMapping
from exporters.variants.static_graph import ConversionError, create_static_graph, run_converter

FILENAMES = ("model.param", "model.bin")
_PNNX_TYPES = {"float32": "f32", "int32": "i32", "int64": "i64"}


def convert_model(model: Model, output_directory: Path, pnnx_packages: Path) -> Conversion:
    try:
        with cache.create_temp_directory() as directory:
            return _run_pnnx(model, directory, output_directory, pnnx_packages)
    except ConversionError as error:
        return Conversion(error=str(error))


def _run_pnnx(model: Model, directory: Path, output_directory: Path, pnnx_packages: Path) -> Conversion:
    if unsupported := next((tensor for tensor in model.inputs if tensor.dtype not in _PNNX_TYPES), None):
        raise ConversionError(f"input {unsupported.name!r} is {unsupported.dtype}, which ncnn does not take")
    if model.inexact == "quantised":
        raise ConversionError("it does not read quantised ONNX; convert the float model")
    graph = create_static_graph(model, 1, directory)
    onnx.save(graph.model, directory / "graph.onnx")
    shapes = (f"[{','.join(map(str, array.shape))}]{_PNNX_TYPES[array.dtype.name]}" for array in graph.feed.values())
    executable = next((pnnx_packages / "pnnx").glob("pnnx*"))
    param_path = directory / "graph.ncnn.param"
    run_converter([executable, "graph.onnx", f"inputshape={','.join(shapes)}", "fp16=0"], param_path, {})
    # pnnx leaves an operator that ncnn lacks under its PyTorch or ONNX name, and still exits with code 0.
    if match := re.search(r"^(\w+(\.|::)[\w.:]+) ", param_path.read_text(errors="replace"), re.MULTILINE):
        raise ConversionError(f"ncnn has no layer for {match[1]}")
    for source, name in zip((param_path, param_path.with_suffix(".bin")), FILENAMES, strict=True):
        shutil.move(source, output_directory / name)
    return Conversion(
        FILENAMES,
        tuple(TensorMapping(f"in{index}") for index in range(len(graph.feed))),
        tuple(TensorMapping(f"out{index}", shape=array.shape) for index, array in enumerate(graph.expected_outputs)),
    )
