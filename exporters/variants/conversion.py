"""Converts a prepared ONNX model to ncnn or LiteRT in a child process, and caches the result or the failure."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from exporters import cache, child_process
from exporters.errors import ExportError
from exporters.model import HashedFile, Model
from exporters.variants.tool_packages import ensure_tool_packages

LogFunction = Callable[[str], None]

PNNX_REQUIREMENT = "pnnx==20261020"
ONNX2TF_REQUIREMENT = "onnx2tf==2.6.9"
ONNX2TF_PYTHON_VERSION = "3.12"
LITERT_REQUIREMENTS = ("ai-edge-litert", "backports.strenum", "flatbuffers")

_conversion_lock = threading.Lock()  # devices share one conversion


@dataclass(frozen=True)
class TensorMapping:
    """How an input or output of the original model appears in the converted one."""

    name: str  # in the converted model
    axes: tuple[int, ...] | None = None  # transposes an original input, or a converted output
    shape: tuple[int, ...] | None = None  # of an original output, in one call


@dataclass(frozen=True)
class Conversion:
    """The record of a cache entry. Inputs and outputs are in the original model's order."""

    filenames: tuple[str, ...] = ()  # the first is the file to open
    inputs: tuple[TensorMapping, ...] = ()
    outputs: tuple[TensorMapping, ...] = ()
    error: str | None = None


@dataclass(frozen=True)
class ConvertedModel:
    conversion: Conversion
    files: dict[str, HashedFile] = field(default_factory=dict)


def convert_to_ncnn(model: Model, log_message: LogFunction, update_status: LogFunction) -> ConvertedModel:
    """ncnn has no batch axis, so the result takes one image."""
    if model.batch > 1 and not model.resizable:
        raise ExportError(f"ncnn runs one image per call, but the graph fixes its batch size at {model.batch}")

    def find_tools() -> tuple[object, ...]:
        return (ensure_tool_packages([PNNX_REQUIREMENT], log_message, with_dependencies=False),)

    return _convert_model(model, 1, "ncnn", PNNX_REQUIREMENT, find_tools, update_status)


def convert_to_litert(model: Model, log_message: LogFunction, update_status: LogFunction) -> ConvertedModel:
    """The result takes exactly `model.batch` images."""

    def find_tools() -> tuple[object, ...]:
        python = _find_python(ONNX2TF_PYTHON_VERSION)
        converter_packages = ensure_tool_packages([ONNX2TF_REQUIREMENT], log_message, python)
        return python, converter_packages, ensure_litert_packages(log_message)

    return _convert_model(model, model.batch, "litert", ONNX2TF_REQUIREMENT, find_tools, update_status)


def ensure_litert_packages(log_message: LogFunction) -> Path:
    return ensure_tool_packages(LITERT_REQUIREMENTS, log_message, with_dependencies=False)


def _convert_model(
    model: Model,
    batch: int,
    runtime: str,
    converter: str,
    find_tools: Callable[[], tuple[object, ...]],
    update_status: LogFunction,
) -> ConvertedModel:
    from exporters.inputs.sizing import resize_batch

    entry = cache.get_entry_directory("conversions", converter, model.sha256, resize_batch(model.inputs, batch))
    with _conversion_lock:
        conversion = cache.read_record(entry, Conversion)
        if conversion is None:
            tools = find_tools()
            with cache.create_temp_directory() as directory:
                conversion = child_process.call_function(
                    f"exporters.variants.to_{runtime}:convert_model",
                    *(model, directory, *tools),
                    on_poll=lambda: update_status(f"converting {model.name} for {runtime}"),
                )
                cache.write_record(directory, conversion)
                cache.publish_entry(directory, entry)
    if conversion.error:
        raise ExportError(f"{converter.replace('==', ' ')} cannot convert it for {runtime}: {conversion.error}")
    return ConvertedModel(conversion, {name: HashedFile.from_path(entry / name) for name in conversion.filenames})


def _find_python(version: str) -> str:
    """Return an interpreter of `version` that is this one, is on PATH, or was installed by uv or pyenv."""
    import uv

    if sys.version.startswith(f"{version}."):
        return sys.executable
    command = [uv.find_uv_bin(), "python", "find", "--managed-python", "--no-project", version]
    managed_path = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    pyenv_paths = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob(f"versions/{version}.*/bin/python")
    for path in filter(None, (shutil.which(f"python{version}"), managed_path, *map(str, sorted(pyenv_paths)))):
        # A pyenv shim exists even if its version is not active.
        if subprocess.run([path, "-c", ""], capture_output=True, check=False).returncode == 0:
            return path
    raise ExportError(
        f"its converter onnx2tf needs Python {version} on this machine; install it with `uv python install {version}` "
        "(uv is installed beside `bench`) or with your package manager"
    )
