"""The errors of the inventory, of a device, and of one job on a device."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from devices.agent.messages import Failure, FailureCause


class InventoryError(Exception):
    """The inventory, or a name looked up in it, is invalid. The message gives the location and the fix."""


class DeviceError(Exception):
    """The device cannot be used any further. The message gives the cause and the next step."""


class WorkerError(Exception):
    """One job failed, and the device is still usable."""

    def __init__(self, message: str, cause: "FailureCause" = "error") -> None:
        super().__init__(message)
        self.cause = cause

    @staticmethod
    def from_failure(failure: "Failure") -> "WorkerError":
        return WorkerError(failure.message, failure.cause)

    @property
    def is_out_of_memory(self) -> bool:
        return self.cause in ("memory", "pressure")


class NoBuildError(WorkerError):
    """The device lacks a runtime, and no build of it can be uploaded there."""
