import dataclasses
import math

import pytest

from devices.client.worker import WorkerClient
from devices.inventory import Device
from exporters import matmul_benchmark
from exporters.model import ModelRequest
from harness.cases import selection
from harness.measurement import scheduler, timing
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from tests import device_fixtures, onnx_models


@pytest.mark.slow
def test_cases_above_worker_limit_are_timed_in_alternating_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_LIVE_WORKERS", 2)
    monkeypatch.setattr(timing, "TARGET_RELATIVE_ERROR", math.inf)
    monkeypatch.setattr(timing, "DEFAULT_PROCESS_COUNT", 3)
    path, context = str(onnx_models.create_conv_chain(tmp_path / "net.onnx")), device_fixtures.create_context()
    cases = selection.build_cases([ModelRequest(path, batch=batch) for batch in (1, 2, 3)], context)
    rows = measure_cases(cases, [Device("pc")], context, open_journal(tmp_path / "r.json", []))
    assert rows[0].comparison == rows[1].comparison != rows[2].comparison
    first_rounds, last_rounds = ([process.slices[0].round for process in row.processes] for row in (rows[0], rows[2]))
    assert first_rounds[0] < last_rounds[0] < first_rounds[1] < last_rounds[1] < first_rounds[2] < last_rounds[2]


def test_initial_slowdown_does_not_lower_peak_throughput(tmp_path, monkeypatch):
    time_slice, slice_samples = WorkerClient.time_slice, []

    def inflate_first_slice(worker, *arguments):
        result = time_slice(worker, *arguments)
        slice_samples.append(result.samples if slice_samples else [1000.0])
        return dataclasses.replace(result, samples=slice_samples[-1])

    monkeypatch.setattr(WorkerClient, "time_slice", inflate_first_slice)
    context = device_fixtures.create_context(max_seconds=0.1)
    cases = selection.build_cases(
        [ModelRequest(str(onnx_models.create_conv_chain(tmp_path / "net.onnx")), batch=1)], context
    )
    (row,) = measure_cases(cases, [Device("pc")], context, open_journal(tmp_path / "r.json", []))
    assert row.peak_gmacs == round(matmul_benchmark.MACS / min(map(min, slice_samples[1:])) / 1e9, 3)
