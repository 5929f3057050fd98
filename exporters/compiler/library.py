"""Returns a model's compiled library from the cache, and compiles it if it is missing."""

from collections.abc import Callable
from pathlib import Path

from exporters import cache, child_process
from exporters.compiler.targets import Target
from exporters.errors import ExportError
from exporters.model import HashedFile, Model
from exporters.variants.tool_packages import ensure_tool_packages

MANIFEST_FILENAME = "network.json"
LIBRARY_FILENAME = "network.so"
LINKER_REQUIREMENT = "ziglang==0.17.1"


def ensure_compiler(halide_version: str, log_message: Callable[[str], None]) -> Path:
    """Return the directory that holds Halide and the linker. They need no other package than the controller's NumPy."""
    return ensure_tool_packages([f"halide=={halide_version}", LINKER_REQUIREMENT], log_message, with_dependencies=False)


def ensure_library(
    model: Model, target: Target, core_count: int, halide_version: str, log_message: Callable[[str], None]
) -> dict[str, HashedFile]:
    """Return the library and its manifest, by file name. Raises ExportError if the model is not supported."""
    for tensor in model.inputs:
        if tensor.batch_axis:
            raise ExportError(
                f"halide cannot compile input {tensor.name!r}, whose batch axis is {tensor.batch_axis} instead of 0; "
                "use another --runtime"
            )
    input_shapes = {tensor.name: tensor.shape for tensor in model.inputs}
    directory = cache.get_entry_directory("compiled", model.sha256, input_shapes, target, core_count, halide_version)
    if not cache.is_intact(directory):
        arguments = model.path, input_shapes, target, core_count, ensure_compiler(halide_version, log_message)
        with cache.create_temp_directory() as temp_directory:
            child_process.call_function("exporters.compiler.build:compile_file", *arguments, temp_directory)
            cache.publish_entry(temp_directory, directory)
    return {name: HashedFile.from_path(directory / name) for name in (MANIFEST_FILENAME, LIBRARY_FILENAME)}
