"""Exit codes, and the error for an invalid command line."""

from collections.abc import Iterable
from enum import IntEnum


class UsageError(Exception):
    """The command's arguments are invalid. The message gives the cause and the next step."""


class ExitCode(IntEnum):
    OK = 0
    REGRESSION = 1
    USAGE = 2
    FAILED = 3
    INCONCLUSIVE = 4
    INTERRUPTED = 130


def select_exit_code(codes: Iterable[ExitCode]) -> ExitCode:
    """Return the exit code in `codes` with the highest precedence, or OK if there is none."""
    code_set = set(codes)
    precedence = (ExitCode.USAGE, ExitCode.REGRESSION, ExitCode.FAILED, ExitCode.INCONCLUSIVE)
    return next((code for code in precedence if code in code_set), ExitCode.OK)
