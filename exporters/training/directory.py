"""The output directory of a training: locking, validation and atomic writes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from exporters import cache
from exporters.errors import ModelError
from exporters.training import schema
from exporters.training.records import TrainingPlan, TrainingRecord, TrainingResult

RECORD_FILE = "training.json"
CHECKPOINT_FILE = "checkpoint.pt"
WEIGHTS_FILE = "weights.pt"
MODEL_FILE = "model.onnx"

_DIFFERENCE_MESSAGES = {
    "code_sha256": "the model's file has changed",
    "data_sha256": "the data differs",
    "weights_sha256": "the starting weights differ",
}


@dataclass(frozen=True)
class TrainingDirectory:
    path: Path

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        lock = cache.try_lock_output(self.path)
        if lock is None:
            raise ModelError(
                f"another training is writing to {self.path}; wait for it to finish or choose another --out"
            )
        try:
            yield
        finally:
            lock.release()

    def read_record(self) -> TrainingRecord | None:
        """Return the stored record, or None if the directory is empty. Raise ModelError if it contains other files."""
        file = self.path / RECORD_FILE
        if not file.is_file():
            if self.path.is_file() or any(not entry.name.startswith(".") for entry in self.path.glob("*")):
                raise ModelError(f"{self.path} is not a training directory; set --out to a new or empty directory")
            return None
        try:
            fields = json.loads(file.read_bytes())
            if fields["version"] != schema.VERSION:
                raise ModelError(
                    f"{file} has version {fields['version']}, and this edge-bench reads version {schema.VERSION}; "
                    "upgrade edge-bench or choose another --out"
                )
            return schema.parse_record(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{file} is corrupt or was not written by `bench train`; choose another --out") from error

    def write_record(self, record: TrainingRecord) -> None:
        with self.write_atomically(RECORD_FILE) as temp_path:
            temp_path.write_bytes(schema.serialize_record(record))

    def find_finished_result(self, record: TrainingRecord, plan: TrainingPlan) -> TrainingResult | None:
        """Return the result if `plan` has finished in this directory, or None if training may start or resume.

        Raise ModelError if training would overwrite the output of a different plan, or if the checkpoint is missing.
        """
        existing_files = {name for name in (CHECKPOINT_FILE, WEIGHTS_FILE, MODEL_FILE) if (self.path / name).exists()}
        if not existing_files and record.accuracy is None:
            return None  # interrupted in the first epoch, so no output exists
        if record.plan != plan:
            raise ModelError(
                f"{self.path} contains a different training: {_describe_difference(record.plan, plan)}; "
                "repeat its command to resume it, or choose another --out"
            )
        if record.accuracy is not None and existing_files >= {WEIGHTS_FILE, MODEL_FILE}:
            return self.create_result(record)
        if CHECKPOINT_FILE not in existing_files:
            raise ModelError(f"{self.path} is incomplete: {CHECKPOINT_FILE} is missing; choose another --out")
        return None

    def create_result(self, record: TrainingRecord) -> TrainingResult:
        assert record.accuracy is not None
        return TrainingResult(self.path, record.plan, record.accuracy, record.scored_images, record.history)

    @contextmanager
    def write_atomically(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, then fsync it and rename it to `name` if the block succeeds."""
        self.path.mkdir(parents=True, exist_ok=True)
        temp_path = self.path / f".{name}"
        try:
            yield temp_path
            with temp_path.open("rb+") as file:
                os.fsync(file.fileno())
            temp_path.replace(self.path / name)
        finally:
            temp_path.unlink(missing_ok=True)


def _describe_difference(stored_plan: TrainingPlan, requested_plan: TrainingPlan) -> str:
    stored_fields, requested_fields = (
        {**vars(plan), **vars(plan.recipe), "recipe": None} for plan in (stored_plan, requested_plan)
    )
    name = next(name for name in stored_fields if stored_fields[name] != requested_fields[name])
    return (
        _DIFFERENCE_MESSAGES.get(name)
        or f"{name.replace('_', ' ')} {stored_fields[name]}, not {requested_fields[name]}"
    )
