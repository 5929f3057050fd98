"""The interface to the standard streams of a local or remote process."""

from typing import Protocol


class Pipe(Protocol):
    """A running process. `send`, `receive` and `close` may be called concurrently, each from one thread."""

    def send(self, data: bytes) -> None:
        """Write all of `data` to stdin. Raise DeviceError if the process has exited or the connection is lost."""

    def receive(self) -> bytes:
        """Block until stdout has data and return it. Return b"" after EOF, a lost connection or `close`."""

    def get_stderr_tail(self) -> str:
        """Return the last few kilobytes of stderr, which is drained continuously."""

    def close(self) -> None:
        """Close stdin and the connection promptly, unblocking any `send` or `receive`. Never raises."""
