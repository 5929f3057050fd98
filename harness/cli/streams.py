"""Standard streams that discard their output once the reader has closed the pipe."""

import errno
import io
import os
import sys
from typing import Any, TextIO

_CLOSED_PIPE_ERRORS = (errno.EPIPE, errno.ECONNRESET, *([errno.EINVAL] if sys.platform == "win32" else []))


class _PipeWriter(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Redirect the descriptor, so that the flush at interpreter exit cannot fail and change the exit code.
            with open(os.devnull, "wb") as null_file:
                os.dup2(null_file.fileno(), self.fileno())
            if error.errno not in _CLOSED_PIPE_ERRORS:
                raise
            return len(data)


def protect_streams() -> None:
    """Make a command run to completion, with its own exit code, when stdout or stderr is closed."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _wrap_stream(sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _wrap_stream(sys.stderr)


def _wrap_stream(stream: TextIO | None) -> TextIO:
    if stream is None:
        return open(os.devnull, "w", errors="backslashreplace")
    if stream.isatty():
        return stream
    buffer = io.BufferedWriter(_PipeWriter(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, errors="backslashreplace", line_buffering=True)
