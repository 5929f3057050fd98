"""A process that loads one model and handles the supervisor's requests. The timed region is in `_time_calls`.

NumPy may be among the uploaded packages, so modules that need it are imported only after `import_runtime`.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import governor, messages, steady_loop, system, wire
from .messages import Failure, ModelSpec, SearchSpec
from .protocol import WorkerRequest

if TYPE_CHECKING:
    from .backends import Backend, LoadedModel

MAX_SAMPLE_COUNT = 200  # per slice; more would enlarge the results file without improving the estimate
MAX_SLICE_ATTEMPTS = 2
PR_SET_PDEATHSIG = 1
OUT_OF_MEMORY_MESSAGES = ("bad_alloc", "Failed to allocate memory", "Cannot allocate memory")


class Worker:
    """Handles each WorkerRequest of `protocol`."""

    _backend: Backend
    _model: LoadedModel
    _idle_mb: float

    def import_runtime(self, location: messages.RuntimeLocation) -> messages.RuntimeInfo:
        sys.path[:0] = location.paths
        initial_thread_count = system.count_own_threads()
        import numpy.random  # noqa: F401  # generates the inputs, and must not count as the model's memory

        from . import backends, tensors  # noqa: F401

        self._backend = backends.BACKENDS[location.name]()
        self._idle_mb = system.get_memory_usage(os.getpid()).resident
        providers = self._backend.list_providers()
        # A forked process lacks its parent's other threads, so a runtime that has started any must be spawned.
        can_fork = system.can_fork() and system.count_own_threads() == initial_thread_count
        return messages.RuntimeInfo(self._backend.version, providers, can_fork)

    def fork_process(self, socket_descriptor: int) -> int:
        import socket

        with socket.socket(fileno=os.dup(socket_descriptor)) as connection:
            _, (input_descriptor, output_descriptor), _, _ = socket.recv_fds(connection, 1, 2)
        pid = os.fork()
        if pid == 0:
            _bind_to_parent()
            os.close(socket_descriptor)
            for source, target in ((input_descriptor, 0), (output_descriptor, 1), (output_descriptor, 2)):
                os.dup2(source, target)
            self._address_padding = _allocate_random_padding()
        os.close(input_descriptor)
        os.close(output_descriptor)
        return pid

    def reap_process(self, pid: int) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def load_model(self, spec: ModelSpec, call_count: int) -> messages.LoadResult:
        from . import backends, tensors

        start_time = time.perf_counter()
        run = self._backend.load_model(spec)
        model_load_seconds = time.perf_counter() - start_time
        loaded_mb = system.get_memory_usage(os.getpid()).resident
        self._model = backends.LoadedModel(spec, run, tensors.create_feeds(spec.inputs))
        call_seconds = [self._time_calls(0.0, 0.0).samples[0] for _ in range(call_count)]
        gc.disable()
        load_seconds = time.perf_counter() - start_time
        return messages.LoadResult(
            call_seconds, load_seconds, self._idle_mb, loaded_mb, _get_peak_mb(), model_load_seconds
        )

    def time_slice(self, warmup_seconds: float, timed_seconds: float) -> messages.SliceResult:
        """Time calls at the full clock. The slice is repeated if the governor lowers the clock during it."""
        start_cpu_seconds, thread_count = time.process_time(), self._model.spec.threads
        for _ in range(MAX_SLICE_ATTEMPTS):
            is_at_full_clock = self._raise_clock()
            result = self._time_calls(warmup_seconds, timed_seconds)
            if not (is_at_full_clock and governor.is_clock_lowered(thread_count)):
                break
        return messages.SliceResult(result.samples, result.major_fault_count, time.process_time() - start_cpu_seconds)

    def _raise_clock(self) -> bool:
        """Call the model until the governor raises the clock, and return False if it does not in time."""
        deadline = time.perf_counter() + governor.MAX_RAMP_SECONDS
        while governor.is_clock_lowered(self._model.spec.threads):
            if time.perf_counter() > deadline:
                return False
            self._model.run(self._model.feeds)
        return True

    def _time_calls(self, warmup_seconds: float, timed_seconds: float) -> messages.SliceResult:
        run, feeds, clock = self._model.run, self._model.feeds, time.perf_counter
        samples: list[float] = []
        start_cpu_seconds = time.process_time()
        deadline = clock() + warmup_seconds
        while clock() < deadline:
            run(feeds)
        start_fault_count = system.count_major_faults()
        deadline = clock() + timed_seconds
        while len(samples) < MAX_SAMPLE_COUNT:
            start = clock()
            run(feeds)
            stop = clock()
            samples.append(stop - start)
            if stop >= deadline:
                break
        return messages.SliceResult(
            [round(sample, 9) for sample in samples],
            system.count_major_faults() - start_fault_count,
            time.process_time() - start_cpu_seconds,
        )

    def time_each_call(self, warmup_seconds: float, timed_seconds: float) -> messages.SliceResult:
        return steady_loop.time_each_call(self._model, warmup_seconds, timed_seconds)

    def time_mean_call(self, warmup_seconds: float, timed_seconds: float) -> messages.SliceResult:
        return steady_loop.time_mean_call(self._model, warmup_seconds, timed_seconds)

    def compute_outputs(self) -> messages.OutputsResult:
        """Call the model once more. The peak memory is read before the outputs are packed."""
        from . import tensors

        start_time = time.perf_counter()
        outputs = self._model.run(self._model.feeds)
        call_seconds = time.perf_counter() - start_time
        # Runtimes memory-map external weights, so pages that no call reads are missing from the resident size.
        peak_mb = _get_peak_mb() + system.get_nonresident_mb(self._model.spec.file_paths)
        return messages.OutputsResult([tensors.pack_output(output) for output in outputs], call_seconds, peak_mb)

    def profile_model(self, spec: ModelSpec, call_count: int) -> list[messages.ProfiledCall]:
        from . import backends, profiler

        assert isinstance(self._backend, backends.OnnxRuntimeBackend)
        return profiler.profile_model(self._backend, spec, call_count)

    def count_correct(
        self, samples_path: str, start: int, labels: Sequence[int], preprocessing: messages.Preprocessing | None
    ) -> int:
        from . import evaluation

        return evaluation.count_correct(self._model, samples_path, start, labels, preprocessing)

    def compare_outputs(self, samples_path: str, reference: ModelSpec) -> messages.OutputDeviation:
        from . import evaluation

        return evaluation.compare_outputs(self._model, self._backend.load_model(reference), samples_path)

    def search_image(self, spec: SearchSpec, name: str) -> messages.QueryResult:
        from . import image_search

        return image_search.search_image(self._model, spec, name)

    def find_neighbor_labels(self, spec: SearchSpec, start: int, names: Sequence[str]) -> messages.NeighborLabels:
        from . import image_search

        return image_search.find_neighbor_labels(self._model, spec, start, names)


def _get_peak_mb() -> float:
    return system.get_own_peak_mb() + (system.get_memory_usage(os.getpid()).swapped or 0.0)


def _allocate_random_padding() -> tuple[object, object]:
    """Shift the addresses of later allocations, which would otherwise be equal in all forks of one process."""
    import mmap

    page_count, heap_size = (1 + int.from_bytes(os.urandom(2), "little") % limit for limit in (4096, 1 << 16))
    return mmap.mmap(-1, page_count * mmap.PAGESIZE, mmap.MAP_PRIVATE), bytes(heap_size)


def _bind_to_parent() -> None:
    """Have the kernel kill this process when its parent exits, which a suspended process cannot detect."""
    if system.LINUX:
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")  # the OOM killer then selects this process, not sshd
    elif sys.platform != "win32":
        os.setpgid(0, 0)  # an orphaned process group with a stopped member receives SIGHUP


def _handle_request(worker: Worker, request: object) -> object:
    try:
        assert isinstance(request, WorkerRequest)
        return request.dispatch(worker)
    except Exception as error:  # a runtime can raise any type, and its message becomes the row's
        if isinstance(error, MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY_MESSAGES):
            return Failure("out of memory: the system refused an allocation", "memory")
        return Failure(wire.summarize_exception(error), "error")


def main(sources: dict[str, str], reply_prefix: str) -> None:
    _bind_to_parent()
    worker = Worker()
    with contextlib.suppress(EOFError):
        while True:
            reply = _handle_request(worker, wire.read_request(sys.stdin.buffer))
            wire.write_reply(sys.stdout.buffer, reply_prefix, reply)
