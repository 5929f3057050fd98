"""Every request of the agent protocol.

The type argument of a request's base class is the type of its reply, and `dispatch` calls the method that handles it.
mypy therefore checks the client and the handler against the same declaration. Any request may be answered with a
`Failure` instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from . import messages
from .messages import Failure, FileInfo, ModelSpec, RuntimeInfo, RuntimeLocation, SearchSpec
from .wire import Message

if TYPE_CHECKING:
    from .supervisor import Supervisor
    from .worker import Worker

Reply = TypeVar("Reply")


class SupervisorRequest(Message, Generic[Reply]):
    """A request from the controller to the supervisor."""

    def dispatch(self, supervisor: Supervisor) -> Reply:
        raise NotImplementedError


class WorkerRequest(Message, Generic[Reply]):
    """A request from the supervisor to a worker. The controller sends one inside CallWorker or RunRound."""

    def dispatch(self, worker: Worker) -> Reply:
        raise NotImplementedError


@dataclass(frozen=True)
class Heartbeat(Message):
    """Sent periodically in both directions. It has no reply."""


@dataclass(frozen=True)
class UploadChunk(Message):
    data: bytes
    is_compressed: bool


@dataclass(frozen=True)
class EndUpload(Message):
    """The last message of a StoreBundle request."""


@dataclass(frozen=True)
class StartedWorker(Message):
    worker_id: int
    runtime: RuntimeInfo | Failure


@dataclass(frozen=True)
class OpenSession(SupervisorRequest[messages.MachineInfo]):
    workdir: str | None

    def dispatch(self, supervisor: Supervisor) -> messages.MachineInfo:
        return supervisor.open_session(self.workdir)


@dataclass(frozen=True)
class TryLock(SupervisorRequest[bool]):
    def dispatch(self, supervisor: Supervisor) -> bool:
        return supervisor.try_lock()


@dataclass(frozen=True)
class ReadSensors(SupervisorRequest[messages.SensorReading]):
    def dispatch(self, supervisor: Supervisor) -> messages.SensorReading:
        return supervisor.read_sensors()


@dataclass(frozen=True)
class OpenPowerSource(SupervisorRequest[messages.PowerSourceInfo]):
    command: str | None  # None selects the device's own sensor

    def dispatch(self, supervisor: Supervisor) -> messages.PowerSourceInfo:
        return supervisor.power_sampler.open_power_source(self.command)


@dataclass(frozen=True)
class StartPowerSampling(SupervisorRequest[None]):
    def dispatch(self, supervisor: Supervisor) -> None:
        supervisor.power_sampler.start_power_sampling()


@dataclass(frozen=True)
class TakePowerReadings(SupervisorRequest[Sequence[messages.PowerReading]]):
    def dispatch(self, supervisor: Supervisor) -> Sequence[messages.PowerReading]:
        return supervisor.power_sampler.take_power_readings()


@dataclass(frozen=True)
class StopPowerSampling(SupervisorRequest[None]):
    def dispatch(self, supervisor: Supervisor) -> None:
        supervisor.power_sampler.stop_power_sampling()


@dataclass(frozen=True)
class ReadMemory(SupervisorRequest[messages.MemoryStatus]):
    def dispatch(self, supervisor: Supervisor) -> messages.MemoryStatus:
        return supervisor.read_memory()


@dataclass(frozen=True)
class FindBundle(SupervisorRequest["str | None"]):
    key: str
    size: int

    def dispatch(self, supervisor: Supervisor) -> str | None:
        return supervisor.find_bundle(self.key, self.size)


@dataclass(frozen=True)
class StoreBundle(SupervisorRequest[str]):
    """Followed by the contents of `files` as UploadChunk messages, and then by EndUpload."""

    key: str
    files: Sequence[FileInfo]

    def dispatch(self, supervisor: Supervisor) -> str:
        return supervisor.store_bundle(self.key, self.files)


@dataclass(frozen=True)
class ClearStore(SupervisorRequest[float]):
    def dispatch(self, supervisor: Supervisor) -> float:
        return supervisor.clear_store()


@dataclass(frozen=True)
class StartWorkers(SupervisorRequest[Sequence[StartedWorker]]):
    locations: Sequence[RuntimeLocation]
    may_fork: bool
    timeout_seconds: float

    def dispatch(self, supervisor: Supervisor) -> Sequence[StartedWorker]:
        return supervisor.start_workers(self.locations, self.may_fork, self.timeout_seconds)


@dataclass(frozen=True)
class StopForkServers(SupervisorRequest[None]):
    def dispatch(self, supervisor: Supervisor) -> None:
        supervisor.stop_fork_servers()


@dataclass(frozen=True)
class StopWorkers(SupervisorRequest[None]):
    worker_ids: Sequence[int]

    def dispatch(self, supervisor: Supervisor) -> None:
        supervisor.stop_workers(self.worker_ids)


@dataclass(frozen=True)
class CallWorker(SupervisorRequest[Reply]):
    worker_id: int
    request: WorkerRequest[Reply]
    timeout_seconds: float  # after this, the worker is killed as hung

    def dispatch(self, supervisor: Supervisor) -> Reply:
        return supervisor.call_worker(self.worker_id, self.request, self.timeout_seconds)


@dataclass(frozen=True)
class RunRound(SupervisorRequest[messages.RoundResult]):
    turns: Sequence[CallWorker[messages.SliceResult]]

    def dispatch(self, supervisor: Supervisor) -> messages.RoundResult:
        return supervisor.run_round(self.turns)


@dataclass(frozen=True)
class ImportRuntime(WorkerRequest[RuntimeInfo]):
    location: RuntimeLocation

    def dispatch(self, worker: Worker) -> RuntimeInfo:
        return worker.import_runtime(self.location)


@dataclass(frozen=True)
class ForkWorker(WorkerRequest[int]):
    """The parent replies with the child's process ID. The child replies with 0, on the pipes sent to the socket."""

    socket_descriptor: int

    def dispatch(self, worker: Worker) -> int:
        return worker.fork_process(self.socket_descriptor)


