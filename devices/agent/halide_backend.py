"""Runs a library that the controller compiled with Halide. It needs only NumPy and ctypes."""

from __future__ import annotations

import ctypes
import json
import os
from math import prod
from typing import TYPE_CHECKING, Any

from . import machine
from .messages import ModelSpec

if TYPE_CHECKING:
    from .backends import Feeds, RunFunction

HALIDE_VERSION = "21.0.0"  # of the compiler; the structures below follow its HalideRuntime.h
FLOAT32_TYPE = (2, 32, 1)  # type code, bits, lanes
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # parameters of glibc's mallopt
MAX_C_INT = 2**31 - 1


class HalideBuffer(ctypes.Structure):
    """halide_buffer_t."""

    _fields_ = (
        ("device", ctypes.c_uint64),
        ("device_interface", ctypes.c_void_p),
        ("host", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("dimension_count", ctypes.c_int32),
        ("dimensions", ctypes.POINTER(ctypes.c_int32)),  # minimum, extent, stride and flags of each
        ("padding", ctypes.c_void_p),
    )


def _create_buffer(row_length: int, row_count: int) -> HalideBuffer:
    dimensions = (ctypes.c_int32 * 8)(0, row_length, 1, 0, 0, row_count, row_length, 0)
    return HalideBuffer(0, None, None, 0, *FLOAT32_TYPE, 2, dimensions, None)


def _require_processor(arch: str, features: list[str]) -> None:
    missing = sorted(set(features) - set(machine.read_cpu_features()))
    if machine.read_architecture() != arch or missing:
        raise ValueError(
            f"the library needs {arch} with {', '.join(missing or features)}, which this "
            f"{machine.read_architecture()} processor lacks; compile the model for this device"
        )


class CompiledNetwork:
    """A loaded library. One instance must not be called from two threads at once."""

    def __init__(self, manifest_path: str, thread_count: int) -> None:
        import numpy

        self._numpy = numpy
        with open(manifest_path, encoding="utf-8") as file:
            manifest = json.load(file)
        _require_processor(manifest["arch"], manifest["features"])  # loading a library already executes its code
        library = ctypes.CDLL(os.path.join(os.path.dirname(os.path.abspath(manifest_path)), manifest["library"]))
        library.halide_set_num_threads(thread_count)
        self._function = library[manifest["function"]]
        self._tile: int = manifest["tile"]
        self._input_shape = tuple(manifest["input_shape"])
        self._outputs: list[tuple[slice, tuple[int, ...]]] = []
        self._output_size = 0
        for shape in manifest["output_shapes"]:
            self._outputs.append((slice(self._output_size, self._output_size + prod(shape)), (-1, *shape)))
            self._output_size += prod(shape)
        self._input_buffer = _create_buffer(self._tile * prod(self._input_shape), 0)
        self._output_buffer = _create_buffer(self._tile * self._output_size, 0)
        self._arguments = ctypes.byref(self._input_buffer), ctypes.byref(self._output_buffer)
        self._tile_count = 0

    def run(self, feeds: Feeds) -> list[Any]:
        numpy = self._numpy
        (images,) = feeds.values()
        if images.shape[1:] != self._input_shape or images.dtype != numpy.float32:
            raise ValueError(
                f"the library takes float32 images of shape {self._input_shape}, "
                f"not {images.dtype} of shape {images.shape[1:]}"
            )
        images = numpy.ascontiguousarray(images)
        image_count = len(images)
        whole_count = image_count - image_count % self._tile
        results = numpy.empty((image_count + -image_count % self._tile, self._output_size), numpy.float32)
        if whole_count:
            self._run_tiles(images, results, whole_count // self._tile)
        if whole_count < image_count:
            last_tile = numpy.zeros((self._tile, *self._input_shape), numpy.float32)
            last_tile[: image_count - whole_count] = images[whole_count:]
            self._run_tiles(last_tile, results[whole_count:], 1)
        return [results[:image_count, columns].reshape(shape) for columns, shape in self._outputs]

    def _run_tiles(self, images: Any, results: Any, tile_count: int) -> None:
        if tile_count != self._tile_count:
            self._input_buffer.dimensions[5] = self._output_buffer.dimensions[5] = self._tile_count = tile_count
        self._input_buffer.host, self._output_buffer.host = _get_address(images), _get_address(results)
        if status := self._function(*self._arguments):
            raise RuntimeError(f"the compiled library failed with Halide error code {status}")


def _get_address(array: Any) -> int:
    # `array.ctypes` takes several times longer, but it alone accepts a read-only array.
    return ctypes.addressof(ctypes.c_char.from_buffer(array)) if array.flags.writeable else int(array.ctypes.data)


class HalideBackend:
    version = HALIDE_VERSION

    def list_providers(self) -> list[str]:
        return ["CPU"]

    def load_model(self, spec: ModelSpec) -> RunFunction:
        # The library allocates its tensors in every call. By default, glibc would unmap and fault them in each time.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_C_INT)
        return CompiledNetwork(spec.path, spec.threads).run
