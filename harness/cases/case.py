"""A case is a model with its inputs and runtime settings, independent of any device."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from devices.agent.messages import Preprocessing, RuntimeTensor
from devices.runtimes.catalog import DEFAULT_PRECISION, RUNTIMES, ModelFormat, RuntimeSpec
from exporters.model import HashedFile, Model, ModelInput
from harness.cases.classifier import ClassifierSpec
from harness.cases.suites import ANY_DEVICE, Budget


@dataclass(frozen=True)
class RuntimeInterface:
    """The tensors of a model that is not in ONNX format, and how a batch is passed to it."""

    inputs: tuple[RuntimeTensor, ...] = ()
    outputs: tuple[RuntimeTensor, ...] = ()  # empty: all outputs of the file, unchanged
    per_image: bool = False


@dataclass(frozen=True)
class RunnableFiles:
    """The files that a runtime loads."""

    files: dict[str, HashedFile]  # by relative POSIX path
    entry: str  # the key of the file to open
    interface: RuntimeInterface = field(default=RuntimeInterface(), kw_only=True)


@dataclass(frozen=True)
class TunedModel(RunnableFiles):
    """A rewritten graph and its runner settings. A tuned directory's `files` include run.py and settings.json."""

    settings: dict[str, Any]  # the fields of the runner's Settings
    variant: Literal["tuned", "int8"] = "tuned"
    machine_id: str | None = None  # of the device that it was tuned on
    output_error: float | None = None
    top1_agreement: float | None = None

    @property
    def threads(self) -> int:
        return int(self.settings["threads"] * self.settings["streams"])

    @property
    def sha256(self) -> str:
        listing = sorted((name, file.sha256) for name, file in self.files.items())
        return hashlib.sha256(ascii(listing).encode()).hexdigest()


@dataclass(frozen=True)
class EvaluationSet:
    """Labelled images for measuring a model's accuracy."""

    description: str
    images: Path  # .npy of uint8, N x 3 x H x W
    labels: tuple[int, ...] = field(repr=False)  # the model's own class indices
    preprocessing: Preprocessing | None = None  # None: that of `bench train`


@dataclass(frozen=True)
class Case:
    model: Model  # always the original: it provides the counts, the inputs and the expected outputs
    runtime: RuntimeSpec = field(default_factory=RuntimeSpec)
    threads: int | None = None  # None: the device's default
    tuning: TunedModel | None = None
    converted: RunnableFiles | None = None  # for a runtime that does not load ONNX
    evaluation_set: EvaluationSet | None = None
    classifier: ClassifierSpec | None = None
    budgets: dict[str, Budget] = field(default_factory=dict)  # by device name or ANY_DEVICE

    def has_percentile_budget(self, device_name: str) -> bool:
        return any(self.budgets[name].call_ms_p99 for name in (device_name, ANY_DEVICE) if name in self.budgets)

    def get_runnable_files(self) -> RunnableFiles:
        return self.tuning or self.converted or get_graph_files(self.model)


@dataclass(frozen=True)
class FailedCase:
    """A model that could not be prepared."""

    name: str
    batch: int | None
    runtime: RuntimeSpec
    threads: int | None
    reason: str


def get_graph_files(model: Model) -> RunnableFiles:
    """Return the model's own files, without the input files."""
    input_names = {tensor.file for tensor in model.inputs}
    files = {name: file for name, file in model.files.items() if name not in input_names}
    if select_own_runtime(model).description.model_format is ModelFormat.ONNX:
        return RunnableFiles(files, model.entry)
    inputs = tuple(RuntimeTensor(tensor.name, None, None) for tensor in model.inputs)
    return RunnableFiles(files, model.entry, interface=RuntimeInterface(inputs, per_image=model.resizable))


def select_own_runtime(model: Model, requested: Sequence[RuntimeSpec] = ()) -> RuntimeSpec:
    """Return the runtime that loads the model's file without conversion: one of `requested`, if it is among them."""
    name = next(name for name, item in RUNTIMES.items() if (model.native_format or ".onnx") in item.file_suffixes)
    spec = next((spec for spec in requested if spec.name == name), RuntimeSpec(name))
    is_quantized = model.native_precision != DEFAULT_PRECISION
    return replace(spec, origin="explicit", precision=model.native_precision if is_quantized else spec.precision)


def describe_inputs(model: Model) -> str:
    """Return the name, type, shape and values of each input, with N for the batch size."""
    return "; ".join(_describe_input(tensor, model) for tensor in model.inputs)


def _describe_input(tensor: ModelInput, model: Model) -> str:
    sizes = ("N" if axis == tensor.batch_axis else str(size) for axis, size in enumerate(tensor.shape))
    if tensor.file:
        values = f"file {model.files[tensor.file].sha256[:12]}"
    else:
        values = f"{tensor.low:.12g}" if tensor.low == tensor.high else f"{tensor.low:.12g}..{tensor.high:.12g}"
    return f"{tensor.name} {tensor.dtype} {'x'.join(sizes) or 'scalar'} = {values}"
