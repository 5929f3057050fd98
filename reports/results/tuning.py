"""The stored schema of `result` in tuning.json. Field names are file keys."""

from typing import Literal

from reports.results.records import Record


class TuningFigures(Record):
    ms_per_image: float
    memory_mb: float


class TuningResult(Record):
    """The outcome of `bench tune`, measured in new processes after the search."""

    model: str
    variant: Literal["tuned", "int8"]
    device: str
    machine_id: str
    emulated: bool
    runtime_version: str
    batch: int
    threads: int
    tried: int = 0  # number of candidates evaluated
    kept_plain: bool = False
    changes: list[str]
    plain: TuningFigures
    tuned: TuningFigures
    speedup: float | None  # plain time divided by tuned time, with its 95% interval
    speedup_low: float | None
    speedup_high: float | None
    # Relative to the output's scale; for int8, the worst channel of any output. None if the output shapes differ.
    output_error: float | None
    top1_agreement: float | None = None  # percent
    notes: list[str] = []
