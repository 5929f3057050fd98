"""The values that requests and replies carry. `protocol` defines the requests.

Sequences arrive as tuples. None means that a value is unknown.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .wire import Message

# "pressure" means that the supervisor's memory guard stopped the worker; "memory", that the system did.
FailureCause = Literal["error", "hang", "signal", "disk", "memory", "pressure"]


@dataclass(frozen=True)
class Failure(Message):
    """The reply to any request that failed."""

    message: str
    cause: FailureCause


class AgentError(Exception):
    """A request failed on the device. The controller receives it as a Failure."""

    def __init__(self, message: str, cause: FailureCause = "error") -> None:
        super().__init__(message)
        self.cause = cause

    def to_failure(self) -> Failure:
        return Failure(str(self), self.cause)


@dataclass(frozen=True)
class MachineInfo(Message):
    """A device's hardware, operating system and interpreter."""

    id: str
    boot_id: str  # equal for all environments that share one running kernel, including containers
    lock_path: str
    board: str | None
    cpu: str | None
    cores: int
    bits: int
    system: str
    arch: str
    glibc: str | None
    os: str
    python: str
    memory_mb: float
    available_mb: float
    disk_mb: float
    channel_block: int  # float32 values per vector register
    int8_overflows: bool
    emulated: bool
    cpu_features: Sequence[str] = ()  # instruction set extensions, as /proc/cpuinfo names them
    macos_version: str | None = None


@dataclass(frozen=True)
class SensorReading(Message):
    clock_mhz: int | None
    throttle_bits: int | None  # as printed by `vcgencmd get_throttled`
    temp_c: float | None
    is_vcgencmd_denied: bool = False


@dataclass(frozen=True)
class PowerSourceInfo(Message):
    description: str  # "SENSOR: what it covers"
    period_seconds: float  # from one reading to the next


@dataclass(frozen=True)
class PowerReading(Message):
    start_seconds: float  # since sampling started
    end_seconds: float
    watts: float


@dataclass(frozen=True)
class MemoryStatus(Message):
    available_mb: float
    supervisor_mb: float  # the supervisor's peak RSS


@dataclass(frozen=True)
class FileInfo(Message):
    name: str  # relative POSIX path
    size: int
    sha256: str


@dataclass(frozen=True)
class RuntimeLocation(Message):
    """Where a worker imports a runtime from. Without `paths`, it uses the device's own installation."""

    name: str
    paths: Sequence[str] = ()


@dataclass(frozen=True)
class RuntimeInfo(Message):
    version: str
    providers: Sequence[str]
    can_fork: bool  # a process that has imported the runtime can be forked safely


@dataclass(frozen=True)
class InputSpec(Message):
    """One tensor to feed: the contents of the .npy `file`, or else seeded uniform values from `low` to `high`."""

    name: str
    dtype: str
    shape: Sequence[int]
    batch_axis: int | None
    low: float
    high: float
    file: str | None


@dataclass(frozen=True)
class RuntimeTensor(Message):
    """How an input or output of the original model appears in a converted one."""

    name: str
    axes: Sequence[int] | None  # transposes an original input, or a converted output
    shape: Sequence[int] | None  # of an original output, in one call


@dataclass(frozen=True)
class ModelSpec(Message):
    """All that a worker needs to load and feed a model. Paths are on the device."""

    path: str
    file_paths: Sequence[str]  # `path` and the external weights
    inputs: Sequence[InputSpec]
    threads: int
    providers: Sequence[str]
    precision: str
    runner_settings: str | None = None  # the text of a tuned model's settings.json
    disable_optimizations: bool = False
    runtime_inputs: Sequence[RuntimeTensor] = ()  # in the order of `inputs`; only for ncnn and LiteRT
    runtime_outputs: Sequence[RuntimeTensor] = ()  # empty: all outputs of the file, unchanged
    per_image: bool = False  # run the batch image by image


@dataclass(frozen=True)
class LoadResult(Message):
    call_seconds: Sequence[float]  # of each call after loading
    load_seconds: float  # including those calls
    idle_mb: float  # RSS after importing the runtime
    loaded_mb: float  # RSS before the first call
    peak_mb: float
    model_load_seconds: float  # the runtime's load alone, without creating inputs


@dataclass(frozen=True)
class SliceResult(Message):
    samples: Sequence[float]  # seconds per call
    major_fault_count: int
    cpu_seconds: float


@dataclass(frozen=True)
class TurnResult(Message):
    """One worker's part of a round, with the sensor readings before and after it."""

    result: SliceResult | Failure
    before: SensorReading
    after: SensorReading
    swap_mb: float | None
    has_voltage_alarm: bool  # hwmon reported under-voltage during the slice


@dataclass(frozen=True)
class RoundResult(Message):
    turns: Sequence[TurnResult]
    seconds: float
    other_cpu_seconds: float | None  # used by other processes during the round


@dataclass(frozen=True)
class PackedTensor(Message):
    """An output tensor, or a fixed sample of its values if it is large."""

    shape: Sequence[int]
    dtype: str
    values: str  # little-endian float32, in base64


@dataclass(frozen=True)
class OutputsResult(Message):
    outputs: Sequence[PackedTensor]
    call_seconds: float
    peak_mb: float


@dataclass(frozen=True)
class Preprocessing(Message):
    """Converts uint8 RGB images of shape N x 3 x H x W to the input of a classifier with `class_count` outputs."""

    is_bgr: bool
    is_channels_last: bool
    pixel_range: float  # the value of a white pixel, before `mean` and `std` apply
    mean: Sequence[float]  # in the model's channel order
    std: Sequence[float]
    class_count: int


@dataclass(frozen=True)
class OutputDeviation(Message):
    """How far a model's outputs are from those of a reference model."""

    output_error: float | None  # relative; None if an output's shape differs
    top1_agreement: float | None  # percent; None if the first output is not a vector of class scores


@dataclass(frozen=True)
class KernelEvent(Message):
    name: str
    operator: str
    start: int  # microseconds
    length: int


@dataclass(frozen=True)
class ProfiledCall(Message):
    start: int  # microseconds
    length: int
    kernels: Sequence[KernelEvent]


@dataclass(frozen=True)
class SearchSpec(Message):
    index_path: str
    queries_path: str  # a zip archive whose members are named 0, 1, 2, ...
    model_sha256: str
    narrow: bool  # search only the predicted class
    top: int


@dataclass(frozen=True)
class SearchTimings(Message):
    stage_ms: dict[str, float]
    query_ms: float
    open_ms: float
    indexed_count: int
    peak_mb: float


@dataclass(frozen=True)
class MatchedImage(Message):
    id: int
    name: str
    similarity: float
    predicted: str
    label: str | None
    thumbnail: str  # a PNG or JPEG file, in base64


@dataclass(frozen=True)
class QueryResult(Message):
    predicted: str
    matches: Sequence[MatchedImage]
    timings: SearchTimings


@dataclass(frozen=True)
class NeighborLabels(Message):
    labels: Sequence[Sequence[str | None]]  # for each query, the true class of each match
    indexed_query_count: int  # queries that are themselves in the index
    timings: SearchTimings
