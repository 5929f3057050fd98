"""A job is a case whose runtime and files are on a device."""

import dataclasses
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import TypeVar

from devices.agent.messages import InputSpec, LoadResult, ModelSpec, OutputsResult
from devices.client.bundle import Bundle, BundleFile
from devices.errors import NoBuildError, WorkerError
from devices.runtimes import provisioning
from devices.runtimes.catalog import FALLBACK_RUNTIME, RuntimeSpec
from devices.runtimes.provisioning import ProvisionedRuntime
from exporters.errors import ExportError
from exporters.model import HashedFile
from harness.cases.case import Case, RunnableFiles
from harness.cases.conversion import prepare_runnable_files
from harness.errors import UsageError
from harness.measurement.device_pool import DeviceLease

Key = TypeVar("Key", bound=Hashable)  # how a caller identifies its jobs

# A worker counts as hung when it takes this much longer than the device's speed and the model's size explain.
MIN_TIMEOUT_SECONDS = 30.0
START_TIMEOUT_FACTOR = 60
CALL_TIMEOUT_FACTOR = 10
MIN_LOAD_MB_PER_SECOND = 2.0
MAX_THREADS_PER_CORE = 16
RUNNER_FILE_NAMES = ("run.py", "settings.json")  # in a tuned directory; the runtime does not load them


@dataclass(frozen=True)
class MemoryProbeResult:
    """The memory and the approximate times of a job, from one new worker."""

    memory_mb: float  # growth of the RSS after importing the runtime
    peak_mb: float
    call_seconds: float
    load_seconds: float  # including the first calls
    model_load_seconds: float | None = None  # the runtime's load alone
    first_call_seconds: float | None = None

    @classmethod
    def from_replies(cls, load: LoadResult, outputs: OutputsResult) -> "MemoryProbeResult":
        call_seconds = min([outputs.call_seconds, *load.call_seconds])
        return cls(
            outputs.peak_mb - load.idle_mb,
            outputs.peak_mb,
            call_seconds,
            load.load_seconds,
            load.model_load_seconds,
            load.call_seconds[0],
        )


@dataclass(frozen=True)
class Job:
    case: Case
    runtime: ProvisionedRuntime
    runnable: RunnableFiles  # on the controller
    model_spec: ModelSpec
    base_timeout_seconds: float  # for starting a worker and loading the model
    file_mb: float | None = dataclasses.field(default=None, kw_only=True)  # of the files that the runtime loads

    @property
    def threads(self) -> int:
        return self.model_spec.threads

    @property
    def can_resize_batch(self) -> bool:
        """Whether the uploaded file also runs at smaller batch sizes. A LiteRT conversion has a fixed one."""
        return self.case.model.resizable and (self.model_spec.per_image or not self.model_spec.runtime_inputs)

    def add_probe(self, probe: MemoryProbeResult, warnings: Sequence[str] = ()) -> "ProbedJob":
        return ProbedJob(
            self.case,
            self.runtime,
            self.runnable,
            self.model_spec,
            self.base_timeout_seconds,
            probe,
            tuple(warnings),
            file_mb=self.file_mb,
        )

    def resize_batch(self, batch: int) -> ModelSpec:
        """Return `model_spec` with inputs of another batch size."""
        inputs = [
            dataclasses.replace(spec, shape=[batch if i == spec.batch_axis else n for i, n in enumerate(spec.shape)])
            for spec in self.model_spec.inputs
        ]
        return dataclasses.replace(self.model_spec, inputs=inputs)


@dataclass(frozen=True)
class ProbedJob(Job):
    """A job that fits in memory and has correct outputs, so it can be timed."""

    probe: MemoryProbeResult
    warnings: tuple[str, ...]

    def get_timeout(self, call_count: float) -> float:
        """Return the timeout in seconds for a request that calls the model `call_count` times."""
        return self.base_timeout_seconds + CALL_TIMEOUT_FACTOR * call_count * self.probe.call_seconds


