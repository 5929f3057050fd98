"""Downloads wheels for a device on the controller, because the device may have no pip and no internet access."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from devices.agent.messages import MachineInfo
from devices.client.bundle import Bundle, BundleFile
from devices.errors import WorkerError
from devices.files import hash_file, write_atomically

MANIFEST_NAME = "manifest.json"
FETCH_TIMEOUT_SECONDS = 900
ARMV7_PLATFORM = "manylinux_2_31_armv7l"
MAX_GLIBC_MINOR = 40  # the highest glibc 2.x that uv accepts

_fetch_lock = threading.Lock()  # devices of the same platform share one download


def get_wheel_platform(machine: MachineInfo) -> str | None:
    """Return uv's platform name for `machine`, or None if the runtimes have no wheels for it."""
    arch = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine.arch.lower(), machine.arch.lower())
    if machine.bits != 64 or arch not in ("aarch64", "x86_64"):
        return None
    if machine.system != "linux":
        return {"darwin": f"{arch}-apple-darwin", "win32": f"{arch}-pc-windows-msvc"}.get(machine.system)
    if machine.glibc is None:
        return None
    glibc_minor = int(machine.glibc.split(".")[1])
    if glibc_minor < 31:  # below 2.31, uv accepts only the 2.17 and 2.28 tags
        glibc_minor = 28 if glibc_minor >= 28 else 17
    return f"{arch}-manylinux_2_{min(glibc_minor, MAX_GLIBC_MINOR)}"


def is_armv7(machine: MachineInfo) -> bool:
    """Return True for a 32-bit ARM system that can run ARMV7_PLATFORM wheels. A Pi Zero or Pi 1 is ARMv6."""
    has_recent_glibc = machine.glibc is not None and int(machine.glibc.split(".")[1]) >= 31
    return machine.bits == 32 and machine.arch == "arm" and machine.cpu != "ARM1176" and has_recent_glibc


def fetch_wheels(
    requirements: Sequence[str], machine: MachineInfo, cache_directory: Path, log_message: Callable[[str], None]
) -> Bundle:
    """Return the unpacked wheels of `requirements` without dependencies, downloading them unless validly cached."""
    python_version = machine.python.rsplit(".", 1)[0]
    platform = ARMV7_PLATFORM if is_armv7(machine) else str(get_wheel_platform(machine))
    platform_option = "--platform" if platform == ARMV7_PLATFORM else "--python-platform"
    arguments = ["--python-version", python_version, platform_option, platform, *requirements]
    # uv otherwise assumes macOS 13, which current runtimes no longer support.
    macos_version = machine.macos_version if machine.system == "darwin" else None
    variables = {"MACOSX_DEPLOYMENT_TARGET": f"{macos_version.split('.')[0]}.0"} if macos_version else {}
    key = hashlib.sha256(ascii([*arguments, *variables.values()]).encode()).hexdigest()[:32]
    directory = cache_directory / "wheels" / key
    with _fetch_lock:
        if (bundle := _load_cached_bundle(directory)) is None:
            description = f"{', '.join(requirements)} for Python {python_version} on {platform}"
            log_message(f"fetching {description}")
            _install_wheels(arguments, directory, description, variables)
            bundle = _load_cached_bundle(directory)
    assert bundle
    return bundle


def _load_cached_bundle(directory: Path) -> Bundle | None:
    """Return the bundle in `directory`, or None if it is missing or does not match its manifest."""
    try:
        expected_hashes = json.loads((directory / MANIFEST_NAME).read_text())
        if not isinstance(expected_hashes, dict) or not expected_hashes:
            return None
        files = tuple(BundleFile.from_path(directory / name, name) for name in expected_hashes)
    except (OSError, ValueError):
        return None
    if {file.name: file.sha256 for file in files} != expected_hashes:
        return None
    packages = sorted(path.stem.replace("-", " ") for path in directory.glob("*.dist-info"))
    return Bundle(", ".join(packages), files, compressible=True)


def _install_wheels(arguments: list[str], directory: Path, description: str, variables: dict[str, str]) -> None:
    import uv

    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temp_directory:
        staging_directory = Path(temp_directory, "target")
        command = [uv.find_uv_bin(), "--quiet", "--color", "never"]
        if ARMV7_PLATFORM in arguments:  # uv has no such platform, so it runs pip
            command += ["tool", "run", "--python", sys.executable, "pip", "install", "--quiet", "--no-compile"]
        else:
            command += ["pip", "install", "--python", sys.executable, "--link-mode", "copy"]
        command += ["--target", str(staging_directory), "--only-binary", ":all:", "--no-deps", *arguments]
        try:
            # Run in temp_directory, so that the uv settings of the user's project do not apply.
            subprocess.run(
                command,
                cwd=temp_directory,
                env=os.environ | variables,
                capture_output=True,
                text=True,
                timeout=FETCH_TIMEOUT_SECONDS,
                check=True,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            reason = " ".join(str(error.stderr or "timed out").split())[:300]
            raise WorkerError(
                f"cannot fetch {description}: {reason}; check the version and the network connection"
            ) from error
        relative_paths = [
            path.relative_to(staging_directory) for path in sorted(staging_directory.rglob("*")) if path.is_file()
        ]
        # Scripts contain the controller's paths, and NumPy's tests are a third of its files.
        included_names = [
            path.as_posix() for path in relative_paths if path.parts[0] != "bin" and "tests" not in path.parts
        ]
        hashes = {name: hash_file(staging_directory / name) for name in included_names}
        write_atomically(staging_directory / MANIFEST_NAME, json.dumps(hashes).encode())
        if _load_cached_bundle(directory) is None:  # otherwise a concurrent process has already installed them
            shutil.rmtree(directory, ignore_errors=True)
            os.rename(staging_directory, directory)
