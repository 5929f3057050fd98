"""Runs an ONNX model in cache-sized tiles, on parallel streams. Needs only numpy and onnxruntime.

`bench tune` measures this file and copies it, as run.py, next to model.onnx and settings.json:

    from run import Runner
    runner = Runner.load()
    scores = runner(images)  # any batch size

`python run.py [INPUT.npy]` checks that the model runs on this machine.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported

import onnxruntime

Array = np.ndarray[Any, Any]
Feeds = Mapping[str, Array]

LOG_SEVERITY_ERROR = 3  # onnxruntime's log level


@dataclass(frozen=True)
class Settings:
    """The contents of settings.json. The default values equal onnxruntime's defaults."""

    threads: int  # intra-op threads per stream
    streams: int = 1  # number of tiles that run concurrently
    tile: int = 0  # images per session call; 0 disables tiling
    multiple: int = 1  # the graph requires a batch size that is a multiple of this value
    fixed: bool = False  # every call has exactly `tile` images, set as a free dimension override
    spinning: bool = True  # idle threads poll for work
    arena: bool = True  # freed memory is kept for the next call
    memory_pattern: bool = True  # all tensors of a call are allocated in one block
    providers: tuple[str, ...] = ("CPUExecutionProvider",)
    input_axes: Mapping[str, int] = field(default_factory=dict, hash=False)  # batch axes; other inputs are not split
    output_axes: Mapping[str, int] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "providers", tuple(self.providers))  # JSON has only lists
        if min(self.threads, self.streams, self.multiple) < 1 or self.tile < 0:
            raise ValueError("threads, streams and multiple must be at least 1, and tile at least 0")
        if self.tile % self.multiple:
            raise ValueError(f"tile ({self.tile}) must be a multiple of {self.multiple}")
        if self.fixed and not self.tile:
            raise ValueError("fixed=True requires a tile size greater than 0")
        if self.changes_batch_size and not self.input_axes:
            raise ValueError("tiling requires input_axes, the batch axis of each input")

    @property
    def changes_batch_size(self) -> bool:
        """True if the graph may run at a different batch size than the caller's."""
        return self.tile > 0 or self.multiple > 1


def open_session(path: str | Path, settings: Settings, options: Any = None) -> Any:
    """Return an InferenceSession that uses exactly `settings.providers`. `options` is the base SessionOptions."""
    _require_providers(settings, onnxruntime.get_available_providers())
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = LOG_SEVERITY_ERROR
    options.intra_op_num_threads = settings.threads
    options.enable_cpu_mem_arena = settings.arena
    options.enable_mem_pattern = settings.memory_pattern
    if not settings.spinning:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if settings.fixed:
        for name in _get_batch_dimension_names(path, settings):
            options.add_free_dimension_override_by_name(name, settings.tile)
    session = onnxruntime.InferenceSession(str(path), options, providers=list(settings.providers), enable_fallback=0)
    session.disable_fallback()
    _require_providers(settings, session.get_providers())  # onnxruntime only warns if a provider fails to start
    return session


def _require_providers(settings: Settings, available_providers: list[str]) -> None:
    for provider in settings.providers:
        if provider not in available_providers:
            raise ValueError(
                f"onnxruntime cannot use {provider} on this machine; it has {', '.join(available_providers)}"
            )


