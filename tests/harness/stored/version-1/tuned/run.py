"""Runs an ONNX model in cache-sized tiles, on parallel streams. Needs only numpy and onnxruntime.

`bench tune` times this file and copies it, as run.py, next to model.onnx and settings.json:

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

ERRORS_ONLY = 3  # onnxruntime's log level


@dataclass(frozen=True)
class Settings:
    """How to run a model. With only `threads` given, these are onnxruntime's own defaults."""

    threads: int  # that share each operator, per stream
    streams: int = 1  # tiles that run at the same time
    tile: int = 0  # images per call of the graph; 0: the whole batch
    multiple: int = 1  # the graph takes only batches that are a multiple of this
    fixed: bool = False  # the graph always gets exactly `tile` images, and onnxruntime is told so
    spinning: bool = True  # idle threads poll for work
    arena: bool = True  # freed memory is kept for the next call
    memory_pattern: bool = True  # all of a call's tensors are planned into one block
    providers: tuple[str, ...] = ("CPUExecutionProvider",)
    input_axes: Mapping[str, int] = field(default_factory=dict, hash=False)  # batch axes; others are passed whole
    output_axes: Mapping[str, int] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "providers", tuple(self.providers))  # JSON has only lists
        if min(self.threads, self.streams, self.multiple) < 1 or self.tile < 0:
            raise ValueError("threads, streams and multiple must be at least 1, and tile at least 0")
        if self.tile % self.multiple:
            raise ValueError(f"tile ({self.tile}) must be a multiple of {self.multiple}")
        if self.fixed and not self.tile:
            raise ValueError("a fixed batch needs a tile size")
        if self.splits and not self.input_axes:
            raise ValueError("tiles need input_axes, the batch axis of each input")

    @property
    def splits(self) -> bool:
        """Whether the graph may see another batch size than the caller's."""
        return self.tile > 0 or self.multiple > 1


def open_session(path: str | Path, settings: Settings, options: Any = None) -> Any:
    """An InferenceSession on exactly the providers asked for. `options` is a SessionOptions to start from."""
    available = onnxruntime.get_available_providers()
    _require_providers(settings, available)
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = ERRORS_ONLY
    options.intra_op_num_threads = settings.threads
    options.enable_cpu_mem_arena = settings.arena
    options.enable_mem_pattern = settings.memory_pattern
    if not settings.spinning:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if settings.fixed:
        for name in _batch_names(path, settings):
            options.add_free_dimension_override_by_name(name, settings.tile)
    session = onnxruntime.InferenceSession(str(path), options, providers=list(settings.providers), enable_fallback=0)
    session.disable_fallback()
    _require_providers(settings, session.get_providers())  # one that fails to start is dropped with only a warning
    return session


def _require_providers(settings: Settings, working: list[str]) -> None:
    for provider in settings.providers:
        if provider not in working:
            raise ValueError(f"onnxruntime cannot use {provider} on this machine; it has {', '.join(working)}")


