"""Run an export in a child process, unless an earlier one had the same arguments and dependencies."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from exporters import cache, child_process, sources
from exporters.model import ModelRequest
from exporters.pytorch.caching.fingerprints import compute_fingerprint
from exporters.pytorch.importing import is_library

_MANIFEST_FILENAME = "dependencies.json"
_SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL")  # a shell changes these between commands


def ensure_export(
    function: str, source: sources.Source, request: ModelRequest, on_poll: Callable[[], None] = lambda: None
) -> tuple[Path, Any]:
    """Return the directory that `function(source, request, directory)` filled, and its JSON-serializable result."""
    request = replace(request, name=None, batch=None, values={})  # applied after the export
    environment = sorted(item for item in os.environ.items() if item[0] not in _SHELL_VARIABLES)
    # Native code reads some of these files, so the recording would miss them.
    weights_path = sources.split_weights_path(request.weights)[0] if request.weights else None
    source_path: Path | None = getattr(source, "path", None)
    file_hashes = [cache.hash_file(path) for path in (weights_path, source_path) if path]
    manifest_directory = cache.get_entry_directory(
        "export-dependencies", function, source, request, file_hashes, Path.cwd(), environment, sys.executable
    )
    if export := _find_current_export(manifest_directory):
        return export
    with cache.create_temp_directory() as staging_directory:
        result, fingerprints = child_process.call_function(
            "exporters.pytorch.caching.recording:call_with_recording",
            *(function, source, request, staging_directory),
            on_poll=on_poll,
        )
        contents = sorted((path.name, cache.hash_file(path)) for path in staging_directory.iterdir())
        entry_directory = cache.get_entry_directory("functions", contents)
        cache.publish_entry(staging_directory, entry_directory)
    # The source of a function in an installed package is not checked for untraceable dependencies.
    if fingerprints is not None and not (source_path and is_library(str(source_path.resolve()))):
        manifest = {"entry": entry_directory.name, "result": result, "fingerprints": list(fingerprints.items())}
        with cache.create_temp_directory() as staging_directory:
            (staging_directory / _MANIFEST_FILENAME).write_text(json.dumps(manifest))
            cache.publish_entry(staging_directory, manifest_directory)
    return entry_directory, result


def _find_current_export(manifest_directory: Path) -> tuple[Path, Any] | None:
    if not cache.is_intact(manifest_directory):
        return None
    manifest = json.loads((manifest_directory / _MANIFEST_FILENAME).read_bytes())
    entry_directory = cache.get_cache_root() / "functions" / manifest["entry"]
    is_current = all(compute_fingerprint(*key) == fingerprint for key, fingerprint in manifest["fingerprints"])
    return (entry_directory, manifest["result"]) if is_current and cache.is_intact(entry_directory) else None
