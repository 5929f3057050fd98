"""Starts workers. Importing a runtime is slow, so a fork server imports it once and forks each worker where it can."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from typing import IO, Optional, Union

from . import system
from .messages import Failure, RuntimeInfo, RuntimeLocation
from .protocol import ForkWorker, ImportRuntime, ReapWorker
from .worker_process import WorkerProcess, spawn_worker

SERVER_TIMEOUT_SECONDS = 60.0

LaunchResult = tuple[Optional[WorkerProcess], Union[RuntimeInfo, Failure]]
LocationKey = tuple[str, ...]


class _ForkServer:
    """A worker that imports a runtime and loads no model."""

    def __init__(self, process: WorkerProcess, connection: socket.socket, socket_descriptor: int) -> None:
        self.process = process
        self.is_alive = True
        self._connection = connection
        self._socket_descriptor = socket_descriptor  # of the other end of `connection`, in the server

    def fork_worker(self, reply_prefix: str) -> WorkerProcess | None:
        """Return a suspended worker, or None if the server has failed."""
        request = ForkWorker(self._socket_descriptor)
        (input_reader, input_writer), (output_reader, output_writer) = os.pipe(), os.pipe()
        with contextlib.suppress(OSError):  # the reply reports a server that has exited
            socket.send_fds(self._connection, [b"\0"], [input_reader, output_writer])
        os.close(input_reader)
        os.close(output_writer)
        pid = self._call_server(request)
        if pid is None:
            os.close(input_writer)
            os.close(output_reader)
            return None
        handle = _ForkedProcess(self, pid, os.fdopen(input_writer, "wb"), os.fdopen(output_reader, "rb"))
        worker = WorkerProcess(handle, reply_prefix)
        return None if isinstance(worker.receive_reply(request, SERVER_TIMEOUT_SECONDS), Failure) else worker

    def reap_worker(self, pid: int) -> int:
        """Wait for a forked worker and return its exit code. The kernel kills the workers of a server that exits."""
        exit_code = self._call_server(ReapWorker(pid))
        return -signal.SIGKILL if exit_code is None else exit_code

    def stop_server(self) -> None:
        self.is_alive = False
        self.process.kill_process()
        self.close_socket()

    def close_socket(self) -> None:
        self._connection.close()

    def _call_server(self, request: ForkWorker | ReapWorker) -> int | None:
        if self.is_alive:
            self.process.send_request(request)
            # The memory guard does not apply: reaping a worker is what frees the memory.
            reply = self.process.receive_reply(request, SERVER_TIMEOUT_SECONDS, guards_memory=False)
            if not isinstance(reply, Failure):
                return reply
            self.stop_server()
        return None


class _ForkedProcess:
    """A ProcessHandle for a child of a fork server."""

    def __init__(self, server: _ForkServer, pid: int, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self.pid = pid
        self.stdin: IO[bytes] | None = stdin
        self.stdout: IO[bytes] | None = stdout
        self._server = server
        self._exit_code: int | None = None

    def send_signal(self, sig: int) -> None:
        if self._exit_code is None and self._server.is_alive:  # once it is reaped, its ID may be reused
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, sig)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout: float | None = None) -> int:
        if self._exit_code is None:
            self._exit_code = self._server.reap_worker(self.pid)
        return self._exit_code


class WorkerLauncher:
    def __init__(self, sources: dict[str, str], reply_prefix: str) -> None:
        self._sources = sources
        self._reply_prefix = reply_prefix
        self._servers: dict[LocationKey, tuple[_ForkServer, RuntimeInfo]] = {}
        self._unforkable: set[LocationKey] = set()

    def start_workers(
        self, locations: Sequence[RuntimeLocation], may_fork: bool, timeout_seconds: float
    ) -> list[LaunchResult]:
        """Return a suspended worker for each location, with its runtime imported, or the failure of that import."""
        results: dict[int, LaunchResult] = {}
        if may_fork and system.can_fork():
            for index, location in enumerate(locations):
                if result := self._fork_worker(location, timeout_seconds):
                    results[index] = result
        requests = {index: ImportRuntime(item) for index, item in enumerate(locations) if index not in results}
        processes = {index: spawn_worker(self._sources, self._reply_prefix) for index in requests}
        for index, request in requests.items():
            processes[index].send_request(request)
        for index, request in requests.items():
            results[index] = processes[index], processes[index].receive_reply(request, timeout_seconds)
        return [results[index] for index in range(len(locations))]

    def stop_servers(self) -> None:
        while self._servers:
            _, (server, _) = self._servers.popitem()
            server.stop_server()

    def _fork_worker(self, location: RuntimeLocation, timeout_seconds: float) -> LaunchResult | None:
        """Return None if the worker must be spawned."""
        key = (location.name, *location.paths)
        if key in self._unforkable:
            return None
        if key not in self._servers:
            server, runtime = self._start_server(location, timeout_seconds)
            if isinstance(runtime, Failure):
                server.stop_server()
                return None, runtime
            if not runtime.can_fork:
                self._unforkable.add(key)
                server.close_socket()
                return server.process, runtime
            self._servers[key] = server, runtime
        server, runtime = self._servers[key]
        worker = server.fork_worker(self._reply_prefix)
        if not server.is_alive:
            del self._servers[key]
        return (worker, runtime) if worker else None

    def _start_server(
        self, location: RuntimeLocation, timeout_seconds: float
    ) -> tuple[_ForkServer, RuntimeInfo | Failure]:
        connection, server_end = socket.socketpair()
        with server_end:
            process = spawn_worker(self._sources, self._reply_prefix, [server_end.fileno()])
            server = _ForkServer(process, connection, server_end.fileno())
        request = ImportRuntime(location)
        process.send_request(request)
        return server, process.receive_reply(request, timeout_seconds)
