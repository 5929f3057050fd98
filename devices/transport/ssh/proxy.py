"""Exposes a ProxyCommand as a socket. paramiko's version uses no shell, never drains stderr and leaks children."""

import contextlib
import os
import socket
import subprocess
import sys
import threading

import psutil

from devices.errors import DeviceError
from devices.transport.ssh.config import get_environment_without_secrets
from devices.transport.stderr_buffer import CHUNK_BYTES, StderrBuffer


class ProxyProcess:
    def __init__(self, command: str) -> None:
        try:
            # The proxy stays in this process group, so that `ssh -W` can prompt for a password on the terminal.
            self._process = subprocess.Popen(
                command if sys.platform == "win32" else [os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {command}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=get_environment_without_secrets(),
            )
        except OSError as error:
            raise DeviceError(f"cannot start the ProxyCommand: {error}. Check it and $SHELL") from None
        self.socket, self._peer_socket = socket.socketpair()
        stderr = self._process.stderr
        assert stderr
        self._stderr_buffer = StderrBuffer(lambda size: os.read(stderr.fileno(), size), stderr.close)
        for forward_data in (self._forward_to_stdin, self._forward_from_stdout):
            threading.Thread(target=forward_data, daemon=True).start()

    def get_stderr_tail(self) -> str:
        return "; ".join(self._stderr_buffer.get_text(wait_for_eof=True).splitlines()[-3:]).rstrip(".")

    def close(self) -> None:
        descendants: list[psutil.Process] = []
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for child in descendants:
            with contextlib.suppress(psutil.Error):
                child.kill()
        self._process.wait()

    def _forward_to_stdin(self) -> None:
        stdin = self._process.stdin
        assert stdin
        with contextlib.suppress(OSError), stdin:
            while data := self._peer_socket.recv(CHUNK_BYTES):
                stdin.write(data)
                stdin.flush()

    def _forward_from_stdout(self) -> None:
        stdout = self._process.stdout
        assert stdout
        with contextlib.suppress(OSError), stdout, self._peer_socket:
            try:
                while data := os.read(stdout.fileno(), CHUNK_BYTES):
                    self._peer_socket.sendall(data)
            finally:
                self._peer_socket.shutdown(socket.SHUT_RDWR)
