"""Converts a model to LiteRT with onnx2tf, and verifies the result. Runs in a child process."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from exporters import cache
from exporters.graph import graphs, tolerance
from exporters.model import Model
from exporters.variants.conversion import Conversion, TensorMapping
from exporters.variants.static_graph import ConversionError, StaticGraph, create_static_graph, run_converter

FILENAME = "model.tflite"


def convert_model(
    model: Model, output_directory: Path, python: str, converter_packages: Path, litert_packages: Path
) -> Conversion:
    """Try channels-last inputs, which LiteRT's kernels use, and then the original layout."""
    sys.path.append(str(litert_packages))
    errors = []
    with cache.create_temp_directory() as directory:
        try:
            graph = create_static_graph(model, model.batch, directory)
        except ConversionError as error:
            return Conversion(error=str(error))
        _replace_batch_normalizations(graph.model)
        _rename_interface(graph.model.graph)
        onnx.save(graph.model, directory / "graph.onnx")
        names = [f"in{index}" for index, array in enumerate(graph.feed.values()) if array.ndim > 2]
        for kept_names in dict.fromkeys([(), tuple(names)]):
            path = directory / "graph_float32.tflite"
            command = [python, "-S", "-P", "-m", "onnx2tf", "-i", "graph.onnx", "-o", ".", "--not_use_onnxsim", "-n"]
            try:
                path.unlink(missing_ok=True)
                environment = {"PYTHONPATH": str(converter_packages), "ORT_DISABLE_TELEMETRY": "1"}
                run_converter([*command, *(["-kat", *kept_names] if kept_names else [])], path, environment)
                conversion = _map_tensors(path, graph, model, kept_names)
            except ConversionError as error:
                errors.append(str(error))
            else:
                shutil.move(path, output_directory / FILENAME)
                return conversion
    return Conversion(error=errors[0])


def _replace_batch_normalizations(model: onnx.ModelProto) -> None:
    """onnx2tf drops some activations next to a BatchNormalization, but converts a depthwise 1x1 Conv correctly."""
    graph, constants = model.graph, graphs.get_constants(model.graph)
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.value_info, *graph.input)}
    for node in graph.node:
        is_foldable = ranks.get(node.input[0]) == 4 and constants.keys() >= set(node.input[1:]) if node.input else False
        if node.op_type == "BatchNormalization" and is_foldable:
            scale, bias, mean, variance = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            factor = scale / np.sqrt(variance + graphs.get_attribute(node, "epsilon", 1e-5))
            arrays = {
                f"{node.output[0]}_weight": factor.reshape(-1, 1, 1, 1),
                f"{node.output[0]}_bias": bias - mean * factor,
            }
            graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
            inputs = [node.input[0], *arrays]
            node.CopyFrom(
                helper.make_node("Conv", inputs, node.output[:1], node.name, group=len(factor), kernel_shape=[1, 1])
            )


def _rename_interface(graph: onnx.GraphProto) -> None:
    """Name the inputs in0, in1... and the outputs out0, out1..., since onnx2tf alters names and their order."""
    names = {value.name: f"out{index}" for index, value in enumerate(graph.output)}
    names |= {value.name: f"in{index}" for index, value in enumerate(graphs.get_fed_inputs(graph))}
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graphs.walk_nodes(graph.node):
        for tensor_names in (node.input, node.output):
            tensor_names[:] = [names.get(name, name) for name in tensor_names]


def _map_tensors(path: Path, graph: StaticGraph, model: Model, kept_names: Sequence[str]) -> Conversion:
    """Find the layout of each input and output by running the converted file. Raise ConversionError if it is wrong."""
    from ai_edge_litert.interpreter import Interpreter

    try:
        interpreter = Interpreter(str(path))
        interpreter.allocate_tensors()
        details: dict[str, Any] = {item["name"]: item for item in interpreter.get_input_details()}
        inputs = []
        for index, array in enumerate(graph.feed.values()):
            name, axes = f"in{index}", (0, *range(2, array.ndim), 1)
            is_transposed = array.ndim > 2 and name not in kept_names
            is_transposed = is_transposed and tuple(details[name]["shape"]) == array.transpose(axes).shape
            inputs.append(TensorMapping(name, axes if is_transposed else None))
            interpreter.set_tensor(details[name]["index"], array.transpose(axes) if is_transposed else array)
        interpreter.invoke()
        outputs = {item["name"]: interpreter.get_tensor(item["index"]) for item in interpreter.get_output_details()}
        noise_floors = model.noise_floors or [0.0] * len(graph.expected_outputs)
        mappings = [
            _map_output(index, outputs[f"out{index}"], expected, noise_floors[index], bool(model.inexact))
            for index, expected in enumerate(graph.expected_outputs)
        ]
    except (ValueError, RuntimeError, KeyError) as error:
        raise ConversionError(f"the result does not run ({' '.join(str(error).split())[:200]})") from error
    return Conversion((FILENAME,), tuple(inputs), tuple(mappings))


def _map_output(
    index: int, actual: np.ndarray, expected: np.ndarray, noise_floor: float, is_inexact: bool
) -> TensorMapping:
    layouts = [None, (0, actual.ndim - 1, *range(1, actual.ndim - 1))] if actual.ndim > 2 else [None]
    errors = {
        axes: tolerance.compute_relative_error(array.astype(np.float32), expected.astype(np.float32), noise_floor)
        for axes in layouts
        if (array := actual.transpose(axes) if axes else actual).shape == expected.shape
    }
    if not errors:
        raise ConversionError(f"output {index + 1} has the shape {actual.shape}, not {expected.shape}")
    axes = min(errors, key=errors.__getitem__)
    if errors[axes] > (tolerance.MAX_INEXACT_CONVERSION_ERROR if is_inexact else tolerance.FLOAT32_TOLERANCE):
        raise ConversionError(f"output {index + 1} differs from the original's by {errors[axes]:.2g} of its scale")
    return TensorMapping(f"out{index}", axes, expected.shape)
