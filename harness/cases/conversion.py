"""Converts a case's ONNX file to its runtime's format. The result may depend on the device's processor."""

import functools
from collections.abc import Callable, Sequence

from devices.agent.messages import MachineInfo, RuntimeTensor
from devices.runtimes.catalog import ModelFormat
from exporters.model import Model
from exporters.variants import conversion
from harness.cases.case import Case, RunnableFiles, RuntimeInterface
from harness.cases.compilation import compile_case
from harness.context import ProgressReporter

# A converter caches its result by content, and raises ExportError if it cannot convert the model.
Converter = Callable[[Case, MachineInfo, ProgressReporter], RunnableFiles]
_ConvertFunction = Callable[[Model, conversion.LogFunction, conversion.LogFunction], conversion.ConvertedModel]


def _run_converter(convert: _ConvertFunction, case: Case, _: MachineInfo, progress: ProgressReporter) -> RunnableFiles:
    converted = convert(case.model, progress.log_message, functools.partial(progress.update_status, "models"))
    record, per_image = converted.conversion, not case.runtime.description.has_batch_axis
    interface = RuntimeInterface(_to_runtime_tensors(record.inputs), _to_runtime_tensors(record.outputs), per_image)
    return RunnableFiles(converted.files, record.filenames[0], interface=interface)


def _to_runtime_tensors(mappings: Sequence[conversion.TensorMapping]) -> tuple[RuntimeTensor, ...]:
    return tuple(RuntimeTensor(mapping.name, mapping.axes, mapping.shape) for mapping in mappings)


CONVERTERS: dict[ModelFormat, Converter] = {
    ModelFormat.NCNN: functools.partial(_run_converter, conversion.convert_to_ncnn),
    ModelFormat.TFLITE: functools.partial(_run_converter, conversion.convert_to_litert),
    ModelFormat.HALIDE_LIBRARY: compile_case,
}


def prepare_runnable_files(case: Case, machine: MachineInfo, progress: ProgressReporter) -> RunnableFiles:
    """Return the files that the case's runtime loads on `machine`. Raises ExportError if the conversion fails."""
    convert = CONVERTERS.get(case.runtime.description.model_format)
    needs_conversion = not (case.converted or case.model.native_format)
    return convert(case, machine, progress) if convert and needs_conversion else case.get_runnable_files()
