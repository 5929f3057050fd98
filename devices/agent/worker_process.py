"""The supervisor's handle on one worker. The worker runs only while it handles a request, under a memory guard."""

from __future__ import annotations

import collections
import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, Protocol, cast

from . import boot, system, wire
from .messages import AgentError, Failure
from .protocol import Reply, WorkerRequest

GUARD_INTERVAL_SECONDS = 0.1
MAX_SWAP_MB = 16.0  # above this, RSS understates the memory and the disk dominates the time
MIN_AVAILABLE_MB = 32.0  # below this, a board starts to thrash and may stop responding

ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spin and compete with the runtime's
}
SIGNAL_ADVICE = {
    "SIGILL": "this build of the runtime uses instructions that the processor lacks; "
    "pin another with --runtime NAME==VERSION",
}


def check_memory(swapped_mb: float | None, available_mb: float) -> None:
    """Raise AgentError if a worker must be stopped to keep its measurements valid and the device responsive."""
    if swapped_mb is not None and swapped_mb > MAX_SWAP_MB:
        raise AgentError(f"out of memory: the worker was stopped with {swapped_mb:.0f} MB in swap", "pressure")
    if available_mb < MIN_AVAILABLE_MB:
        message = f"out of memory: the worker was stopped with {available_mb:.0f} MB left on the device"
        raise AgentError(message, "pressure")


class ProcessHandle(Protocol):
    """The part of subprocess.Popen that a forked process also provides."""

    pid: int
    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    def send_signal(self, sig: int) -> None: ...

    def kill(self) -> None: ...

    def wait(self, timeout: float | None = None) -> int: ...


def spawn_worker(
    sources: dict[str, str], reply_prefix: str, inherited_descriptors: Sequence[int] = ()
) -> WorkerProcess:
    """Start a worker in a new interpreter."""
    process = subprocess.Popen(
        [sys.executable, "-c", boot.COMMAND],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **ENVIRONMENT},
        pass_fds=inherited_descriptors,
    )
    return WorkerProcess(process, reply_prefix, boot.create_launch_line(sources, "worker", reply_prefix))


class WorkerProcess:
    def __init__(self, process: ProcessHandle, reply_prefix: str, launch_line: bytes = b"") -> None:
        """`launch_line` is sent before the first request."""
        self.pid = process.pid
        self._process = process
        self._reply_prefix = reply_prefix
        self._launch_line = launch_line
        self._reply_lines: queue.Queue[bytes] = queue.Queue()  # an empty line marks the end of the stream
        self._stderr_lines: collections.deque[bytes] = collections.deque(maxlen=3)
        threading.Thread(target=self._read_output, daemon=True).start()

    def send_request(self, request: WorkerRequest[Reply]) -> None:
        assert self._process.stdin
        self._set_running(True)
        data, self._launch_line = self._launch_line + wire.encode_request(request), b""
        with contextlib.suppress(OSError, ValueError):  # `receive_reply` reports why the worker exited
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def receive_reply(
        self, request: WorkerRequest[Reply], timeout_seconds: float, guards_memory: bool = True
    ) -> Reply | Failure:
        """Wait for the reply to `request`, then suspend the worker, whose idle threads would otherwise spin."""
        try:
            line = self._wait_for_line(timeout_seconds, guards_memory)
        except AgentError as error:
            self.kill_process()
            return error.to_failure()
        self._set_running(False)
        return cast("Reply | Failure", wire.decode_reply(line, self._reply_prefix))

    def send_kill_signal(self) -> None:
        """Kill the process without waiting for it to exit."""
        self._process.kill()

    def kill_process(self) -> None:
        assert self._process.stdin
        self._process.kill()
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.wait(5)
            self._process.stdin.close()

    def _wait_for_line(self, timeout_seconds: float, guards_memory: bool) -> bytes:
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            try:
                line = self._reply_lines.get(timeout=GUARD_INTERVAL_SECONDS)
            except queue.Empty:
                if guards_memory:
                    check_memory(system.get_memory_usage(self.pid).swapped, system.get_system_memory()[1])
                continue
            if not line:
                self._reply_lines.put(line)
                raise self._create_exit_error()
            return line
        message = f"hung: no reply within {timeout_seconds:.0f} s; if the model is only slow, raise --max-time"
        raise AgentError(message, "hang")

    def _create_exit_error(self) -> AgentError:
        exit_code = self._process.wait()
        stderr_tail = b" ".join(self._stderr_lines).decode(errors="replace")[-300:]
        if exit_code >= 0:
            return AgentError(f"the worker exited with code {exit_code}: {stderr_tail}")
        name = signal.Signals(-exit_code).name
        if name == "SIGKILL":
            return AgentError("out of memory, most likely: the system killed the worker (SIGKILL)", "memory")
        detail = SIGNAL_ADVICE.get(name) or stderr_tail
        return AgentError(f"the worker was terminated by {name}: {detail}".rstrip(": "), "signal")

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if wire.is_reply(line, self._reply_prefix):
                    self._reply_lines.put(line)
                elif line.strip() not in (b"", boot.READY.encode()):
                    self._stderr_lines.append(line.strip())
        self._reply_lines.put(b"")

    def _set_running(self, is_running: bool) -> None:
        if sys.platform == "win32":
            psutil = system.import_psutil()
            with contextlib.suppress(psutil.Error):
                launcher = psutil.Process(self.pid)
                # A virtual environment's python.exe is a launcher; its child is the interpreter.
                for process in (launcher, *launcher.children()):
                    process.resume() if is_running else process.suspend()
        else:
            self._process.send_signal(signal.SIGCONT if is_running else signal.SIGSTOP)
