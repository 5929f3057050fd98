"""Call a function in a child process.

All code that loads torch, user code or a user's graph runs this way. A crash or hang then fails only one model,
and the memory is released before any measurement starts.
"""

import contextvars
import faulthandler
import importlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from exporters import cache
from exporters.errors import ExportError, ModelError

T = TypeVar("T")
R = TypeVar("R")

TIMEOUT_SECONDS = 900.0  # enough for a few runs of a very slow model, or the export of a very large one
_POLL_INTERVAL_SECONDS = 0.25
_RESULT_POLL_SECONDS = 0.005
_GRACE_SECONDS = 10.0
_MAX_MESSAGE_LENGTH = 400
_REUSABLE_PACKAGES = ("exporters.graph.", "exporters.batching.")  # they run no user code and keep no state

_Process = subprocess.Popen[bytes]


class _ProcessPool:
    """The child processes of one `reuse_processes` context. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._processes: list[_Process] = []
        self._idle_processes: list[_Process] = []
        self._is_closed = False

    def acquire_process(self, is_reusable: bool) -> _Process:
        with self._lock:
            if self._is_closed:
                raise ExportError("model preparation was cancelled")
            if is_reusable and self._idle_processes:
                return self._idle_processes.pop()
            environment = {**os.environ, "PYTHONHASHSEED": "0"}  # so that the order of a set cannot change an export
            command = [sys.executable, "-P", "-m", __name__]
            process = subprocess.Popen(
                command, 0, env=environment, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            self._processes.append(process)
            return process

    def release_process(self, process: _Process) -> None:
        with self._lock:
            self._idle_processes.append(process)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            _stop_process(process)


_current_pool: contextvars.ContextVar[_ProcessPool | None] = contextvars.ContextVar("pool", default=None)


@contextmanager
def reuse_processes() -> Iterator[_ProcessPool]:
    """In this context, calls that only read graphs share child processes. All are stopped when the outermost ends."""
    if pool := _current_pool.get():
        yield pool
        return
    pool = _ProcessPool()
    token = _current_pool.set(pool)
    try:
        yield pool
    finally:
        _current_pool.reset(token)
        pool.close()


def map_concurrently(function: Callable[[T], R], items: Sequence[T], thread_count: int) -> list[R]:
    """Return `function` of each of `items`. The first exception in order, or an interrupt, stops all children."""
    if thread_count == 1:
        return [function(item) for item in items]
    with reuse_processes() as pool, ThreadPoolExecutor(thread_count) as executor:
        try:
            futures = [executor.submit(contextvars.copy_context().run, function, item) for item in items]
            return [future.result() for future in futures]
        except BaseException:
            executor.shutdown(wait=False, cancel_futures=True)
            pool.close()
            raise


def call_function(function: str, *args: object, on_poll: Callable[[], None] = lambda: None) -> Any:
    """Return the result of `function`, given as "module:name". Call `on_poll` periodically until it returns.

    Any failure is raised as ModelError or ExportError.
    """
    is_reusable = function.startswith(_REUSABLE_PACKAGES)
    with reuse_processes() as pool, cache.create_temp_directory() as directory:
        (directory / "call").write_bytes(pickle.dumps((function, args, TIMEOUT_SECONDS)))
        (directory / "log").touch()
        process = pool.acquire_process(is_reusable)
        try:
            assert process.stdin is not None
            with suppress(OSError, ValueError):  # the process has ended, which _wait_for_result reports
                process.stdin.write(pickle.dumps(directory))
            result = _wait_for_result(process, directory, on_poll)
        except BaseException:
            _stop_process(process)
            raise
        if is_reusable:
            pool.release_process(process)
        else:
            _stop_process(process)
    if isinstance(result, ModelError | ExportError):
        raise result
    return result


def to_single_line(text: object) -> str:
    """Return `text` with its whitespace collapsed, truncated to `_MAX_MESSAGE_LENGTH` characters."""
    line = " ".join(str(text).split())
    return line if len(line) <= _MAX_MESSAGE_LENGTH else f"{line[:_MAX_MESSAGE_LENGTH]}..."


def _stop_process(process: _Process) -> None:
    with process:  # closes the pipe and waits
        process.kill()


def _wait_for_result(process: _Process, directory: Path, on_poll: Callable[[], None]) -> Any:
    deadline, next_poll_time = time.monotonic() + TIMEOUT_SECONDS, 0.0
    while process.poll() is None and not (directory / "result").exists():
        if time.monotonic() >= deadline:
            raise ExportError(f"model preparation did not finish in {TIMEOUT_SECONDS:g} s")
        if time.monotonic() >= next_poll_time:
            on_poll()
            next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        time.sleep(_RESULT_POLL_SECONDS)
    if (directory / "result").exists():
        return pickle.loads((directory / "result").read_bytes())
    last_log_line = (directory / "log").read_text(errors="replace").strip().rpartition("\n")[2]
    exit_status = f"signal {-process.returncode}" if process.returncode < 0 else f"exit code {process.returncode}"
    raise ExportError(
        f"the model preparation process ended with {exit_status}. {to_single_line(last_log_line)}".strip()
    )


def _redirect_output(path: str | Path) -> None:
    with open(path, "ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())


def _execute_call(directory: Path) -> None:
    _redirect_output(directory / "log")
    function, args, timeout_seconds = pickle.loads((directory / "call").read_bytes())
    faulthandler.dump_traceback_later(timeout_seconds + _GRACE_SECONDS, exit=True)  # in case the parent is killed
    module_name, _, function_name = function.partition(":")
    try:
        result = getattr(importlib.import_module(module_name), function_name)(*args)
    except (ModelError, ExportError) as error:
        result = error
    except ModuleNotFoundError as error:
        advice = "; install PyTorch, or use an ONNX file, which does not need it" if error.name == "torch" else ""
        result = ExportError(to_single_line(f"{type(error).__name__}: {error}{advice}"))
    except Exception as error:  # the process boundary: torch, onnx and onnxruntime share no narrower class
        result = ExportError(to_single_line(f"{type(error).__name__}: {error}"))
    (directory / "partial").write_bytes(pickle.dumps(result))
    faulthandler.cancel_dump_traceback_later()
    _redirect_output(os.devnull)  # Windows cannot delete an open file
    (directory / "partial").replace(directory / "result")


def _serve_calls() -> None:
    """Execute the call in each directory that arrives on stdin, until the parent closes the pipe or dies."""
    with os.fdopen(os.dup(sys.stdin.fileno()), "rb") as requests, open(os.devnull, "rb") as null_file:
        os.dup2(null_file.fileno(), sys.stdin.fileno())  # user code must not block on the pipe
        while requests.peek(1):
            _execute_call(pickle.load(requests))
    os._exit(0)  # do not wait for threads that user code left running


if __name__ == "__main__":
    _serve_calls()
