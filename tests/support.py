"""Helpers that the tests of several packages share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BENCH = [sys.executable, "-P", "-m", "harness"]


def get_reference_path(name):
    """Return the path of the reference file `name`, which is outside the repository. Skip the test if it is absent."""
    path = Path(os.environ.get("EDGE_BENCH_REFERENCE", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"needs the reference file {name}; set EDGE_BENCH_REFERENCE to its directory")
    return path


def run_bench(*args, cwd, code=0, env=None, stdin=None):
    """Run `bench` with `args`, and assert that it exits with `code` and prints no traceback."""
    process = subprocess.run(
        [*BENCH, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=stdin or "",
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert "Traceback" not in process.stderr, process.stderr
    assert process.returncode == code, process.stdout + process.stderr
    return process
