"""The supervisor's end of the connection. It terminates the supervisor if the controller disconnects or times out."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
import time
from typing import Callable, NoReturn

from . import wire
from .protocol import Heartbeat

MAX_QUEUED_REQUESTS = 16  # bounds the memory that an upload uses


class ControllerChannel:
    def __init__(self, reply_prefix: str, clean_up: Callable[[], None]) -> None:
        self._reply_prefix = reply_prefix
        self._clean_up = clean_up
        self._requests: queue.Queue[object] = queue.Queue(MAX_QUEUED_REQUESTS)
        self._write_lock = threading.Lock()
        self._last_receive_time = time.monotonic()

    def start_threads(self) -> None:
        # Both reading and writing can block indefinitely on a dead network, so the watchdog has its own thread.
        for target in (self._read_requests, self._send_heartbeats, self._run_watchdog):
            threading.Thread(target=target, daemon=True).start()

    def receive_request(self) -> object:
        return self._requests.get()

    def send_reply(self, reply: object) -> None:
        try:
            with self._write_lock:
                wire.write_reply(sys.stdout.buffer, self._reply_prefix, reply)
        except OSError:
            self.terminate_process()

    def terminate_process(self) -> NoReturn:
        try:
            self._clean_up()
        finally:
            os._exit(0)

    def _read_requests(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                request = wire.read_request(sys.stdin.buffer)
                self._last_receive_time = time.monotonic()
                if not isinstance(request, Heartbeat):
                    self._requests.put(request)
        self.terminate_process()

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(wire.HEARTBEAT_SECONDS)
            self.send_reply(Heartbeat())

    def _run_watchdog(self) -> None:
        while time.monotonic() - self._last_receive_time < wire.DEVICE_TIMEOUT_SECONDS:
            time.sleep(0.5)
            if self._requests.full():  # a slow disk blocks the reader, so the controller has not timed out
                self._last_receive_time = time.monotonic()
        self.terminate_process()