class JobFactory:
    """Creates jobs on one device, and provisions each runtime once."""

    def __init__(self, lease: DeviceLease, needs_pillow: bool = False) -> None:
        self._lease = lease
        self._needs_pillow = needs_pillow
        self._runtimes: dict[RuntimeSpec, ProvisionedRuntime | WorkerError] = {}

    def get_thread_count(self, case: Case) -> int:
        """Raises UsageError if the count exceeds MAX_THREADS_PER_CORE on this device."""
        device, core_count = self._lease.session.device, self._lease.session.machine.cores
        if case.tuning:
            thread_count, remedy = case.tuning.threads, "run `bench tune` on this device to replace settings.json"
        elif case.threads:
            thread_count, remedy = case.threads, "pass a lower --threads"
        else:
            thread_count, remedy = device.threads or core_count, "lower `threads` in the inventory"
        if thread_count > MAX_THREADS_PER_CORE * core_count:
            raise UsageError(
                f"{device.name}: {thread_count} threads exceed the limit of {MAX_THREADS_PER_CORE * core_count} "
                f"({MAX_THREADS_PER_CORE} per core, {core_count} usable); {remedy}"
            )
        return thread_count

    def provision_runtime(self, spec: RuntimeSpec) -> ProvisionedRuntime:
        if spec not in self._runtimes:
            self._lease.update_status(f"setting up {spec.name}")
            context = self._lease.context
            try:
                self._runtimes[spec] = provisioning.provision_runtime(
                    self._lease.session, spec, context.cache_directory, context.progress.log_message, self._needs_pillow
                )
            except WorkerError as error:
                self._runtimes[spec] = error
        runtime = self._runtimes[spec]
        if isinstance(runtime, WorkerError):
            raise runtime
        return runtime

    def create_job(self, case: Case) -> Job:
        """Raises WorkerError if the runtime or the files cannot be made available on the device."""
        thread_count, model = self.get_thread_count(case), case.model
        try:
            runtime = self.provision_runtime(case.runtime)
        except NoBuildError as error:
            if case.runtime.origin != "default" or case.tuning:
                raise
            try:
                return self.create_job(dataclasses.replace(case, runtime=FALLBACK_RUNTIME))
            except NoBuildError:
                raise error from None
        try:
            runnable = prepare_runnable_files(case, self._lease.session.machine, self._lease.context.progress)
        except ExportError as error:
            raise WorkerError(str(error)) from error
        entry, model_files = runnable.entry, runnable.files
        model_paths = self.upload_files(model.name, model_files, entry)
        input_files = {tensor.file: model.files[tensor.file] for tensor in model.inputs if tensor.file}
        input_paths = self.upload_files(f"inputs of {model.name}", input_files) if input_files else {}
        inputs = [
            InputSpec(
                tensor.name,
                tensor.dtype,
                tensor.shape,
                tensor.batch_axis,
                tensor.low,
                tensor.high,
                input_paths[tensor.file] if tensor.file else None,
            )
            for tensor in model.inputs
        ]
        model_spec = ModelSpec(
            path=model_paths[entry],
            file_paths=list(model_paths.values()),
            inputs=inputs,
            threads=thread_count,
            providers=runtime.providers,
            precision=case.runtime.precision,
            runner_settings=json.dumps(case.tuning.settings) if case.tuning else None,
            runtime_inputs=runnable.interface.inputs,
            runtime_outputs=runnable.interface.outputs,
            per_image=runnable.interface.per_image,
        )
        start_timeout = max(
            MIN_TIMEOUT_SECONDS, START_TIMEOUT_FACTOR * runtime.start_seconds, self._lease.context.max_seconds or 0
        )
        runner_names = set(RUNNER_FILE_NAMES) if case.tuning else set()
        size_mb = sum(file.path.stat().st_size for name, file in model_files.items() if name not in runner_names) / 1e6
        return Job(
            case, runtime, runnable, model_spec, start_timeout + size_mb / MIN_LOAD_MB_PER_SECOND, file_mb=size_mb
        )

    def upload_files(self, title: str, files: Mapping[str, HashedFile], entry: str | None = None) -> dict[str, str]:
        """Upload `files` as one bundle, and return each one's path on the device, by name."""
        # A single-file model gets a fixed name, so that a renamed copy is not uploaded again.
        names = {name: f"model{PurePath(name).suffix}" if list(files) == [entry] else name for name in files}
        bundle = Bundle(title, tuple(BundleFile(names[name], file.path, file.sha256) for name, file in files.items()))
        paths = self._lease.session.upload_bundle(bundle)
        return {name: paths[names[name]] for name in files}

    def upload_file(self, title: str, name: str, file: HashedFile) -> str:
        return self.upload_files(title, {name: file})[name]
