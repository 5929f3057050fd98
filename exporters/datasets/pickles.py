"""Read CIFAR's pickle files without executing code from them.

Even NumPy's constructors are unsafe in an untrusted pickle, because they can build arrays of raw pointers. The few
globals that a pickled array needs therefore resolve to stubs, which only store their arguments.
"""

import io
import pickle
from typing import Any

import numpy as np

from exporters.datasets.records import Images


class _DtypeStub:
    def __init__(self, code: object, *flags: object) -> None:
        self.is_byte = code in ("u1", b"u1")

    def __setstate__(self, state: object) -> None:
        """Ignore `state`: byte order and fields do not apply to uint8."""


class ArrayStub:
    def __init__(self, *placeholders: object) -> None:
        self._state: Any = None

    def __setstate__(self, state: object) -> None:
        self._state = state

    def to_numpy(self) -> Images:
        _, shape, dtype, is_fortran_order, data = self._state
        if not dtype.is_byte:
            raise ValueError("the pixel type is not uint8")
        return np.frombuffer(data, np.uint8).reshape(shape, order="F" if is_fortran_order else "C")


def _create_array_stub(data: object, dtype: object, shape: object, order: object) -> ArrayStub:
    array = ArrayStub()
    array.__setstate__((1, shape, dtype, order == "F", data))
    return array


def _encode_latin1(text: str, encoding: object) -> bytes:
    """Return `text` as bytes. Python 3 pickles bytes as Latin-1 text in protocol 2."""
    return text.encode("latin-1")


ALLOWED_GLOBALS = {
    ("numpy", "dtype"): _DtypeStub,
    ("numpy", "ndarray"): ArrayStub,
    ("numpy.core.multiarray", "_reconstruct"): ArrayStub,
    ("numpy.core.numeric", "_frombuffer"): _create_array_stub,
    ("_codecs", "encode"): _encode_latin1,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stub = ALLOWED_GLOBALS.get((module.replace("numpy._core", "numpy.core"), name))
        if stub is None:
            raise pickle.UnpicklingError(f"the pickle references {module}.{name}, which is not allowed")
        return stub


def load_dictionary(data: bytes) -> dict[str, Any]:
    """Return the dictionary pickled in `data`, with every NumPy array as an `ArrayStub`."""
    return {
        decode_text(key): value
        for key, value in _RestrictedUnpickler(io.BytesIO(data), encoding="bytes").load().items()
    }


def decode_text(value: object) -> str:
    """Return `value` as str. The original files were written by Python 2, whose strings load as bytes."""
    return value.decode() if isinstance(value, bytes) else str(value)
