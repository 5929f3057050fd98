"""Prepares a model for a converter: static shapes, folded constants and a sample to verify with. Runs in a child."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from exporters.child_process import TIMEOUT_SECONDS, to_single_line
from exporters.graph import graphs
from exporters.graph.shapes import Feed
from exporters.inputs import trial_inputs
from exporters.model import Model


class ConversionError(Exception):
    """The converter cannot translate this graph, so another attempt would fail too."""


@dataclass(frozen=True)
class StaticGraph:
    model: onnx.ModelProto
    feed: Feed  # in the order of the graph's inputs
    expected_outputs: list[np.ndarray]  # of the original model


def create_static_graph(model: Model, batch: int, directory: Path) -> StaticGraph:
    """Return `model` at a fixed batch size, after onnxruntime's portable optimizations."""
    import onnxruntime

    feed = trial_inputs.create_feeds(model.inputs, {key: file.path for key, file in model.files.items()}, batch)
    expected_outputs = graphs.create_session(model.path).run(None, feed)
    if not all(isinstance(output, np.ndarray) for output in expected_outputs):
        raise ConversionError("an output is a sequence or a map, not a tensor")
    graph_model = onnx.load(model.path)
    graphs.clear_shapes(graph_model)
    values = [*graphs.get_fed_inputs(graph_model.graph), *graph_model.graph.output]
    arrays = [*(feed[value.name] for value in values[: len(feed)]), *expected_outputs]
    for value, array in zip(values, arrays, strict=True):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, array.shape))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    options.log_severity_level = 3
    try:
        onnxruntime.InferenceSession(graph_model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except graphs.RUNTIME_ERRORS as error:
        cause = to_single_line(str(error).rpartition("] ")[2])
        raise ConversionError(f"it needs static shapes, with which the graph is invalid ({cause})") from error
    optimized = onnx.load(options.optimized_model_filepath)
    used_domains = {"", *(node.domain for node in graphs.iter_nodes(optimized))}
    opsets = [opset for opset in optimized.opset_import if opset.domain in used_domains]
    del optimized.opset_import[:]
    optimized.opset_import.extend(opsets)
    return StaticGraph(onnx.shape_inference.infer_shapes(optimized), feed, expected_outputs)


def run_converter(command: Sequence[str | Path], output_path: Path, environment: Mapping[str, str]) -> None:
    """Run `command` in the directory of `output_path`. Raise ConversionError unless it writes that file."""
    process = subprocess.run(
        command,
        cwd=output_path.parent,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=TIMEOUT_SECONDS / 3,
        check=False,
    )
    if process.returncode == -9:
        raise MemoryError("the system killed the converter")
    if process.returncode or not output_path.exists():
        last_line = process.stdout.strip().rpartition("\n")[2].replace(str(output_path.parent), ".")
        status = f"signal {-process.returncode}" if process.returncode < 0 else f"exit code {process.returncode}"
        raise ConversionError(to_single_line(f"it ended with {status} ({last_line[:200]})"))