def _batch_names(path: str | Path, settings: Settings) -> set[str]:
    """What the graph calls its batch dimensions. Only a session can tell, so a cheap one is opened."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    inputs = open_session(path, Settings(threads=1, arena=False), options).get_inputs()
    sizes = [each.shape[settings.input_axes[each.name]] for each in inputs if each.name in settings.input_axes]
    return {size for size in sizes if isinstance(size, str)}


def _span(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


class Runner:
    """A model that takes any batch size and returns new arrays."""

    def __init__(self, model_path: str | Path, settings: Settings) -> None:
        self.settings = settings
        # With a session of its own, a stream's scratch memory stays in its own core's cache.
        self._sessions = [open_session(model_path, settings) for _ in range(settings.streams if settings.tile else 1)]
        self.session = self._sessions[0]
        self.input_names: list[str] = [each.name for each in self.session.get_inputs()]
        self.output_names: list[str] = [each.name for each in self.session.get_outputs()]
        unknown = [name for name in self.output_names if name not in settings.output_axes]
        if settings.splits and unknown:
            raise ValueError(f"tiles need output_axes to give the batch axis of {', '.join(unknown)}")
        self._helpers = ThreadPoolExecutor(settings.streams)  # threads start on first use; the caller is a stream too

    @classmethod
    def load(cls, folder: str | Path = Path(__file__).parent) -> Runner:
        """The model.onnx of a tuned folder, with its settings.json."""
        settings = json.loads((Path(folder) / "settings.json").read_text(encoding="utf-8-sig"))
        return cls(Path(folder) / "model.onnx", Settings(**settings))

    def __call__(self, array: Array) -> Any:
        """Run a model that has one input. Returns its output, or a list if it has several."""
        if len(self.input_names) != 1:
            raise ValueError(f"this model takes {', '.join(self.input_names)}; pass them to run() by name")
        outputs = self.run({self.input_names[0]: array})
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, feeds: Feeds) -> list[Any]:
        """All outputs, in the graph's order."""
        if not self.settings.splits:
            return list(self.session.run(self.output_names, feeds))
        batch = self._batch_of(feeds)
        tiles = self._cut(feeds, batch)
        results = self._run_tiles(tiles)
        outputs = []
        for name, parts in zip(self.output_names, zip(*results)):
            axis = self.settings.output_axes[name]
            whole = parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
            outputs.append(whole if whole.shape[axis] == batch else _span(whole, axis, 0, batch))
        return outputs

    def _batch_of(self, feeds: Feeds) -> int:
        sizes = {}
        for name, axis in self.settings.input_axes.items():
            if name not in feeds:
                raise ValueError(f"the input {name} is missing; this model takes {', '.join(self.input_names)}")
            sizes[name] = feeds[name].shape[axis]
        if len(set(sizes.values())) > 1 or 0 in sizes.values():
            raise ValueError(f"the inputs must share one batch size, of at least 1, but have {sizes}")
        return int(max(sizes.values()))

    def _cut(self, feeds: Feeds, batch: int) -> list[Feeds]:
        """The feeds of each tile. The last is filled up with copies of the last image, which is a valid input."""
        settings = self.settings
        step = settings.tile or batch
        tiles = [dict(feeds) for _ in range(0, batch, step)]
        spare = -batch % (settings.tile if settings.fixed else settings.multiple)
        for name, axis in settings.input_axes.items():
            for index, tile in enumerate(tiles):
                tile[name] = _span(feeds[name], axis, index * step, (index + 1) * step)
            if spare:
                last = tiles[-1][name]
                tiles[-1][name] = last.take(np.arange(last.shape[axis] + spare), axis, mode="clip")
        return list(tiles)

    def _run_tiles(self, tiles: list[Feeds]) -> list[Any]:
        """Each stream takes the next tile when it is free, so a slow or late core holds nobody up."""
        results: list[Any] = [None] * len(tiles)
        waiting = iter(range(len(tiles)))  # next() on it is atomic

        def drain(session: Any, indices: Iterator[int]) -> None:
            for index in indices:
                results[index] = session.run(self.output_names, tiles[index])

        jobs = [self._helpers.submit(drain, session, waiting) for session in self._sessions[1 : len(tiles)]]
        try:
            drain(self.session, waiting)
        finally:
            for job in jobs:
                if not job.cancel():
                    job.result()
        return results


def _zeros(described: Any) -> Array:
    """A stand-in for an input, with 1 for each size that the graph leaves open."""
    element = described.type[len("tensor(") : -1]
    dtype = {"float": "float32", "double": "float64"}.get(element, element)
    return np.zeros([size if isinstance(size, int) else 1 for size in described.shape], dtype)


def main(arguments: list[str]) -> None:
    """Run the folder's model once, on one .npy file per input or else on zeros, and describe the outputs."""
    try:
        runner = Runner.load()
        names = runner.input_names
        if arguments and len(arguments) != len(names):
            raise ValueError(f"give one .npy file for each input: {', '.join(names)}")
        arrays = [np.load(path) for path in arguments] or [_zeros(each) for each in runner.session.get_inputs()]
        outputs = runner.run(dict(zip(names, arrays)))
    except Exception as error:  # onnxruntime's errors share no narrower base class
        hint = "" if arguments else "\nTo try real inputs: python run.py INPUT.npy"
        sys.exit(f"error: {error}{hint}")
    for name, output in zip(runner.output_names, outputs):
        print(f"{name}: shape {np.shape(output)}\n{output}")


if __name__ == "__main__":
    main(sys.argv[1:])
