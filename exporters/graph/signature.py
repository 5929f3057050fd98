"""The inputs and metadata that an ONNX file declares, as data classes that need neither onnx nor onnxruntime."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class InputSignature:
    """An input as the file declares it."""

    name: str
    dtype: str  # a NumPy dtype name
    dims: tuple[int | str, ...] | None  # a dynamic dimension is its name, or "" if unnamed; None: unknown rank
    controls_timing: bool = False  # its values determine a size, a loop count or a branch


@dataclass(frozen=True)
class ModelSignature:
    inputs: tuple[InputSignature, ...]
    external_file_sizes: dict[str, int] = field(default_factory=dict)  # minimum size in bytes, by weights file
    metadata: dict[str, str] = field(default_factory=dict)
    inexact: str | None = None  # see Model.inexact
    noise_floors: tuple[float, ...] = ()  # see Model.noise_floors
