"""Input tensors for the trial runs that prepare a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from exporters.model import ModelInput


def create_feeds(
    inputs: Sequence[ModelInput], files: dict[str, Path], batch: int, first_sample: int = 0
) -> dict[str, np.ndarray]:
    """Return `batch` samples starting at index `first_sample`. A sample's values depend only on its index."""
    # Identical samples cannot reveal a graph that mixes samples, so the first input varies if all are constant.
    batched_inputs = [spec for spec in inputs if spec.batch_axis is not None]
    if (
        batched_inputs
        and batched_inputs[0].dtype.startswith("float")
        and all(not spec.file and spec.low == spec.high for spec in batched_inputs)
    ):
        inputs = [replace(spec, high=spec.low + 1) if spec is batched_inputs[0] else spec for spec in inputs]
    return {
        spec.name: _create_sample(spec, files, input_index, 0)
        if spec.batch_axis is None
        else np.concatenate(
            [_create_sample(spec, files, input_index, first_sample + offset) for offset in range(batch)],
            spec.batch_axis,
        )
        for input_index, spec in enumerate(inputs)
    }


def get_fixed_inputs(inputs: Sequence[ModelInput]) -> list[str]:
    """Return the names of the inputs to which `create_feeds` gives the same values as a timed run does."""
    return [
        spec.name
        for spec in inputs
        if (spec.batch_axis is None and spec.file)
        or (not spec.file and spec.low == spec.high and (spec.batch_axis is None or not spec.dtype.startswith("float")))
    ]


def _create_sample(spec: ModelInput, files: dict[str, Path], input_index: int, sample_index: int) -> np.ndarray:
    shape = tuple(1 if axis == spec.batch_axis else size for axis, size in enumerate(spec.shape))
    generator = np.random.default_rng([input_index, sample_index])
    if spec.file:
        array = np.load(files[spec.file], mmap_mode="r")
        if spec.batch_axis is not None:
            repeat_count, row = divmod(sample_index, array.shape[spec.batch_axis])
            array = array.take([row], spec.batch_axis)
            # Rolling makes a repeated row a distinct sample. Integer inputs after the first may be sizes, so skip them.
            array = np.roll(array, repeat_count) if array.dtype.kind == "f" or input_index == 0 else array
        return np.array(array, spec.dtype).reshape(shape)
    if np.dtype(spec.dtype).kind != "f":
        return np.array(generator.integers(int(spec.low), int(spec.high), shape, endpoint=True), spec.dtype)
    # Uniform noise has the same mean in every sample, so scale each sample differently.
    brightness = 1 / (1 + sample_index % 4)
    return np.array(spec.low + (spec.high - spec.low) * brightness * generator.random(shape, np.float32), spec.dtype)
