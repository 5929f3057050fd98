"""Reads the inputs of an ncnn .param file, which is text with one layer per line."""

from pathlib import Path

from exporters.errors import ModelError
from exporters.graph.signature import InputSignature

MAGIC_NUMBER = "7767517"
SIZE_KEYS = ("2", "11", "1", "0")  # channels, depth, height and width of an Input layer
INT8_SCALE_KEY = "8"
QUANTIZABLE_LAYERS = ("Convolution", "ConvolutionDepthWise", "InnerProduct")


def find_weights(param_path: Path) -> Path:
    for path in param_path.parent.iterdir():
        if path.stem == param_path.stem and path.suffix.lower() == ".bin" and path.is_file():
            return path
    raise ModelError(f"{param_path} has no weights; put {param_path.stem}.bin beside it")


def read_signature(path: Path) -> tuple[tuple[InputSignature, ...], str]:
    """Return the inputs, each with a leading batch axis of 1, and the precision of the weights."""
    lines = [line.split() for line in path.read_text("utf-8", "replace").splitlines() if line.strip()]
    if lines[:1] != [[MAGIC_NUMBER]]:
        raise ModelError(f"{path} is not an ncnn text model, whose first line is {MAGIC_NUMBER}; convert it again")
    layers = lines[2:]
    if not layers or lines[1][0] != str(len(layers)) or any(len(fields) < 5 for fields in layers):
        raise ModelError(f"{path} is truncated or damaged: its header does not match its layers; copy it again")
    inputs, precision = [], "f32"
    for layer_type, *fields in layers:
        parameters = {key: value for key, _, value in (field.partition("=") for field in fields[3:]) if value}
        if layer_type == "Input":
            sizes = [int(size) for key in SIZE_KEYS if (size := parameters.get(key, "0")).isdigit() and int(size)]
            inputs.append(InputSignature(fields[3], "float32", (1, *sizes) if sizes else None))
        elif layer_type in QUANTIZABLE_LAYERS and parameters.get(INT8_SCALE_KEY, "0") != "0":
            precision = "int8"
    return tuple(inputs), precision
