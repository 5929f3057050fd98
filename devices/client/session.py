"""The client for one device's supervisor, with a method per operation."""

import contextlib
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence

from devices.agent import boot, messages, protocol
from devices.agent.messages import MachineInfo, RuntimeLocation
from devices.agent.wire import Message
from devices.client.bundle import Bundle
from devices.client.connection import Connection
from devices.client.worker import SliceRequest, WorkerClient
from devices.errors import WorkerError
from devices.inventory import Device
from devices.prompts import Prompts
from devices.transport.local import LocalPipe
from devices.transport.pipe import Pipe

REMOTE_RECOVERY_ADVICE = "check the device's power and network"
LOCAL_RECOVERY_ADVICE = "the agent was killed, or this command was suspended for too long"
IMPORT_TIMEOUT_SECONDS = 300.0  # covers importing torch from a cold SD card


class Session:
    """A connection to a device. Create one with `open_session`."""

    def __init__(
        self, device: Device, machine: MachineInfo, connection: Connection, log_message: Callable[[str], None]
    ) -> None:
        self.device = device
        self.machine = machine
        self._connection = connection
        self._log_message = log_message
        self._bundle_directories: dict[str, str] = {}  # by bundle key

    def close(self) -> None:
        self._connection.close()

    def try_lock(self) -> bool:
        return self._connection.call_supervisor(protocol.TryLock())

    def read_memory(self) -> messages.MemoryStatus:
        return self._connection.call_supervisor(protocol.ReadMemory())

    def get_available_mb(self) -> float:
        return self.read_memory().available_mb

    def read_sensors(self) -> messages.SensorReading:
        return self._connection.call_supervisor(protocol.ReadSensors())

    def open_power_source(self, command: str | None) -> messages.PowerSourceInfo:
        return self._connection.call_supervisor(protocol.OpenPowerSource(command))

    def start_power_sampling(self) -> None:
        self._connection.call_supervisor(protocol.StartPowerSampling())

    def take_power_readings(self) -> Sequence[messages.PowerReading]:
        return self._connection.call_supervisor(protocol.TakePowerReadings())

    def stop_power_sampling(self) -> None:
        self._connection.call_supervisor(protocol.StopPowerSampling())

    def run_turn(
        self, worker: WorkerClient, request: protocol.WorkerRequest[messages.SliceResult], timeout_seconds: float
    ) -> messages.TurnResult:
        """Run `request` in `worker`, and read the sensors before and after it."""
        turn = protocol.CallWorker(worker.worker_id, request, timeout_seconds)
        return self._connection.call_supervisor(protocol.RunRound([turn])).turns[0]

    def clear_store(self) -> float:
        """Remove every uploaded bundle, and return the MB freed."""
        return self._connection.call_supervisor(protocol.ClearStore())

    def has_bundle(self, bundle: Bundle) -> bool:
        return self.device.ssh is None or bool(self._connection.call_supervisor(protocol.FindBundle(bundle.key, 0)))

    def upload_bundle(self, bundle: Bundle) -> dict[str, str]:
        """Upload `bundle` unless the device has it, and return each file's path there, by name."""
        if self.device.ssh is None:
            return {file.name: str(file.path.absolute()) for file in bundle.files}
        key = bundle.key
        if key not in self._bundle_directories:
            files = [messages.FileInfo(file.name, file.path.stat().st_size, file.sha256) for file in bundle.files]
            size = sum(file.size for file in files)
            directory = self._connection.call_supervisor(protocol.FindBundle(key, size))
            if directory is None:
                self._log_message(f"{self.device.name}: uploading {bundle.title} ({size / 1e6:.2f} MB)")
                directory = self._connection.call_supervisor(protocol.StoreBundle(key, files), _iter_chunks(bundle))
            self._bundle_directories[key] = directory
        return {file.name: f"{self._bundle_directories[key]}/{file.name}" for file in bundle.files}

    @contextlib.contextmanager
    def start_workers(
        self, locations: Sequence[RuntimeLocation], may_fork: bool = True
    ) -> Iterator[list[WorkerClient | WorkerError]]:
        """Start one worker per location, with its runtime imported. They are stopped when the context exits.

        The RSS of a forked worker omits library pages that it has not touched, so measure memory without `may_fork`.
        """
        started = self._connection.call_supervisor(protocol.StartWorkers(locations, may_fork, IMPORT_TIMEOUT_SECONDS))
        try:
            yield [
                WorkerError.from_failure(worker.runtime)
                if isinstance(worker.runtime, messages.Failure)
                else WorkerClient(self._connection, worker.worker_id, worker.runtime)
                for worker in started
            ]
        finally:
            # An interrupt can leave a request half sent. Closing the connection then stops the workers.
            if not isinstance(sys.exception(), KeyboardInterrupt):
                self._connection.call_supervisor(protocol.StopWorkers([worker.worker_id for worker in started]))

    @contextlib.contextmanager
    def start_worker(self, location: RuntimeLocation, may_fork: bool = True) -> Iterator[WorkerClient]:
        with self.start_workers([location], may_fork) as (worker,):
            yield require_worker(worker)

    def stop_fork_servers(self) -> None:
        """Release the memory of the processes that workers are forked from. They restart when next needed."""
        self._connection.call_supervisor(protocol.StopForkServers())

    def run_round(self, requests: Sequence[SliceRequest]) -> messages.RoundResult:
        """Time one slice per request, in sequence, and read the sensors between slices."""
        return self._connection.call_supervisor(protocol.RunRound([request.to_message() for request in requests]))


def open_session(device: Device, prompts: Prompts, log_message: Callable[[str], None]) -> Session:
    """Log in to `device` and start its supervisor."""
    pipe = _start_interpreter(device, prompts)
    connection = Connection(pipe, REMOTE_RECOVERY_ADVICE if device.ssh else LOCAL_RECOVERY_ADVICE)
    try:
        connection.start_supervisor()
        machine = connection.call_supervisor(protocol.OpenSession(device.workdir))
    except BaseException:
        connection.close()
        raise
    return Session(device, machine, connection, log_message)


def require_worker(worker: WorkerClient | WorkerError) -> WorkerClient:
    """Return an element of `Session.start_workers`, or raise it if the worker did not start."""
    if isinstance(worker, WorkerError):
        raise worker
    return worker


def _start_interpreter(device: Device, prompts: Prompts) -> Pipe:
    if device.ssh is None:
        return LocalPipe([device.python or sys.executable, "-c", boot.COMMAND])
    from devices.transport import ssh  # paramiko is slow to import

    return ssh.start_remote_process(device, [device.python or "python3", "-c", boot.COMMAND], prompts)


def _iter_chunks(bundle: Bundle) -> Iterator[Message]:
    for file in bundle.files:
        for chunk in file.read_chunks():
            yield protocol.UploadChunk(zlib.compress(chunk, 1) if bundle.compressible else chunk, bundle.compressible)
    yield protocol.EndUpload()
