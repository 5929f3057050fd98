import json

import pytest

from devices.agent.messages import SensorReading, SliceResult, TurnResult
from harness.measurement import health
from reports.results.health import get_valid_slices
from reports.results.records import Health, Process, Slice
from tests import device_fixtures, onnx_models
from tests.support import run_bench

PI_BOARD_NAME = "Raspberry Pi 3 Model B Plus Rev 1.3"


def detect_slice_faults(bits_before, bits_after, temp_c=50.0, board=PI_BOARD_NAME):
    before, after = (SensorReading(1400, bits, temp_c) for bits in (bits_before, bits_after))
    turn = TurnResult(SliceResult([0.1], 0, 0.1), before, after, swap_mb=0, has_voltage_alarm=False)
    return health.detect_faults(health.get_slice_health(turn, 0), board)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (0x50005, 0x50005, ["under-voltage", "throttling"]),
        (0x50000, 0x50000, []),  # only the since-boot bits are set
        (0x00000, 0x10000, ["under-voltage"]),  # the fault began and ended during the slice
        (0x00002, 0x00000, ["throttling"]),
        (0x80008, 0x80008, []),  # the soft limit is normal
        (None, None, []),
        (1, None, ["under-voltage"]),  # the hwmon alarm cleared during the slice
        (None, 1, ["under-voltage"]),
    ],
)
def test_throttle_bits_count_only_if_set_during_slice(before, after, expected):
    assert detect_slice_faults(before, after) == expected


def test_80_degrees_counts_as_throttling_only_on_a_pi():
    assert detect_slice_faults(None, None, 81.0) == ["throttling"]
    assert detect_slice_faults(None, None, 81.0, board=None) == []


def test_paging_is_a_fault_and_contention_ignores_spare_cores():
    assert health.detect_faults(Health(paging=True), None) == ["swapping"]
    assert health.has_cpu_contention(1.0, spare_cores=0) and not health.has_cpu_contention(1.0, spare_cores=3)


@pytest.fixture
def run_with_sensors(tmp_path):
    board = device_fixtures.FakeBoard(tmp_path)
    onnx_models.create_conv_chain(tmp_path / "net.onnx")

    def run_model(*args, **sensors):
        board.set_readings(**sensors)
        bench_process = run_bench(
            "run", "net.onnx", "--batch", "4", *args, "--out", "r.json", cwd=tmp_path, env=board.env
        )
        (row,) = device_fixtures.read_saved_rows(tmp_path / "r.json")
        return (
            row,
            [time_slice for process in row["processes"] for time_slice in process["slices"]],
            bench_process.stdout,
        )

    return run_model


@pytest.mark.slow
def test_persistent_under_voltage_marks_row_in_every_format(run_with_sensors, tmp_path):
    row, _, table = run_with_sensors("--max-time", "0.5", throttled=["50005"])
    assert "under-voltage" in row["spoiled"] and "under-voltage" in table
    for output_format in ("md", "csv", "json", "latex", "html", "pytest-benchmark"):
        assert "under-voltage" in run_bench("report", "r.json", "--format", output_format, cwd=tmp_path).stdout


@pytest.mark.slow
def test_transient_throttling_drops_slices_without_spoiling_row(run_with_sensors):
    row, slices, _ = run_with_sensors("--max-time", "6", throttled=["0"] * 3 + ["20002"] * 2 + ["20000"])
    assert row["spoiled"] == [] and row["health"]["throttle_bits"] == 0
    assert "throttling" in {time_slice["dropped"] for time_slice in slices}


def test_samples_from_two_clocks_are_not_pooled(run_with_sensors):
    row, slices, table = run_with_sensors("--max-time", "2", throttled=["80008"], mhz=[1400] * 3 + [1200])
    assert row["spoiled"] == [] and "1200 MHz" in table
    assert {time_slice["health"]["clock_mhz"] for time_slice in slices if not time_slice["dropped"]} == {1200}
    assert any(time_slice["health"]["clock_mhz"] == 1400 for time_slice in slices)


def test_soft_limit_separates_samples_when_clock_is_unknown():
    slices = [
        Slice(round=index, at=index, samples=[1], health=Health(throttle_bits=8 * (index > 1))) for index in range(6)
    ]
    valid_slices = get_valid_slices(health.filter_by_clock([Process(slices=slices)]))
    assert [time_slice.round for time_slice in valid_slices] == [2, 3, 4, 5]


def test_sensor_error_gives_unknown_reading(run_with_sensors, tmp_path):
    device_fixtures.write_script(tmp_path / "board/vcgencmd", "echo 'VCHI initialization failed'; exit 255")
    row, _, table = run_with_sensors("--max-time", "0.5")
    assert row["health"]["clock_mhz"] is None and "clock unknown" in table


def test_sustained_run_records_clock_drop_and_retries_no_slice(run_with_sensors):
    row, slices, table = run_with_sensors("--sustained", "3", throttled=["0"] * 4 + ["20002"], mhz=[1400] * 4 + [1000])
    assert row["health"]["clock_mhz"] == 1000
    assert row["stopped"] == "sustained" and row["spoiled"] == ["throttling"]
    assert [slices[0]["health"]["clock_mhz"], slices[-1]["health"]["clock_mhz"]] == [1400, 1000]
    assert not any(time_slice["dropped"] for time_slice in slices), json.dumps(slices)
    assert "Temperature" in table
