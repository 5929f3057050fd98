"""The controller's end of the connection to a supervisor: requests, replies, heartbeats and the timeout."""

import contextlib
import functools
import queue
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from devices.agent import boot, wire
from devices.agent.messages import Failure
from devices.agent.protocol import Heartbeat, Reply, SupervisorRequest
from devices.errors import DeviceError, WorkerError
from devices.transport.pipe import Pipe

START_TIMEOUT_SECONDS = 60.0  # covers a login script and a cold interpreter on a slow SD card
_END_OF_STREAM = object()


@functools.cache
def read_agent_sources() -> dict[str, str]:
    """Return the source text of each agent module, by module name."""
    paths = sorted(Path(boot.__file__).parent.glob("[a-z]*.py"))
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


class Connection:
    def __init__(self, pipe: Pipe, recovery_advice: str) -> None:
        """`pipe` leads to an interpreter that runs boot.COMMAND. `recovery_advice` ends the error for a lost pipe."""
        self._pipe = pipe
        self._recovery_advice = recovery_advice
        self._reply_prefix = secrets.token_hex(8)
        self._replies: queue.Queue[object] = queue.Queue()
        self._write_lock = threading.Lock()
        self._closed = threading.Event()
        self._deadline = time.monotonic() + START_TIMEOUT_SECONDS
        self._is_supervisor_running = False
        self._has_timed_out = False

    def start_supervisor(self) -> None:
        """Wait for the interpreter, and send it the agent's source."""
        # Both reading and writing can block indefinitely on a dead network, so the watchdog has its own thread.
        for target in (self._read_replies, self._run_watchdog):
            threading.Thread(target=target, daemon=True).start()
        self._receive_reply()
        self._write_bytes(boot.create_launch_line(read_agent_sources(), "supervisor", self._reply_prefix))
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def call_supervisor(self, request: SupervisorRequest[Reply], body: Iterable[wire.Message] = ()) -> Reply:
        """Send `request` and then the messages of `body`, and wait for the reply.

        Raises WorkerError if the request fails, and DeviceError if the connection is lost.
        """
        self._write_bytes(wire.encode_request(request))
        for message in body:
            self._write_bytes(wire.encode_request(message))
        return cast(Reply, self._receive_reply())

    def close(self) -> None:
        self._closed.set()
        self._pipe.close()

    def _receive_reply(self) -> object:
        reply = self._replies.get()
        if reply is _END_OF_STREAM:
            self._replies.put(reply)
            raise self._create_connection_error()
        if isinstance(reply, Failure):
            raise WorkerError.from_failure(reply)
        return reply

    def _write_bytes(self, data: bytes) -> None:
        try:
            with self._write_lock:
                self._pipe.send(data)
        except DeviceError as error:
            raise self._create_connection_error() from error

    def _create_connection_error(self) -> DeviceError:
        if self._has_timed_out:
            return DeviceError(f"the connection timed out; {self._recovery_advice}")
        last_stderr_line = " ".join(self._pipe.get_stderr_tail().strip().splitlines()[-1:])
        if self._is_supervisor_running:
            return DeviceError(f"the connection dropped; {self._recovery_advice}")
        return DeviceError(
            f"the agent did not start ({last_stderr_line or 'the connection dropped'}); "
            "the device needs Python 3.9 or later, as python3 or at the inventory's `python`"
        )

    def _read_lines(self) -> Iterator[bytes]:
        buffer = bytearray()
        while data := self._pipe.receive():
            if self._is_supervisor_running:
                self._extend_deadline()
            buffer += data
            if b"\n" in data:
                *lines, buffer = buffer.split(b"\n")
                yield from (bytes(line) + b"\n" for line in lines)

    def _read_replies(self) -> None:
        try:
            lines = self._read_lines()
            if any(line.strip() == boot.READY.encode() for line in lines):
                self._replies.put(None)
            for line in lines:
                if wire.is_reply(line, self._reply_prefix):
                    self._is_supervisor_running = True
                    self._extend_deadline()
                    if not isinstance(reply := wire.decode_reply(line, self._reply_prefix), Heartbeat):
                        self._replies.put(reply)
        finally:
            self._replies.put(_END_OF_STREAM)

    def _extend_deadline(self) -> None:
        self._deadline = time.monotonic() + wire.CONTROLLER_TIMEOUT_SECONDS

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(DeviceError):
            while not self._closed.wait(wire.HEARTBEAT_SECONDS):
                self._write_bytes(wire.encode_request(Heartbeat()))

    def _run_watchdog(self) -> None:
        while not self._closed.wait(1.0):
            if time.monotonic() > self._deadline:
                self._has_timed_out = True
                self.close()
