"""Record what an export reads, and detect dependencies that cannot be recorded. Runs in a child process.

Python's audit events report the files that Python code opens, but not those that native code opens, nor the clock.
User code must therefore also be limited to libraries that are known to use neither.
"""

import ast
import functools
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import exporters
from exporters import cache
from exporters.pytorch.caching.fingerprints import Fingerprints, compute_fingerprint
from exporters.pytorch.importing import is_library

_TRACEABLE_LIBRARIES = {
    *("torch", "numpy", "torchvision", "timm", "einops", "yaml", "typing_extensions"),
    *("__future__", "abc", "argparse", "collections", "configparser", "contextlib", "copy", "csv", "dataclasses"),
    *("enum", "functools", "glob", "io", "itertools", "json", "logging", "math", "numbers", "operator", "os"),
    *("pathlib", "random", "re", "string", "sys", "tomllib", "types", "typing", "warnings"),
}
# The parts of those libraries that read files in native code, import by name, or return times and entropy.
_UNTRACEABLE_NAMES = {
    *("_C", "from_file", "PyTorchFileReader", "read_file", "read_image", "read_video", "decode_image", "ImageFolder"),
    *("__import__", "import_module", "exec", "package", "distributed", "cpp_extension", "readlink", "access"),
    *("stat", "lstat", "fstat", "getmtime", "getctime", "getatime", "times", "datetime64", "urandom", "SystemRandom"),
    *("getpid", "cpu_count", "sched_getaffinity", "getloadavg", "uname"),
}
_UNTRACEABLE_EVENTS = (
    *("subprocess.", "os.system", "os.exec", "os.fork", "os.posix_spawn", "os.spawn", "os.startfile"),
    *("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname", "sqlite3.connect"),
)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR


class _DependencyRecorder:
    def __init__(self) -> None:
        self.fingerprints: Fingerprints = {}
        self.is_complete = True
        self.is_active = True
        self._thread_state = threading.local()
        self._ignored_directories = (cache.get_cache_root() / "partial", Path(exporters.__file__).parent)

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.is_active or getattr(self._thread_state, "is_recording", False):
            return
        if event.startswith(_UNTRACEABLE_EVENTS):
            self.is_complete = False
        elif event == "ctypes.dlopen":
            self.is_complete &= not arguments[0] or is_library(os.fsdecode(arguments[0]))
        elif event == "open":
            self._record_path("content", arguments[0], is_opened=True, is_written=bool(arguments[2] & _WRITE_FLAGS))
        elif event == "stat":
            self._record_path("content", arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            is_import = "importlib" in sys._getframe(1).f_code.co_filename
            self._record_path("importable" if is_import else "listing", arguments[0] or ".")

    def wrap_stat_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` with its path recorded. Tests for the existence of a file raise no audit event."""

        @functools.wraps(function)
        def call_and_record(path: Any, *args: Any, **kwargs: Any) -> Any:
            self.handle_event("stat", (path,))
            return function(path, *args, **kwargs)

        return call_and_record

    def _record_path(self, kind: str, argument: object, is_opened: bool = False, is_written: bool = False) -> None:
        if not isinstance(argument, str | bytes | os.PathLike):  # a descriptor, whose path was recorded when opened
            return
        self._thread_state.is_recording = True
        try:
            path = Path(os.fsdecode(argument)).absolute()
            if "__pycache__" in path.parts or any(map(path.is_relative_to, self._ignored_directories)):
                return
            if is_written or (is_opened and path.exists() and not path.is_file()):
                self.is_complete &= str(path) == os.devnull
                return
            key = ("status" if kind == "content" and is_library(str(path)) else kind, str(path))
            if key not in self.fingerprints:  # keep the first state, so that an edit during the export is detected
                self.fingerprints[key] = compute_fingerprint(*key)
        finally:
            self._thread_state.is_recording = False


def call_with_recording(function: str, *args: object) -> tuple[Any, Fingerprints | None]:
    """Return the result of `function`, given as "module:name", and its dependencies, or None if any is unknown."""
    module_name, _, function_name = function.partition(":")
    target = getattr(importlib.import_module(module_name), function_name)
    tempfile.gettempdir()  # the first call writes a file
    recorder = _DependencyRecorder()
    sys.addaudithook(recorder.handle_event)
    originals = [(owner, name, getattr(owner, name)) for owner, name in _list_stat_functions()]
    for owner, name, original in originals:
        setattr(owner, name, recorder.wrap_stat_function(original))
    try:
        result = target(*args)
    finally:
        recorder.is_active = False  # an audit hook cannot be removed
        for owner, name, original in originals:
            setattr(owner, name, original)
    source_paths = [Path(path) for kind, path in recorder.fingerprints if kind == "content" and path.endswith(".py")]
    if not recorder.is_complete or _has_local_binary_module() or not all(map(_is_traceable_source, source_paths)):
        return result, None
    return result, _fingerprint_modules() | recorder.fingerprints


def _list_stat_functions() -> list[tuple[Any, str]]:
    # On Windows, the functions of os.path do not call os.stat.
    return [(os, "stat"), (os, "lstat"), *((os.path, name) for name in ("exists", "lexists", "isfile", "isdir"))]


def _fingerprint_modules() -> Fingerprints:
    """Return the state of every loaded module's file, and of the directories in which an import is looked up."""
    keys = [("status", path) for module in list(sys.modules.values()) if (path := _get_module_path(module))]
    keys += [("importable", os.path.abspath(directory)) for directory in sys.path]
    return {key: compute_fingerprint(*key) for key in keys if key[0] != "status" or is_library(key[1])}


def _has_local_binary_module() -> bool:
    paths = filter(None, map(_get_module_path, list(sys.modules.values())))
    return any(os.path.isabs(path) and not path.endswith(".py") and not is_library(path) for path in paths)


def _get_module_path(module: object) -> str | None:
    path = getattr(module, "__dict__", {}).get("__file__")  # attribute access would load a lazy module
    return path if isinstance(path, str) else None


def _is_traceable_source(path: Path) -> bool:
    try:
        tree = ast.parse(path.read_bytes())
    except FileNotFoundError:
        return True
    except (OSError, SyntaxError, ValueError):
        return False
    names: set[str] = set()
    packages: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            packages.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(alias.name for alias in node.names)
            packages.update([node.module] if node.module and not node.level else [])
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Name):
            names.add("exec" if node.id == "eval" else node.id)
    names.update(part for package in packages for part in package.split(".")[1:])
    return names.isdisjoint(_UNTRACEABLE_NAMES) and all(map(_is_traceable_package, packages))


def _is_traceable_package(name: str) -> bool:
    """Return True for a traceable library, the user's own Python source, or a module that was never imported."""
    top_level_name = name.partition(".")[0]
    if top_level_name in _TRACEABLE_LIBRARIES or top_level_name not in sys.modules:
        return True
    module = sys.modules[top_level_name]
    path = _get_module_path(module)
    if path is None:
        directories = list(getattr(module, "__path__", []))  # empty for a built-in module
        return bool(directories) and not any(map(is_library, directories))
    return not is_library(path)
