"""The Pipe implementation for a local subprocess."""

import contextlib
import subprocess
from collections.abc import Sequence

from devices.errors import DeviceError
from devices.transport.stderr_buffer import StderrBuffer

EXIT_TIMEOUT_SECONDS = 5


class LocalPipe:
    def __init__(self, argv: Sequence[str]) -> None:
        try:
            # A new session keeps SIGINT from the workers, whose exit would be reported as a model failure.
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise DeviceError(f"cannot start {argv[0]}: {error.strerror}; check `python` in the inventory") from error
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self._stderr_buffer = StderrBuffer(self._process.stderr.read, self._process.stderr.close)

    def send(self, data: bytes) -> None:
        remaining_data = memoryview(data)
        try:
            while remaining_data:
                remaining_data = remaining_data[self._stdin.write(remaining_data) :]
        except (OSError, ValueError) as error:
            raise DeviceError("the agent process has exited") from error

    def receive(self) -> bytes:
        data = self._stdout.read(1 << 16)
        if not data:
            self._stdout.close()
        return data

    def get_stderr_tail(self) -> str:
        return self._stderr_buffer.get_text(wait_for_eof=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stdin.close()
        try:
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
