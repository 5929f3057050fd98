"""Callbacks and environment variables that supply user input to an SSH login."""

from collections.abc import Callable
from dataclasses import dataclass

PASSWORD_VARIABLE = "EDGE_BENCH_SSH_PASSWORD"
PASSPHRASE_VARIABLE = "EDGE_BENCH_SSH_PASSPHRASE"


@dataclass(frozen=True)
class Prompts:
    """User input callbacks. They may be called from any thread, but never concurrently."""

    # Takes a prompt such as "Password for pi@pi3" and reads the response without echo. None without a terminal.
    secret: Callable[[str], str] | None = None
    # Takes an unknown host and its key fingerprint, and returns True to save the key. None rejects unknown hosts.
    trust: Callable[[str, str], bool] | None = None
