"""Starts an agent module in a bare interpreter, from source text received on stdin.

The agent is never installed on a device, so it cannot be out of date and it starts even on a full disk.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "edge_bench_agent"
READY = "edge-bench is listening"
# For `python -c`. It removes the working directory from sys.path, where a user's json.py would shadow the library's.
COMMAND = (
    f"import sys;sys.path[:]=filter(None,sys.path);print();print({READY!r},flush=True);"
    "exec(sys.stdin.buffer.readline())"
)


def create_launch_line(sources: dict[str, str], module: str, reply_prefix: str) -> bytes:
    """Return the line that makes COMMAND call `module.main(sources, reply_prefix)`."""
    return f"S={sources!a};exec(S['boot']);{start_module.__name__}(S,{module!a},{reply_prefix!a})\n".encode()


class _SourceImporter:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = {f"{PACKAGE}.{name}": text for name, text in sources.items()}
        self._sources[PACKAGE] = ""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        return ModuleSpec(name, self, is_package=name == PACKAGE)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = module.__name__.replace(".", "/") + ".py"
        exec(compile(self._sources[module.__name__], module.__file__, "exec", dont_inherit=True), vars(module))


def start_module(sources: dict[str, str], module: str, reply_prefix: str) -> None:
    sys.meta_path.insert(0, _SourceImporter(sources))
    importlib.import_module(f"{PACKAGE}.{module}").main(sources, reply_prefix)
