"""Generates a model's inputs, and packs its outputs for the controller to check."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .messages import InputSpec, PackedTensor

if TYPE_CHECKING:  # the NumPy of 32-bit bullseye lacks numpy.typing
    from numpy.typing import NDArray

CHUNK_SIZE = 1 << 15  # inputs are generated in chunks, so that temporary arrays do not raise the peak memory
MAX_PACKED_VALUES = 1 << 16  # per output; a larger one is sampled


def create_feeds(inputs: Sequence[InputSpec]) -> dict[str, NDArray[Any]]:
    """Return the same values on every machine: RandomState's stream is frozen across NumPy versions."""
    return {spec.name: _create_input(spec, np.random.RandomState(seed)) for seed, spec in enumerate(inputs)}


def _create_input(spec: InputSpec, generator: np.random.RandomState) -> NDArray[Any]:
    shape, batch_axis = list(spec.shape), spec.batch_axis
    if spec.file:
        stored = np.load(spec.file, mmap_mode="r", allow_pickle=False)
        if batch_axis is not None:
            stored = stored.reshape([-1 if axis == batch_axis else size for axis, size in enumerate(shape)])
            stored = stored.take(np.arange(shape[batch_axis]), axis=batch_axis, mode="wrap")
        return np.array(stored, dtype=spec.dtype, order="C").reshape(shape)
    values = np.empty(shape, spec.dtype)
    flat_values = values.reshape(-1)
    is_integer = values.dtype.kind != "f"
    value_range = spec.high - spec.low + is_integer
    for start in range(0, flat_values.size, CHUNK_SIZE):
        chunk = spec.low + value_range * generator.random_sample(min(CHUNK_SIZE, flat_values.size - start))
        flat_values[start : start + CHUNK_SIZE] = np.floor(chunk) if is_integer else chunk
    return values


def pack_output(output: object) -> PackedTensor:
    """Pack one output. A sequence or a map is packed as the list of its numbers."""
    array = output if isinstance(output, np.ndarray) else np.array(_collect_numbers(output), np.float32)
    values = array.reshape(-1) if array.dtype.kind in "fiub" else np.empty(0)
    if values.size > MAX_PACKED_VALUES:
        values = values[np.random.RandomState(0).randint(0, values.size, MAX_PACKED_VALUES, dtype=np.int64)]
    return PackedTensor(array.shape, array.dtype.name, base64.b64encode(values.astype("<f4").tobytes()).decode())


def unpack_output(packed: PackedTensor) -> NDArray[np.float32]:
    return np.frombuffer(base64.b64decode(packed.values), "<f4")


def _collect_numbers(value: object) -> list[float]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, np.ndarray):
        value = value.reshape(-1).tolist()
    if isinstance(value, list):
        return [number for item in value for number in _collect_numbers(item)]
    return [value] if isinstance(value, (int, float)) else []
