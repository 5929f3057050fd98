"""The records of a results file. Times are in seconds unless a name says otherwise; None is unknown."""

from enum import IntFlag
from typing import Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1
PUBLISHED_BATCH = 128  # the batch size of all published times and memory sizes


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)


class ThrottleFlag(IntFlag):
    """Bits 0-3 of `vcgencmd get_throttled`."""

    UNDER_VOLTAGE = 1
    FREQUENCY_CAPPED = 2
    THROTTLED = 4
    SOFT_LIMIT = 8


class Health(Record):
    """A device's sensor readings around one slice, or the worst of each over a row."""

    temp_c: float | None = None
    clock_mhz: int | None = None
    throttle_bits: int | None = None  # the ThrottleFlag values that applied
    swap_mb: float | None = None  # of the worker
    other_load: float | None = None  # cores kept busy by other processes
    power_w: float | None = None  # only with --sustained and --power
    paging: bool = False  # the worker had to wait for pages from disk


class Slice(Record):
    """A short series of timed calls in one worker."""

    round: int  # slices of different cases with the same round ran side by side
    at: float  # since timing began on the device
    samples: list[float]  # one per call, for the whole batch
    health: Health = Health()
    dropped: str | None = None  # why the estimate excludes this slice


class Process(Record):
    """The slices of one worker process."""

    slices: list[Slice]

    @property
    def valid_slices(self) -> list[Slice]:
        return [time_slice for time_slice in self.slices if time_slice.samples and not time_slice.dropped]


class Machine(Record):
    """A device's hardware and operating system."""

    id: str  # stable across runs and inventory names
    board: str | None = None
    cpu: str | None = None
    cores: int | None = None
    bits: int | None = None
    os: str | None = None
    python: str | None = None
    memory_mb: float | None = None
    emulated: bool = False  # its times do not represent the emulated board


class Published(Record):
    """A paper's figures. They are never measurements of this tool."""

    paper: str
    flops: int | None = None
    flops_unit: str | None = None
    accuracy: float | None = None
    memory_mb: float | None = None
    pi_ms: float | None = None
    pc_ms: float | None = None


class Row(Record):
    """One case: what ran where, the raw samples, and the summary derived from them."""

    model: str
    model_hash: str | None = None  # None: the export failed
    inputs: str = ""  # shapes and values that were fed, without the batch
    variant: Literal["plain", "tuned", "int8"] = "plain"
    family: str | None = None  # "IoTNet-3-4"
    width: float | None = None
    dataset: str | None = None
    fidelity: str | None = None
    trained: bool | None = None
    published: Published | None = None
    macs: int | None = None
    flops: int | None = None
    params: int | None = None

    device: str  # the inventory's name
    label: str | None = None  # the inventory's heading for it
    machine: Machine | None = None  # None: no connection was made
    runtime: str = "onnxruntime"
    runtime_version: str | None = None
    provider: str | None = None
    batch: int | None = None
    threads: int | None = None
    settings: dict[str, int | bool | str | None] = {}  # of a tuned model's runner
    date: str  # ISO 8601 in UTC, from the controller's clock
    commit: str | None = None  # of the working directory

    status: Literal["ok", "failed"]
    message: str | None = None  # why it failed
    unfinished: bool = False  # failed only because the run was interrupted; --resume keeps its samples
    optional: bool = False  # added by `--runtime all`, so a failure does not fail the run
    warnings: list[str] = []
    spoiled: list[str] = []  # faults that persisted through the retries, such as "under-voltage"
    stopped: Literal["precise", "time limit", "sustained"] | None = None

    ms_per_image: float | None = None
    ms_low: float | None = None  # 95% interval
    ms_high: float | None = None
    levelled_error: float | None = None  # relative 95% half-width, only for comparing rows with the same `comparison`
    comparison: str | None = None  # shared by the rows that were timed interleaved on one device
    process_count: int | None = None  # the processes behind the estimate
    ms_best: float | None = None  # per image: the median of the fastest slice
    images_per_second: float | None = None
    relative: float | None = None  # `ms_per_image` divided by that of the device's fastest row
    relative_low: float | None = None  # paired 95% interval; None unless both rows were timed side by side
    relative_high: float | None = None
    call_ms_p50: float | None = None  # percentiles of one call in a steady loop; None with too few samples
    call_ms_p95: float | None = None
    call_ms_p99: float | None = None
    steady_call_count: int | None = None  # the calls behind the percentiles
    steady_call_ms: list[float] = []  # their times, or evenly spaced quantiles of them if there are many
    load_ms: float | None = None  # in a new process, without importing the runtime
    first_call_ms: float | None = None
    file_mb: float | None = None  # of the files that the runtime loads
    power_w: float | None = None  # under steady load
    idle_power_w: float | None = None
    mj_per_image: float | None = None  # from `power_w`, without subtracting the idle power
    power_source: str | None = None  # the sensor, and what it covers
    memory_mb: float | None = None
    peak_mb: float | None = None  # the whole process
    peak_gmacs: float | None = None  # a large matrix product on this device, with these threads
    health: Health = Health()
    accuracy: float | None = None  # top-1, percent
    accuracy_data: str | None = None  # what it was measured on
    output_error: float | None = None  # int8 against float32: the relative error of the worst channel
    top1_agreement: float | None = None  # int8 against float32, percent
    processes: list[Process] = []


class Results(Record):
    """One run's file."""

    format: Literal["edge-bench-results"] = "edge-bench-results"
    version: int = FORMAT_VERSION
    tool_version: str
    command: list[str] = []
    rows: list[Row]
