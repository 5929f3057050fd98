"""Compiles a case's model for a device's processor."""

from packaging.version import Version

from devices.agent.halide_backend import HALIDE_VERSION
from devices.agent.messages import MachineInfo
from exporters.compiler.library import MANIFEST_FILENAME, ensure_library
from exporters.compiler.targets import select_target
from exporters.errors import ExportError
from harness.cases.case import Case, RunnableFiles
from harness.context import ProgressReporter


def compile_case(case: Case, machine: MachineInfo, progress: ProgressReporter) -> RunnableFiles:
    """Raises ExportError if the model, the processor or the requested version is not supported."""
    if case.runtime.version and Version(case.runtime.version) != Version(HALIDE_VERSION):
        raise ExportError(
            f"edge-bench compiles with halide {HALIDE_VERSION}, not {case.runtime.version}; "
            "remove the version from --runtime"
        )
    target = select_target(machine.arch, machine.cpu_features, has_glibc=machine.glibc is not None)
    progress.update_status("models", f"compiling {case.model.name} for {target.name}")
    files = ensure_library(case.model, target, case.threads or machine.cores, HALIDE_VERSION, progress.log_message)
    return RunnableFiles(files, MANIFEST_FILENAME)
