"""The `device_benchmark` fixture: pytest-benchmark's table, filled with samples from an inventory device."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

import edge_bench

CHECK_MODE = "device_benchmark.check(...)"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("edge-bench")
    group.addoption("--bench-device", metavar="NAME", help="The device for device_benchmark (default: this machine).")
    group.addoption("--bench-inventory", metavar="FILE", help="The inventory file (default: ./inventory.yaml).")


class DeviceBenchmark:
    """Keyword arguments are those of `edge_bench.run` and `edge_bench.check`."""

    def __init__(self, request: pytest.FixtureRequest, benchmark: Any, temp_directory: Path) -> None:
        self._benchmark = benchmark
        self._temp_directory = temp_directory
        self._default_options: dict[str, Any] = {
            name: request.config.getoption(f"--bench-{name}") for name in ("device", "inventory")
        }

    def __call__(self, model: edge_bench.ModelArgument, **options: Any) -> edge_bench.ResultRow:
        """Measure `model`, add its samples to pytest-benchmark's table, and return its row."""
        __tracebackhide__ = True
        if self._benchmark._mode not in (None, CHECK_MODE):
            pytest.fail("a test can time only one model; use pytest.mark.parametrize for more", pytrace=False)
        self._benchmark._mode = "device_benchmark(...)"
        options["out"] = self._temp_directory / "results.json"
        with _fail_test_on_error():
            results = edge_bench.run(model, **self._default_options | options)
        if len(results) != 1:
            pytest.fail(f"these options select {len(results)} cases; use pytest.mark.parametrize", pytrace=False)
        (row,) = results
        if row.spoiled:
            pytest.fail(f"{row.model} on {row.device}: {'; '.join(row.warnings)}", pytrace=False)
        if self._benchmark.enabled:
            (entry,) = json.loads(results.render_report("pytest-benchmark"))["benchmarks"]
            self._benchmark.extra_info.update(entry["extra_info"])
            stats = self._benchmark._make_stats(1)  # pytest-benchmark has no public API for adding samples
            for seconds in entry["stats"]["data"]:
                stats.update(seconds)
        return row

    def check(
        self, old: edge_bench.ModelArgument, new: "edge_bench.ModelArgument | None" = None, **options: Any
    ) -> list[edge_bench.CheckVerdict]:
        """Fail the test unless `bench check OLD [NEW]` passes. Returns the verdicts."""
        __tracebackhide__ = True
        self._benchmark._mode = self._benchmark._mode or CHECK_MODE  # else pytest-benchmark warns that it was not used
        with _fail_test_on_error():
            results = edge_bench.check(old, new, **self._default_options | options)
        if not results.passed:
            pytest.fail(f"bench check exited with code {results.exit_code}\n{results}", pytrace=False)
        return results.verdicts


@contextlib.contextmanager
def _fail_test_on_error() -> Iterator[None]:
    try:
        yield
    except edge_bench.BenchError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


@pytest.fixture
def device_benchmark(
    request: pytest.FixtureRequest, benchmark: Any, tmp_path_factory: pytest.TempPathFactory
) -> DeviceBenchmark:
    """Return a callable that measures a model on a device. Its `check` method compares two models."""
    return DeviceBenchmark(request, benchmark, tmp_path_factory.mktemp("edge-bench"))
