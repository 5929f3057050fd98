"""Installs converters and compilers on first use, each in a directory of its own in the cache."""

import hashlib
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from exporters import cache
from exporters.child_process import to_single_line
from exporters.errors import ExportError

INSTALL_TIMEOUT_SECONDS = 1800


def ensure_tool_packages(
    requirements: Sequence[str],
    log_message: Callable[[str], None],
    python: str = sys.executable,
    with_dependencies: bool = True,
) -> Path:
    """Return a directory that holds `requirements` for the interpreter `python`, to put on its import path."""
    import uv

    arguments = ["--python", python, *([] if with_dependencies else ["--no-deps"]), *requirements]
    directory = cache.get_cache_root() / "tools" / hashlib.sha256(ascii(arguments).encode()).hexdigest()[:32]
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if directory.is_dir():
            return directory
        log_message(f"installing {', '.join(requirements)} in the cache; this happens once")
        with cache.create_temp_directory() as temp_directory:
            command = [uv.find_uv_bin(), "pip", "install", "--quiet", "--color", "never", "--only-binary", ":all:"]
            try:
                # Run in temp_directory, so that the uv settings of the user's project do not apply.
                subprocess.run(
                    [*command, "--target", "packages", *arguments],
                    cwd=temp_directory,
                    capture_output=True,
                    text=True,
                    timeout=INSTALL_TIMEOUT_SECONDS,
                    check=True,
                )
            except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                cause = to_single_line(error.stderr or "timed out")
                raise ExportError(f"cannot install {', '.join(requirements)}: {cause}; check the network") from error
            (temp_directory / "packages").rename(directory)
    return directory
