"""Compiles and links a library. This runs in a child process, because an error in LLVM aborts the process."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import onnx

from exporters import cache
from exporters.child_process import to_single_line
from exporters.compiler.library import LIBRARY_FILENAME, MANIFEST_FILENAME
from exporters.compiler.network import Network, read_network
from exporters.compiler.schedule import Schedule, choose_schedule
from exporters.compiler.stages import build_stages
from exporters.compiler.targets import Target
from exporters.errors import ExportError
from exporters.graph import graphs
from exporters.graph.shapes import Shape

FUNCTION_NAME = "run_network"


def compile_file(
    model_path: Path,
    input_shapes: Mapping[str, Shape],
    target: Target,
    core_count: int,
    tool_directory: Path,
    output_directory: Path,
) -> None:
    network = read_network(graphs.normalize_model(onnx.load(model_path, format="protobuf")), input_shapes)
    schedule = choose_schedule(build_stages(network), target, network.batch, core_count)
    write_library(network, schedule, target, network.batch < core_count, tool_directory, output_directory)


def write_library(
    network: Network,
    schedule: Schedule,
    target: Target,
    split_stages: bool,
    tool_directory: Path,
    output_directory: Path,
) -> None:
    """Write the library and its manifest. `tool_directory` holds the halide and ziglang packages."""
    if str(tool_directory) not in sys.path:
        sys.path.insert(0, str(tool_directory))
    import halide as hl

    from exporters.compiler.pipeline import PipelineBuilder

    pipeline = PipelineBuilder(network, schedule, target, split_stages)
    with cache.create_temp_directory() as temp_directory:
        object_path = temp_directory / "network.o"
        halide_target = hl.Target(f"{target.halide_target}-no_asserts-no_bounds_query")
        pipeline.output.compile_to_object(str(object_path), [pipeline.input], FUNCTION_NAME, halide_target)
        _link_library(object_path, target, tool_directory, output_directory / LIBRARY_FILENAME)
    manifest = {
        "library": LIBRARY_FILENAME,
        "function": FUNCTION_NAME,
        "arch": target.arch,
        "features": target.features,
        "tile": schedule.tile,
        "input_shape": network.input_shape,
        "output_shapes": network.output_shapes,
    }
    (output_directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))


def ensure_linker_cache(tool_directory: Path) -> Path:
    """Return the cache directory of the linker in `tool_directory`. It is one entry, so it is evicted as a whole."""
    # Unlike get_entry_directory, this key omits edge-bench's version, on which the linker's files do not depend.
    directory = cache.get_cache_root() / "linker" / hashlib.sha256(bytes(tool_directory)).hexdigest()[:32]
    if not cache.is_intact(directory):
        with cache.create_temp_directory() as empty_directory:
            cache.publish_entry(empty_directory, directory)
    return directory


def _link_library(object_path: Path, target: Target, tool_directory: Path, library_path: Path) -> None:
    linker = [sys.executable, "-P", "-m", "ziglang", "cc", "-target", target.linker_target, "-shared", "-s"]
    linker_cache = str(ensure_linker_cache(tool_directory))
    settings = {"PYTHONPATH": str(tool_directory), "ZIG_GLOBAL_CACHE_DIR": linker_cache}
    result = subprocess.run(
        [*linker, str(object_path), "-o", str(library_path)],
        env=os.environ | settings | {"ZIG_LOCAL_CACHE_DIR": linker_cache},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise ExportError(f"cannot link the library for {target.name}: {to_single_line(result.stderr)}")
