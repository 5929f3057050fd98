"""The settings and callbacks that a command passes to the lower layers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from devices.prompts import Prompts


class ProgressReporter(Protocol):
    """The interface through which long-running operations report progress to the CLI."""

    def log_message(self, message: str) -> None:
        """Show `message` to the user permanently."""

    def update_status(self, topic: str, message: str) -> None:
        """Show `message` as the status of `topic`, until the next update replaces it."""


@dataclass(frozen=True)
class Context:
    progress: ProgressReporter
    cache_directory: Path
    prompts: Prompts = field(default_factory=Prompts)
    max_seconds: float | None = None  # seconds of timing per device; None scales with the device
    lock_timeout_seconds: float = 0.0
