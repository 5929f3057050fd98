"""Data classes for model requests and prepared models."""

from dataclasses import dataclass, field
from pathlib import Path

from exporters import cache


@dataclass(frozen=True)
class ModelRequest:
    """A MODEL argument with its options."""

    source: str  # zoo name, .onnx file, file.py:function, or a directory that contains model.onnx
    name: str | None = None  # display name; overrides the name derived from `source`
    batch: int | None = None  # None: the file's static batch size if it has one, else 128
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)  # per input: a number, a range LOW..HIGH, or a file
    weights: Path | None = None


@dataclass(frozen=True)
class ModelInput:
    """An input tensor: the contents of `file` if set, otherwise seeded uniform values from `low` to `high`."""

    name: str
    dtype: str  # a NumPy dtype name
    shape: tuple[int, ...]  # at the model's batch size
    batch_axis: int | None  # None: the shape is independent of the batch size
    low: float = 0.0
    high: float = 1.0  # inclusive for integers; equal to `low` for a constant
    file: str | None = None  # key in Model.files of a .npy file, repeated along batch_axis to fill the shape


@dataclass(frozen=True)
class Counts:
    """MACs and FLOPs per sample, and the parameter count. None means unknown."""

    macs: int | None
    flops: int | None
    params: int | None


@dataclass(frozen=True)
class PaperFigures:
    """The figures that a paper reports for a zoo model."""

    paper: str
    flops: int | None = None
    flops_unit: str | None = None
    accuracy: float | None = None
    memory_mb: float | None = None
    pi_ms: float | None = None
    pc_ms: float | None = None


@dataclass(frozen=True)
class ModelMetadata:
    """Descriptive fields of a model: the columns of the IoTNet paper's Table 14 that are not measurements."""

    family: str | None = None  # "IoTNet-3-4"
    width: float | None = None  # IoTNet's widening factor
    dataset: str | None = None  # "CIFAR-10"
    fidelity: str | None = None  # matches, close or assumed
    trained: bool | None = None  # None: a user's file, so unknown
    classes: tuple[str, ...] | None = None
    published: PaperFigures | None = None
    trained_on: str | None = None  # the value of edge_bench.trained_on; see exporters.metadata


@dataclass(frozen=True)
class HashedFile:
    """The path and SHA-256 of a file that is uploaded with a model."""

    path: Path
    sha256: str

    @classmethod
    def from_path(cls, path: Path) -> "HashedFile":
        return cls(path.absolute(), cache.hash_file(path))


@dataclass(frozen=True)
class Model:
    """A prepared ONNX model with its files and input specifications."""

    name: str
    sha256: str  # of the graph and its external weights
    entry: str  # key in `files` of the ONNX file
    files: dict[str, HashedFile]  # by relative POSIX path: the graph, external weights and input files
    inputs: tuple[ModelInput, ...]
    batch: int
    resizable: bool  # True if the same file also runs at smaller batch sizes
    counts: Counts
    metadata: ModelMetadata
    inexact: str | None = None  # why outputs may differ between machines: quantised, half-precision or random
    noise_floors: tuple[float, ...] = ()  # per output, the absolute error caused by saturating activations
    native_format: str | None = None  # the suffix of `entry` if it is not an ONNX file, such as ".tflite"
    native_precision: str = "f32"

    @property
    def path(self) -> Path:
        return self.files[self.entry].path
