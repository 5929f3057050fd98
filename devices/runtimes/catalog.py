"""One description per runtime: its packages, model format, options and capabilities.

Other modules read these fields and never compare a runtime's name. To add a runtime, add a description here and a
backend of the same name to `devices.agent.backends`.
"""

import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from packaging.version import Version

from devices.agent.halide_backend import HALIDE_VERSION

DEFAULT_PRECISION = "f32"


class ModelFormat(Enum):
    """The file format that a runtime loads."""

    HALIDE_LIBRARY = "a compiled library"
    ONNX = "ONNX"
    TORCHSCRIPT = "TorchScript"
    NCNN = "ncnn"
    TFLITE = "TFLite"


@dataclass(frozen=True)
class RuntimeDescription:
    """What edge-bench needs to know about a runtime."""

    name: str
    model_format: ModelFormat
    install_advice: str  # shown when the runtime can be neither imported on the device nor uploaded to it
    # Returns the requirements to upload. None if only the device's own installation may be used.
    get_requirements: "Callable[[RuntimeSpec], list[str]] | None" = None
    package: str | None = None  # its distribution's name, if that is not `name`
    has_armv7_wheel: bool = False  # for its first requirement; a 32-bit device provides NumPy itself
    file_suffixes: tuple[str, ...] = ()  # of the model files for which it is the reference
    converter: str | None = None  # the tool that creates its files from ONNX
    has_batch_axis: bool = True
    precisions: tuple[str, ...] = ()  # valid values of NAME:PRECISION; empty if the runtime takes none
    default_provider: str = "CPU"
    fixed_version: str | None = None  # the only version, if the runtime is no package on the device
    has_selectable_providers: bool = False  # the inventory's `providers` key applies
    has_profiler: bool = False
    supports_tuning: bool = False  # `bench tune` targets it, and it runs tuned directories
    measures_peak_throughput: bool = False  # its rows get `peak_gmacs`

    @property
    def accepts_onnx_source(self) -> bool:
        """Whether it can run a model that exists only as an ONNX file."""
        return self.model_format is not ModelFormat.TORCHSCRIPT


@dataclass(frozen=True)
class RuntimeSpec:
    """A runtime as the user requested it."""

    name: str = "onnxruntime"
    version: str | None = None  # an exact version
    ceiling: str | None = None  # without `version`, the highest version allowed; defaults to the controller's
    precision: str = DEFAULT_PRECISION
    # "default" may be replaced by FALLBACK_RUNTIME. "all" is from `--runtime all`, and is allowed to fail.
    origin: Literal["explicit", "default", "all"] = "explicit"

    @property
    def description(self) -> RuntimeDescription:
        return RUNTIMES[self.name]

    @property
    def max_version(self) -> str | None:
        description = self.description
        return description.fixed_version or self.ceiling or get_controller_version(description.package or self.name)

    @property
    def label(self) -> str:
        """The name, followed by the precision unless that is float32."""
        return self.name if self.precision == DEFAULT_PRECISION else f"{self.name}:{self.precision}"


def get_controller_version(package: str) -> str | None:
    """Return the version of `package` that is installed on the controller, if any."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _format_requirement(package: str, spec: RuntimeSpec) -> str:
    if spec.version:
        return f"{package}=={spec.version}"
    return f"{package}<={spec.max_version}" if spec.max_version else package


def _get_onnxruntime_requirements(spec: RuntimeSpec) -> list[str]:
    requirement = _format_requirement("onnxruntime", spec)
    if spec.max_version and not spec.version:
        requirement += ",!=1.21.0"  # raises SIGILL at import on a Pi 3 or 4
    needs_numpy_1 = spec.version is not None and Version(spec.version) < Version("1.19")
    return [requirement, "numpy<2" if needs_numpy_1 else "numpy", "psutil"]


ONNXRUNTIME = RuntimeDescription(
    name="onnxruntime",
    model_format=ModelFormat.ONNX,
    install_advice="use --runtime ncnn or a 64-bit Raspberry Pi OS, "
    "or on Debian 13 (trixie) run `sudo apt install python3-onnxruntime`",
    get_requirements=_get_onnxruntime_requirements,
    file_suffixes=(".onnx", ".ort"),
    default_provider="CPUExecutionProvider",
    has_selectable_providers=True,
    has_profiler=True,
    supports_tuning=True,
    measures_peak_throughput=True,
)
NCNN = RuntimeDescription(
    name="ncnn",
    model_format=ModelFormat.NCNN,
    install_advice="use an ARMv7 or 64-bit system, or install it on the device",
    get_requirements=lambda spec: [_format_requirement("ncnn", spec), "numpy", "psutil"],
    has_armv7_wheel=True,
    file_suffixes=(".param",),
    converter="pnnx",
    has_batch_axis=False,
    precisions=(DEFAULT_PRECISION, "f16"),
)
LITERT = RuntimeDescription(
    name="litert",
    model_format=ModelFormat.TFLITE,
    install_advice="use a 64-bit system, or install ai-edge-litert on the device",
    get_requirements=lambda spec: [_format_requirement("ai-edge-litert", spec), "backports.strenum", "numpy", "psutil"],
    package="ai-edge-litert",
    file_suffixes=(".tflite",),
    converter="onnx2tf",
)
OPENVINO = RuntimeDescription(
    name="openvino",
    model_format=ModelFormat.ONNX,
    install_advice="use a 64-bit system, or install it on the device",
    get_requirements=lambda spec: [_format_requirement("openvino", spec), "numpy", "psutil"],
    precisions=(DEFAULT_PRECISION, "f16", "bf16"),
)
HALIDE = RuntimeDescription(
    name="halide",
    model_format=ModelFormat.HALIDE_LIBRARY,
    install_advice="run `sudo apt install python3-numpy` on the device",
    get_requirements=lambda spec: ["numpy"],
    fixed_version=HALIDE_VERSION,
)
# Never uploaded: several releases of its ARM wheels crash on a Pi 3 or 4.
TORCH = RuntimeDescription(
    name="torch",
    model_format=ModelFormat.TORCHSCRIPT,
    install_advice="install it on the device, or remove it from --runtime",
)

RUNTIMES = {description.name: description for description in (ONNXRUNTIME, NCNN, LITERT, OPENVINO, TORCH, HALIDE)}
FALLBACK_RUNTIME = RuntimeSpec(NCNN.name)  # the default where onnxruntime has no build


def list_runtime_names(predicate: Callable[[RuntimeDescription], bool]) -> str:
    """Return the names of the runtimes that satisfy `predicate`, as text for a message."""
    return " or ".join(name for name, description in RUNTIMES.items() if predicate(description))
