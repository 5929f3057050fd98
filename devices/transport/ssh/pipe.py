"""The Pipe implementation for an SSH channel."""

from collections.abc import Callable
from functools import partial

import paramiko

from devices.errors import DeviceError
from devices.transport.ssh.connection import CONNECTION_ERRORS, SshConnection
from devices.transport.stderr_buffer import CHUNK_BYTES, StderrBuffer


class SshPipe:
    def __init__(self, channel: paramiko.Channel, connection: SshConnection) -> None:
        self._channel, self._connection = channel, connection
        self._stderr_buffer = StderrBuffer(partial(_read_chunk, channel.recv_stderr))

    def send(self, data: bytes) -> None:
        try:
            # sendall copies the remaining data after each packet, which takes quadratic time for a large model.
            for start in range(0, len(data), CHUNK_BYTES):
                self._channel.sendall(bytes(data[start : start + CHUNK_BYTES]))
        except CONNECTION_ERRORS:
            raise DeviceError("the SSH connection was lost, or the remote process has exited") from None

    def receive(self) -> bytes:
        return _read_chunk(self._channel.recv, CHUNK_BYTES)

    def get_stderr_tail(self) -> str:
        return self._stderr_buffer.get_text(wait_for_eof=bool(self._channel.closed or self._channel.eof_received))

    def close(self) -> None:
        self._connection.close()


def _read_chunk(receive: Callable[[int], bytes], size: int) -> bytes:
    try:
        return receive(size)
    except CONNECTION_ERRORS:  # a read also sends a window adjustment, which can fail
        return b""
