"""The stored formats of training.json and checkpoint.pt.

Every field name here is a stored key, which later releases must keep reading. Conversion to and from the classes
in `records` is by field name, so renaming an internal field requires a mapping here, not a change of the key.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic import BaseModel, TypeAdapter

from exporters.training.records import EpochResult, TrainingRecord

VERSION = 1


class StoredTrainingRecipe(BaseModel):
    name: str
    epochs: int
    rate: float
    weight_decay: float
    optimiser: Literal["sgd", "adam"]
    batch: int
    schedule: Literal["steps", "one-cycle"]
    drops: tuple[float, ...]
    drop: float
    shift: int
    padding: Literal["reflect", "constant"]
    flip: bool
    he_weights: bool


class StoredTrainingPlan(BaseModel):
    model: str
    code_sha256: str | None
    data_sha256: str
    scored_on: str
    seed: int
    weights_sha256: str | None
    float32: bool
    recipe: StoredTrainingRecipe


class StoredTrainingOptions(BaseModel):
    epochs: int | None
    seed: int | None
    weights: Path | None
    batch: int | None
    rate: float | None
    flip: bool | None
    float32: bool | None


class StoredEpoch(BaseModel):
    number: int
    loss: float
    rate: float
    accuracy: float
    seconds: float


class StoredTrainingRecord(BaseModel):
    """The contents of training.json."""

    version: int
    plan: StoredTrainingPlan
    options: StoredTrainingOptions
    data: str
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    training_images: int
    scored_images: int
    processor: str
    torch: str
    history: tuple[StoredEpoch, ...]
    accuracy: float | None


class StoredCheckpoint(TypedDict):
    """The contents of checkpoint.pt. It is a plain dict, so that `torch.load(weights_only=True)` accepts it."""

    version: int
    model: dict[str, Any]  # state dict with the keys "mean", "scale" and "network.*"
    optimiser: dict[str, Any]  # state dict
    history: list[dict[str, Any]]  # the fields of StoredEpoch


def serialize_record(record: TrainingRecord) -> bytes:
    stored_record = StoredTrainingRecord.model_validate(record, from_attributes=True)
    return stored_record.model_dump_json(indent=2).encode() + b"\n"


def parse_record(fields: object) -> TrainingRecord:
    """Convert the decoded JSON `fields` to a record. Raise ValueError if they do not match the schema."""
    return TypeAdapter(TrainingRecord).validate_python(StoredTrainingRecord.model_validate(fields).model_dump())


def serialize_history(history: Iterable[EpochResult]) -> list[dict[str, Any]]:
    return [StoredEpoch.model_validate(epoch, from_attributes=True).model_dump() for epoch in history]


def parse_history(entries: Iterable[object]) -> tuple[EpochResult, ...]:
    return tuple(EpochResult(**StoredEpoch.model_validate(entry).model_dump()) for entry in entries)