@dataclass(frozen=True)
class ReapWorker(WorkerRequest[int]):
    pid: int

    def dispatch(self, worker: Worker) -> int:
        return worker.reap_process(self.pid)


@dataclass(frozen=True)
class LoadModel(WorkerRequest[messages.LoadResult]):
    spec: ModelSpec
    call_count: int

    def dispatch(self, worker: Worker) -> messages.LoadResult:
        return worker.load_model(self.spec, self.call_count)


@dataclass(frozen=True)
class TimeSlice(WorkerRequest[messages.SliceResult]):
    warmup_seconds: float
    timed_seconds: float

    def dispatch(self, worker: Worker) -> messages.SliceResult:
        return worker.time_slice(self.warmup_seconds, self.timed_seconds)


@dataclass(frozen=True)
class TimeEachCall(WorkerRequest[messages.SliceResult]):
    warmup_seconds: float
    timed_seconds: float

    def dispatch(self, worker: Worker) -> messages.SliceResult:
        return worker.time_each_call(self.warmup_seconds, self.timed_seconds)


@dataclass(frozen=True)
class TimeMeanCall(WorkerRequest[messages.SliceResult]):
    warmup_seconds: float
    timed_seconds: float

    def dispatch(self, worker: Worker) -> messages.SliceResult:
        return worker.time_mean_call(self.warmup_seconds, self.timed_seconds)


@dataclass(frozen=True)
class ComputeOutputs(WorkerRequest[messages.OutputsResult]):
    def dispatch(self, worker: Worker) -> messages.OutputsResult:
        return worker.compute_outputs()


@dataclass(frozen=True)
class ProfileModel(WorkerRequest[Sequence[messages.ProfiledCall]]):
    spec: ModelSpec
    call_count: int

    def dispatch(self, worker: Worker) -> Sequence[messages.ProfiledCall]:
        return worker.profile_model(self.spec, self.call_count)


@dataclass(frozen=True)
class CountCorrect(WorkerRequest[int]):
    samples_path: str
    start: int
    labels: Sequence[int]
    preprocessing: messages.Preprocessing | None

    def dispatch(self, worker: Worker) -> int:
        return worker.count_correct(self.samples_path, self.start, self.labels, self.preprocessing)


@dataclass(frozen=True)
class CompareOutputs(WorkerRequest[messages.OutputDeviation]):
    samples_path: str
    reference: ModelSpec

    def dispatch(self, worker: Worker) -> messages.OutputDeviation:
        return worker.compare_outputs(self.samples_path, self.reference)


@dataclass(frozen=True)
class SearchImage(WorkerRequest[messages.QueryResult]):
    spec: SearchSpec
    name: str

    def dispatch(self, worker: Worker) -> messages.QueryResult:
        return worker.search_image(self.spec, self.name)


@dataclass(frozen=True)
class FindNeighborLabels(WorkerRequest[messages.NeighborLabels]):
    spec: SearchSpec
    start: int
    names: Sequence[str]

    def dispatch(self, worker: Worker) -> messages.NeighborLabels:
        return worker.find_neighbor_labels(self.spec, self.start, self.names)
