"""A worker under a simulated ondemand governor, on a simulated clock."""

import os

import pytest

from devices.agent import governor, worker
from devices.agent.backends import LoadedModel
from devices.agent.messages import ModelSpec

MIN_KHZ, MAX_KHZ = 600_000, 1_400_000
CALL_SECONDS = 0.006  # at MAX_KHZ
SLICE_SECONDS, WARMUP_SECONDS = 0.02, 0.004


class SimulatedBoard:
    """Raises the clock after 150 ms of load, and lowers it when `set_clock` says so."""

    def __init__(self, directory, governor_name="ondemand"):
        self.seconds, self._busy_seconds, self.lowering_time = 0.0, 0.0, None
        self._policy = directory / "policy0"
        self._policy.mkdir()
        for cpu in {0, *os.sched_getaffinity(0)}:
            (directory / f"cpu{cpu}").mkdir()
            (directory / f"cpu{cpu}/cpufreq").symlink_to(self._policy)
        (self._policy / "scaling_governor").write_text(governor_name)
        (self._policy / "scaling_max_freq").write_text(str(MAX_KHZ))
        self.set_clock(MIN_KHZ)

    def set_clock(self, khz):
        self._khz, self._busy_seconds = khz, 0.0
        (self._policy / "scaling_cur_freq").write_text(str(khz))

    def run_model(self, feeds):
        duration = CALL_SECONDS * MAX_KHZ / self._khz
        self.seconds += duration
        self._busy_seconds += duration
        if self.lowering_time and self.seconds >= self.lowering_time:
            self.lowering_time = None
            self.set_clock(MIN_KHZ)
        elif self._khz < MAX_KHZ and self._busy_seconds >= 0.15:
            self.set_clock(MAX_KHZ)


@pytest.fixture
def create_worker(tmp_path, monkeypatch):
    def create(governor_name="ondemand"):
        board, instance = SimulatedBoard(tmp_path, governor_name), worker.Worker()
        monkeypatch.setattr(governor, "CPU_DIRECTORY", str(tmp_path))
        monkeypatch.setattr(worker.time, "perf_counter", lambda: board.seconds)
        instance._model = LoadedModel(ModelSpec("", [], [], 2, [], "f32"), board.run_model, {})
        return board, instance

    return create


def test_one_warmup_serves_all_slices_while_the_clock_stays_high(create_worker):
    board, instance = create_worker()
    samples = [sample for _ in range(40) for sample in instance.time_slice(WARMUP_SECONDS, SLICE_SECONDS).samples]
    assert samples == pytest.approx([CALL_SECONDS] * len(samples))
    assert sum(samples) / board.seconds > 0.7


@pytest.mark.parametrize("lowering_delay", [0.0, 0.012], ids=["before the slice", "during the slice"])
def test_no_call_is_timed_at_a_lowered_clock(create_worker, lowering_delay):
    board, instance = create_worker()
    instance.time_slice(WARMUP_SECONDS, SLICE_SECONDS)
    if lowering_delay:
        board.lowering_time = board.seconds + lowering_delay
    else:
        board.set_clock(MIN_KHZ)
    assert max(instance.time_slice(WARMUP_SECONDS, SLICE_SECONDS).samples) == pytest.approx(CALL_SECONDS)


@pytest.mark.parametrize(("governor_name", "expects_warmup"), [("ondemand", True), ("powersave", False)])
def test_unreadable_clock_gets_a_warmup_only_under_a_dynamic_governor(
    create_worker, tmp_path, governor_name, expects_warmup
):
    board, instance = create_worker(governor_name)
    (tmp_path / "policy0/scaling_max_freq").unlink()
    instance.time_slice(0.0, SLICE_SECONDS)
    assert (board.seconds > governor.MAX_RAMP_SECONDS) == expects_warmup
