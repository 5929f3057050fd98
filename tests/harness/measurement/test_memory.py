import numpy as np
import pytest

from devices.errors import WorkerError
from devices.inventory import Device
from exporters.model import ModelRequest
from harness.cases import selection
from harness.measurement import memory
from harness.measurement.device_pool import run_on_device
from harness.measurement.jobs import JobFactory, MemoryProbeResult, ProbedJob
from harness.measurement.memory import MemoryTrial
from harness.measurement.scheduler import MAX_LIVE_WORKERS, group_jobs
from tests import device_fixtures, onnx_models


def list_trial_batches(batch, available_mb, get_peak_mb):
    trial_batches = []

    def run_trial(trial_batch, expected_seconds):
        assert get_peak_mb(trial_batch) <= available_mb, (
            f"a trial at batch {trial_batch} would exceed {available_mb} MB"
        )
        trial_batches.append(trial_batch)
        return MemoryTrial(trial_batch, get_peak_mb(trial_batch), 0.1, loaded_mb=50.0)

    memory.ramp_batch_size(batch, available_mb, run_trial)
    return trial_batches


def test_small_model_needs_one_trial():
    assert list_trial_batches(128, 700, lambda batch: 50 + 2 * batch) == [1]


def test_oversized_batch_is_not_run_and_tested_batch_is_suggested():
    with pytest.raises(WorkerError, match=r"batch 128 would need about 2610 MB.*--batch 16 fits"):
        list_trial_batches(128, 700, lambda batch: 50 + 20 * batch)


def test_fixed_memory_cost_is_not_counted_per_image():
    assert list_trial_batches(8, 583, lambda batch: 360 + batch / 2) == [1, 2]
    assert list_trial_batches(128, 700, lambda batch: 50 + 30 * min(batch, 8))[-1] > 8


@pytest.mark.slow
def test_probe_includes_intermediate_tensor_and_excludes_controller_memory(tmp_path):
    context = device_fixtures.create_context()
    (case,) = selection.build_cases(
        [ModelRequest(str(onnx_models.create_high_memory_model(tmp_path / "b.onnx", 2)))], context
    )

    def probe_job(lease):
        probe, _ = memory.probe_memory(lease.session, JobFactory(lease).create_job(case))
        return probe, lease.session.read_memory().supervisor_mb

    initial_probe, _ = run_on_device(Device("pc"), context, probe_job)
    controller_allocation = np.ones(10**9, np.uint8)
    repeated_probe, supervisor_mb = run_on_device(Device("pc"), context, probe_job)
    assert controller_allocation[-1] == 1
    assert 256 <= initial_probe.memory_mb < initial_probe.peak_mb
    assert repeated_probe.memory_mb == pytest.approx(initial_probe.memory_mb, abs=3)
    assert repeated_probe.peak_mb == pytest.approx(initial_probe.peak_mb, abs=3)
    assert supervisor_mb < 30


def test_job_groups_respect_reserved_memory_and_worker_limit():
    def create_job(peak_mb):
        return ProbedJob(None, None, None, None, 0, MemoryProbeResult(0, peak_mb, 0, 0), ())

    jobs = {peak_mb: create_job(peak_mb) for peak_mb in (300, 200, 250, 900, 50)}
    assert group_jobs(jobs, 800, reserved=create_job(100)) == [[300, 200], [250], [900], [50]]
    groups = group_jobs(dict.fromkeys(range(30), create_job(100)), 1e9)
    assert list(map(len, groups)) == [MAX_LIVE_WORKERS, MAX_LIVE_WORKERS, 30 - 2 * MAX_LIVE_WORKERS]
