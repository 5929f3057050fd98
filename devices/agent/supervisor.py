"""The one long-lived process on a device. It stores files, manages workers, and reads the sensors between slices."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import signal
import time
import zlib
from collections.abc import Iterator, Sequence

from . import lock, machine, messages, system, wire
from .channel import ControllerChannel
from .launcher import WorkerLauncher
from .messages import AgentError, Failure, SliceResult
from .power_sampler import PowerSampler
from .protocol import CallWorker, Reply, StartedWorker, SupervisorRequest, UploadChunk, WorkerRequest
from .sensors import Sensors
from .store import BundleStore
from .worker_process import WorkerProcess


class Supervisor:
    """Handles each SupervisorRequest of `protocol`."""

    def __init__(self, sources: dict[str, str], reply_prefix: str) -> None:
        self._launcher = WorkerLauncher(sources, reply_prefix)
        self._workers: dict[int, WorkerProcess] = {}
        self._worker_ids = itertools.count()
        self._store = BundleStore(None)
        self._sensors = Sensors()
        self.power_sampler = PowerSampler()
        self._channel = ControllerChannel(reply_prefix, self._clean_up)

    def serve_requests(self) -> None:
        self._channel.start_threads()
        for name in ("SIGTERM", "SIGHUP", "SIGINT"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: self._channel.terminate_process())
        while True:
            request = self._channel.receive_request()
            try:
                assert isinstance(request, SupervisorRequest)
                reply = request.dispatch(self)
            except AgentError as error:
                reply = error.to_failure()
            except Exception as error:  # exiting here would hide the cause and orphan the workers
                reply = Failure(f"the agent failed: {wire.summarize_exception(error)}", "error")
            self._channel.send_reply(reply)

    def open_session(self, workdir: str | None) -> messages.MachineInfo:
        self._store = BundleStore(workdir)
        return machine.describe_machine(disk_mb=self._store.get_free_bytes() / system.MB)

    def try_lock(self) -> bool:
        return lock.try_acquire_lock()

    def read_sensors(self) -> messages.SensorReading:
        return self._sensors.read_sensors()

    def read_memory(self) -> messages.MemoryStatus:
        return messages.MemoryStatus(system.get_system_memory()[1], system.get_own_peak_mb())

    def find_bundle(self, key: str, size: int) -> str | None:
        """Return the bundle's directory. If it is absent, check that `size` bytes can be stored and return None."""
        directory = self._store.find_bundle(key)
        if directory is None:
            self._store.check_free_space(size)
        return directory

    def store_bundle(self, key: str, files: Sequence[messages.FileInfo]) -> str:
        chunks = self._receive_chunks()
        try:
            return self._store.store_bundle(key, files, chunks)
        finally:
            for _ in chunks:  # the controller sends the remaining chunks even after a failure
                pass

    def clear_store(self) -> float:
        """Remove every stored bundle and the lock file, and return the MB freed."""
        freed_bytes = self._store.clear_bundles()
        with contextlib.suppress(OSError):  # another account may own it
            if not os.path.getsize(lock.get_lock_path()):  # EDGE_BENCH_LOCK may name a file with the user's data
                os.unlink(lock.get_lock_path())
        return freed_bytes / system.MB

    def start_workers(
        self, locations: Sequence[messages.RuntimeLocation], may_fork: bool, timeout_seconds: float
    ) -> list[StartedWorker]:
        """Start one worker per location. They start concurrently, since nothing is being timed."""
        started = []
        for process, runtime in self._launcher.start_workers(locations, may_fork, timeout_seconds):
            started.append(StartedWorker(next(self._worker_ids), runtime))
            if process:
                self._workers[started[-1].worker_id] = process
        return started

    def stop_workers(self, worker_ids: Sequence[int]) -> None:
        processes = [self._workers.pop(worker_id) for worker_id in worker_ids if worker_id in self._workers]
        for process in processes:
            process.send_kill_signal()
        for process in processes:  # releasing their memory must not overlap the next timed slice
            process.kill_process()

    def stop_fork_servers(self) -> None:
        """Release the memory of the fork servers, unless a worker is alive."""
        if not self._workers:
            self._launcher.stop_servers()

    def call_worker(self, worker_id: int, request: WorkerRequest[Reply], timeout_seconds: float) -> Reply:
        reply = self._try_call_worker(worker_id, request, timeout_seconds)
        if isinstance(reply, Failure):
            raise AgentError(reply.message, reply.cause)
        return reply

    def run_round(self, turns: Sequence[CallWorker[SliceResult]]) -> messages.RoundResult:
        """Run each worker's slice in sequence. Sensors are read between slices, while all workers are suspended."""
        results = []
        before = dataclasses.replace(self._sensors.read_sensors(), clock_mhz=None)  # the idle clock is irrelevant
        start_time, start_busy, start_own = time.monotonic(), system.get_busy_seconds(), _get_own_cpu_seconds()
        for turn in turns:
            with self._sensors.monitor_voltage() as alarm_event:
                result = self._try_call_worker(turn.worker_id, turn.request, turn.timeout_seconds)
            after = self._sensors.read_sensors()
            swap_mb = system.get_memory_usage(self._workers[turn.worker_id].pid).swapped
            results.append(messages.TurnResult(result, before, after, swap_mb, alarm_event.is_set()))
            before = after
        # The kernel counts CPU time in 10 ms ticks, too coarse for one slice, so load is measured over the round.
        end_busy = system.get_busy_seconds()
        worker_seconds = sum(turn.result.cpu_seconds for turn in results if isinstance(turn.result, SliceResult))
        own_seconds = _get_own_cpu_seconds() - start_own + worker_seconds
        other_seconds = (
            None if start_busy is None or end_busy is None else max(0.0, end_busy - start_busy - own_seconds)
        )
        return messages.RoundResult(results, time.monotonic() - start_time, other_seconds)

    def _try_call_worker(
        self, worker_id: int, request: WorkerRequest[Reply], timeout_seconds: float
    ) -> Reply | Failure:
        self._workers[worker_id].send_request(request)
        return self._workers[worker_id].receive_reply(request, timeout_seconds)

    def _receive_chunks(self) -> Iterator[bytes]:
        while isinstance(chunk := self._channel.receive_request(), UploadChunk):
            yield zlib.decompress(chunk.data) if chunk.is_compressed else chunk.data

    def _clean_up(self) -> None:
        for worker in list(self._workers.values()):
            worker.send_kill_signal()
        self._launcher.stop_servers()
        self._store.remove_partial_uploads()
        self.power_sampler.stop_power_sampling()


def _get_own_cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def main(sources: dict[str, str], reply_prefix: str) -> None:
    Supervisor(sources, reply_prefix).serve_requests()
