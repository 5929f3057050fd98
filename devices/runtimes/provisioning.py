"""Makes a runtime available on a device, and verifies that it starts there."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from devices.agent.messages import RuntimeInfo, RuntimeLocation
from devices.client.bundle import Bundle
from devices.client.session import Session
from devices.errors import WorkerError
from devices.runtimes import wheels
from devices.runtimes.catalog import RuntimeSpec

LogFunction = Callable[[str], None]


@dataclass(frozen=True)
class ProvisionedRuntime:
    """A runtime that has started on a device."""

    location: RuntimeLocation
    version: str
    providers: tuple[str, ...]  # those to use
    start_seconds: float  # of a spawned worker; timeouts scale with it
    can_fork: bool


def provision_runtime(
    session: Session, spec: RuntimeSpec, cache_directory: Path, log_message: LogFunction, needs_pillow: bool = False
) -> ProvisionedRuntime:
    """Return the device's own installation if it is the requested one or the only option, and else upload wheels."""
    extra_paths = []
    if needs_pillow and session.device.ssh is not None and wheels.get_wheel_platform(session.machine):
        pillow = wheels.fetch_wheels(["pillow"], session.machine, cache_directory, log_message)
        extra_paths.append(_upload_packages(session, pillow))
    if installed := _find_installed_runtime(session, spec, RuntimeLocation(spec.name, extra_paths)):
        return installed
    directory = _upload_packages(session, _fetch_runtime(session, spec, cache_directory, log_message))
    location = RuntimeLocation(spec.name, [directory, *extra_paths])
    try:
        info, start_seconds = _start_runtime(session, location)
    except WorkerError as error:
        raise WorkerError(f"{spec.name} does not start on {session.device.name}: {error}", error.cause) from error
    return ProvisionedRuntime(
        location, info.version, _require_providers(session, spec, info), start_seconds, info.can_fork
    )


def describe_runtime(session: Session, cache_directory: Path, log_message: LogFunction) -> str:
    """Describe the runtime that `provision_runtime` would use by default, without uploading anything."""
    spec = RuntimeSpec()
    if installed := _find_installed_runtime(session, spec, RuntimeLocation(spec.name)):
        return f"{spec.name} {installed.version} (installed on the device)"
    bundle = _fetch_runtime(session, spec, cache_directory, log_message)
    if session.has_bundle(bundle):
        return f"{spec.name} {provision_runtime(session, spec, cache_directory, log_message).version} (uploaded)"
    package = next(package for package in bundle.title.split(", ") if package.startswith(spec.name))
    return f"{package} (the first run uploads it)"


def _find_installed_runtime(
    session: Session, spec: RuntimeSpec, location: RuntimeLocation
) -> ProvisionedRuntime | None:
    """Return the device's own installation, or None if an uploaded one must be used."""
    blocker_reason = _find_upload_blocker(session, spec)
    try:
        info, start_seconds = _start_runtime(session, location)
    except WorkerError as error:
        if blocker_reason:
            cause = f"{spec.name} does not start on {session.device.name} ({error}), and {blocker_reason}"
            raise WorkerError(f"{cause}; {spec.description.install_advice}") from error
        return None
    if spec.version:
        is_usable = Version(info.version).release == Version(spec.version).release
        if blocker_reason and not is_usable:
            raise WorkerError(
                f"{session.device.name} has {spec.name} {info.version}, and {spec.version} cannot be uploaded to it; "
                "install that version there, or remove the version from --runtime"
            )
    else:
        # Only the device's own build can include the provider for its accelerator.
        accelerators = set(_select_providers(session, spec)) - {spec.description.default_provider}
        has_accelerators = bool(accelerators) and accelerators <= set(info.providers)
        is_usable = bool(blocker_reason) or info.version == spec.max_version or has_accelerators
    if not is_usable:
        return None
    return ProvisionedRuntime(
        location, info.version, _require_providers(session, spec, info), start_seconds, info.can_fork
    )


def _find_upload_blocker(session: Session, spec: RuntimeSpec) -> str | None:
    """Return why the runtime cannot be uploaded to the device, or None if it can."""
    machine = session.machine
    if spec.description.get_requirements is None:
        return "edge-bench never uploads it"
    if wheels.get_wheel_platform(machine) is None:
        return f"it has no wheels for a {machine.bits}-bit {machine.arch} system"
    return None


def _select_providers(session: Session, spec: RuntimeSpec) -> tuple[str, ...]:
    description = spec.description
    return (description.has_selectable_providers and session.device.providers) or (description.default_provider,)


def _require_providers(session: Session, spec: RuntimeSpec, info: RuntimeInfo) -> tuple[str, ...]:
    providers = _select_providers(session, spec)
    if missing := [name for name in providers if name not in info.providers]:
        raise WorkerError(
            f"{spec.name} {info.version} on {session.device.name} has no {missing[0]}, only "
            f"{', '.join(info.providers)}; install a build with it there, or change `providers` in the inventory"
        )
    return providers


def _fetch_runtime(session: Session, spec: RuntimeSpec, cache_directory: Path, log_message: LogFunction) -> Bundle:
    assert spec.description.get_requirements
    return wheels.fetch_wheels(spec.description.get_requirements(spec), session.machine, cache_directory, log_message)


def _upload_packages(session: Session, bundle: Bundle) -> str:
    """Return the directory that holds the bundle on the device."""
    name, path = next(iter(session.upload_bundle(bundle).items()))
    return path[: -len(name) - 1]


def _start_runtime(session: Session, location: RuntimeLocation) -> tuple[RuntimeInfo, float]:
    """Start one worker, and return its runtime's description and the seconds that it took to start."""
    start_time = time.monotonic()
    with session.start_worker(location) as worker:
        return worker.runtime, time.monotonic() - start_time