def _get_batch_dimension_names(path: str | Path, settings: Settings) -> set[str]:
    """Return the symbolic names of the batch dimensions, read from an unoptimized session of the model at `path`."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    inputs = open_session(path, Settings(threads=1, arena=False), options).get_inputs()
    sizes = [
        argument.shape[settings.input_axes[argument.name]]
        for argument in inputs
        if argument.name in settings.input_axes
    ]
    return {size for size in sizes if isinstance(size, str)}


def _slice_axis(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


class Runner:
    """Runs a model at any batch size. Every call returns newly allocated arrays."""

    def __init__(self, model_path: str | Path, settings: Settings) -> None:
        self.settings = settings
        # One session per stream keeps the stream's working memory in the cache of its core.
        self._sessions = [open_session(model_path, settings) for _ in range(settings.streams if settings.tile else 1)]
        self.session = self._sessions[0]
        self.input_names: list[str] = [argument.name for argument in self.session.get_inputs()]
        self.output_names: list[str] = [argument.name for argument in self.session.get_outputs()]
        outputs_without_axis = [name for name in self.output_names if name not in settings.output_axes]
        if settings.changes_batch_size and outputs_without_axis:
            raise ValueError(
                f"tiling requires output_axes to specify the batch axis of {', '.join(outputs_without_axis)}"
            )
        self._executor = ThreadPoolExecutor(settings.streams)  # threads start lazily; the caller runs a stream too

    @classmethod
    def load(cls, folder: str | Path = Path(__file__).parent) -> Runner:
        """Load model.onnx and settings.json from a tuned directory, by default the one that contains this file."""
        settings = json.loads((Path(folder) / "settings.json").read_text(encoding="utf-8-sig"))
        return cls(Path(folder) / "model.onnx", Settings(**settings))

    def __call__(self, array: Array) -> Any:
        """Run a single-input model on `array`. Return its output, or a list if it has several outputs."""
        if len(self.input_names) != 1:
            raise ValueError(f"this model takes {', '.join(self.input_names)}; pass them to run() by name")
        outputs = self.run({self.input_names[0]: array})
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, feeds: Feeds) -> list[Any]:
        """Run the model on `feeds` and return all outputs in graph order."""
        if not self.settings.changes_batch_size:
            return list(self.session.run(self.output_names, feeds))
        batch_size = self._get_batch_size(feeds)
        tiles = self._split_into_tiles(feeds, batch_size)
        results = self._run_tiles(tiles)
        outputs = []
        for name, tile_outputs in zip(self.output_names, zip(*results)):
            axis = self.settings.output_axes[name]
            output = tile_outputs[0] if len(tile_outputs) == 1 else np.concatenate(tile_outputs, axis)
            outputs.append(output if output.shape[axis] == batch_size else _slice_axis(output, axis, 0, batch_size))
        return outputs

    def _get_batch_size(self, feeds: Feeds) -> int:
        sizes = {}
        for name, axis in self.settings.input_axes.items():
            if name not in feeds:
                raise ValueError(f"the input {name} is missing; this model takes {', '.join(self.input_names)}")
            sizes[name] = feeds[name].shape[axis]
        if len(set(sizes.values())) > 1 or 0 in sizes.values():
            raise ValueError(f"the inputs must share one batch size, of at least 1, but have {sizes}")
        return int(max(sizes.values()))

    def _split_into_tiles(self, feeds: Feeds, batch_size: int) -> list[Feeds]:
        """Return the feeds of each tile. The last tile is padded with copies of the last image, a valid input."""
        settings = self.settings
        tile_size = settings.tile or batch_size
        tiles = [dict(feeds) for _ in range(0, batch_size, tile_size)]
        padding_count = -batch_size % (settings.tile if settings.fixed else settings.multiple)
        for name, axis in settings.input_axes.items():
            for index, tile in enumerate(tiles):
                tile[name] = _slice_axis(feeds[name], axis, index * tile_size, (index + 1) * tile_size)
            if padding_count:
                last_tile = tiles[-1][name]
                tiles[-1][name] = last_tile.take(np.arange(last_tile.shape[axis] + padding_count), axis, mode="clip")
        return list(tiles)

    def _run_tiles(self, tiles: list[Feeds]) -> list[Any]:
        """Return the outputs of each tile. Streams share one queue, so that a slow core does not delay the others."""
        results: list[Any] = [None] * len(tiles)
        pending_indices = iter(range(len(tiles)))  # next() on it is atomic

        def run_pending_tiles(session: Any, indices: Iterator[int]) -> None:
            for index in indices:
                results[index] = session.run(self.output_names, tiles[index])

        futures = [
            self._executor.submit(run_pending_tiles, session, pending_indices)
            for session in self._sessions[1 : len(tiles)]
        ]
        try:
            run_pending_tiles(self.session, pending_indices)
        finally:
            for future in futures:
                if not future.cancel():
                    future.result()
        return results


def _create_zero_input(model_input: Any) -> Array:
    """Return a zero array for `model_input`, with size 1 for each dynamic dimension."""
    element_type = model_input.type[len("tensor(") : -1]
    dtype = {"float": "float32", "double": "float64"}.get(element_type, element_type)
    return np.zeros([size if isinstance(size, int) else 1 for size in model_input.shape], dtype)


def main(arguments: list[str]) -> None:
    """Run the model once on the .npy files in `arguments`, or on zeros if there are none, and print the outputs."""
    try:
        runner = Runner.load()
        names = runner.input_names
        if arguments and len(arguments) != len(names):
            raise ValueError(f"pass one .npy file for each input: {', '.join(names)}")
        arrays = [np.load(path) for path in arguments] or [
            _create_zero_input(argument) for argument in runner.session.get_inputs()
        ]
        outputs = runner.run(dict(zip(names, arrays)))
    except Exception as error:  # onnxruntime's errors share no narrower base class
        hint = "" if arguments else "\nTo try real inputs: python run.py INPUT.npy"
        sys.exit(f"error: {error}{hint}")
    for name, output in zip(runner.output_names, outputs):
        print(f"{name}: shape {np.shape(output)}\n{output}")


if __name__ == "__main__":
    main(sys.argv[1:])
