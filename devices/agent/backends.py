"""The runtimes that can be timed, behind one interface. Constructing a backend imports its runtime."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Callable, NamedTuple, Protocol

from .halide_backend import HalideBackend
from .messages import ModelSpec
from .mobile_backends import LiteRtBackend, NcnnBackend

Feeds = dict[str, Any]  # NumPy arrays, by input name
RunFunction = Callable[[Feeds], list[Any]]


class LoadedModel(NamedTuple):
    spec: ModelSpec
    run: RunFunction
    feeds: Feeds  # the inputs that are timed


class Backend(Protocol):
    version: str

    def list_providers(self) -> list[str]: ...

    def load_model(self, spec: ModelSpec) -> RunFunction:
        """Return a function from feeds to outputs."""


class OnnxRuntimeBackend:
    def __init__(self) -> None:
        from . import runner  # disables telemetry before it imports onnxruntime

        self._runner = runner
        self._library = sys.modules["onnxruntime"]
        self.version: str = self._library.__version__

    def list_providers(self) -> list[str]:
        return list(self._library.get_available_providers())

    def load_model(self, spec: ModelSpec) -> RunFunction:
        if spec.runner_settings:
            # A tuned directory is data: its run.py is never executed.
            settings = self._runner.Settings(**{**json.loads(spec.runner_settings), "providers": spec.providers})
            return self._runner.Runner(spec.path, settings).run
        run = self.open_session(spec, self.create_options(spec)).run
        return lambda feeds: run(None, feeds)

    def create_options(self, spec: ModelSpec) -> Any:
        options = self._library.SessionOptions()
        if spec.disable_optimizations:  # a reference must share no fused kernel with the outputs that it checks
            options.graph_optimization_level = self._library.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def open_session(self, spec: ModelSpec, options: Any) -> Any:
        settings = self._runner.Settings(threads=spec.threads, providers=tuple(spec.providers))
        return self._runner.open_session(spec.path, settings, options)


class OpenVinoBackend:
    def __init__(self) -> None:
        # Its converter is not needed, and sends telemetry on import. A None entry makes that import fail.
        for name in ("openvino.tools.ovc", "openvino_telemetry"):
            sys.modules[name] = None  # type: ignore[assignment]
        import openvino

        self._core = openvino.Core()
        self.version: str = openvino.__version__.split("-")[0]

    def list_providers(self) -> list[str]:
        return ["CPU"]

    def load_model(self, spec: ModelSpec) -> RunFunction:
        model = self._core.read_model(spec.path)
        model.reshape({tensor.name: list(tensor.shape) for tensor in spec.inputs if tensor.shape})
        # Without the hint, OpenVINO uses 16-bit arithmetic wherever the processor supports it.
        options = {"INFERENCE_PRECISION_HINT": spec.precision, "INFERENCE_NUM_THREADS": spec.threads}
        compiled_model = self._core.compile_model(model, "CPU", options)
        # OpenVINO silently ignores a precision hint that the processor does not support.
        actual_precision = compiled_model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if actual_precision != spec.precision:
            raise ValueError(
                f"OpenVINO does not support {spec.precision} on this processor and would run in {actual_precision}; "
                f"use --runtime openvino:{actual_precision}"
            )
        request = compiled_model.create_infer_request()
        return lambda feeds: list(request.infer(feeds, share_inputs=True).to_tuple())


class TorchBackend:
    def __init__(self) -> None:
        os.environ.pop("OPENBLAS_NUM_THREADS", None)  # torch's ARM builds compute with OpenBLAS
        import torch

        self.version = str(torch.__version__)

    def list_providers(self) -> list[str]:
        return ["CPU"]

    def load_model(self, spec: ModelSpec) -> RunFunction:
        import torch

        torch.set_num_threads(spec.threads)
        module = torch.jit.load(spec.path)  # type: ignore[no-untyped-call]

        def run_module(feeds: Feeds) -> list[Any]:
            # Without its optimizer, TorchScript calls the same kernels as eager PyTorch, which the paper timed.
            with torch.inference_mode(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                outputs = module(*map(torch.from_numpy, feeds.values()))
            return [output.numpy() for output in (outputs if isinstance(outputs, (tuple, list)) else [outputs])]

        return run_module


BACKENDS: dict[str, Callable[[], Backend]] = {
    "halide": HalideBackend,
    "onnxruntime": OnnxRuntimeBackend,
    "ncnn": NcnnBackend,
    "litert": LiteRtBackend,
    "openvino": OpenVinoBackend,
    "torch": TorchBackend,
}
