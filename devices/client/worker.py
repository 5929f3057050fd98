"""The controller's handle on one worker, with a method per operation."""

from collections.abc import Sequence
from dataclasses import dataclass

from devices.agent import messages, protocol
from devices.agent.messages import ModelSpec, RuntimeInfo, SearchSpec
from devices.agent.protocol import Reply, WorkerRequest
from devices.client.connection import Connection


@dataclass(frozen=True)
class WorkerClient:
    """Each method raises WorkerError if the worker fails, or does not reply within `timeout_seconds`."""

    connection: Connection
    worker_id: int
    runtime: RuntimeInfo

    def load_model(self, spec: ModelSpec, call_count: int, timeout_seconds: float) -> messages.LoadResult:
        """Load the model and call it `call_count` times."""
        return self._call_worker(protocol.LoadModel(spec, call_count), timeout_seconds)

    def time_slice(self, warmup_seconds: float, timed_seconds: float, timeout_seconds: float) -> messages.SliceResult:
        """Time one slice outside a round, without sensor readings."""
        return self._call_worker(protocol.TimeSlice(warmup_seconds, timed_seconds), timeout_seconds)

    def compute_outputs(self, timeout_seconds: float) -> messages.OutputsResult:
        return self._call_worker(protocol.ComputeOutputs(), timeout_seconds)

    def profile_model(
        self, spec: ModelSpec, call_count: int, timeout_seconds: float
    ) -> Sequence[messages.ProfiledCall]:
        return self._call_worker(protocol.ProfileModel(spec, call_count), timeout_seconds)

    def count_correct(
        self,
        samples_path: str,
        start: int,
        labels: Sequence[int],
        preprocessing: messages.Preprocessing | None,
        timeout_seconds: float,
    ) -> int:
        """Classify the samples from index `start` on, and return how many match `labels`."""
        return self._call_worker(protocol.CountCorrect(samples_path, start, labels, preprocessing), timeout_seconds)

    def compare_outputs(
        self, samples_path: str, reference: ModelSpec, timeout_seconds: float
    ) -> messages.OutputDeviation:
        """Load `reference` beside the loaded model, and compare their outputs on the samples."""
        return self._call_worker(protocol.CompareOutputs(samples_path, reference), timeout_seconds)

    def search_image(self, spec: SearchSpec, name: str, timeout_seconds: float) -> messages.QueryResult:
        return self._call_worker(protocol.SearchImage(spec, name), timeout_seconds)

    def find_neighbor_labels(
        self, spec: SearchSpec, start: int, names: Sequence[str], timeout_seconds: float
    ) -> messages.NeighborLabels:
        return self._call_worker(protocol.FindNeighborLabels(spec, start, names), timeout_seconds)

    def stop_process(self) -> None:
        """Release the worker's memory before the context that started it exits."""
        self.connection.call_supervisor(protocol.StopWorkers([self.worker_id]))

    def _call_worker(self, request: WorkerRequest[Reply], timeout_seconds: float) -> Reply:
        return self.connection.call_supervisor(protocol.CallWorker(self.worker_id, request, timeout_seconds))


@dataclass(frozen=True)
class SliceRequest:
    """One worker's turn in a round."""

    worker: WorkerClient
    warmup_seconds: float
    timed_seconds: float
    timeout_seconds: float

    def to_message(self) -> protocol.CallWorker[messages.SliceResult]:
        request = protocol.TimeSlice(self.warmup_seconds, self.timed_seconds)
        return protocol.CallWorker(self.worker.worker_id, request, self.timeout_seconds)
