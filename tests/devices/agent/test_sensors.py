import os
from types import SimpleNamespace

import pytest

from devices.agent import protocol, sensors, system
from devices.agent.messages import SliceResult
from devices.agent.supervisor import Supervisor
from devices.inventory import Device
from harness import diagnostics
from harness.measurement import health
from tests import device_fixtures


def test_voltage_alarm_that_clears_within_slice_is_detected(tmp_path, monkeypatch):
    (tmp_path / "name").write_text("rpi_volt")
    alarm_path = tmp_path / "in0_lcrit_alarm"
    alarm_path.write_text("0")
    monkeypatch.setattr(sensors.glob, "glob", lambda pattern: [str(tmp_path)])
    supervisor = Supervisor.__new__(Supervisor)
    supervisor._sensors = sensors.Sensors()
    alarm_values, read_file = [], system.read_text

    def record_read(path):
        value = read_file(path)
        if path == str(alarm_path):
            alarm_values.append(value)
        return value

    def run_slice(request, timeout_seconds):
        alarm_path.write_text("1")
        device_fixtures.wait_until(lambda: "1" in alarm_values, timeout_seconds=10)
        alarm_path.write_text("0")
        return SliceResult([0.1], 0, 0.1)

    monkeypatch.setattr(system, "read_text", record_read)
    supervisor._workers = {0: SimpleNamespace(pid=os.getpid(), send_request=lambda _: None, receive_reply=run_slice)}
    (turn,) = supervisor.run_round([protocol.CallWorker(0, protocol.TimeSlice(0, 0.1), 10)]).turns
    assert health.detect_faults(health.get_slice_health(turn, None), None) == ["under-voltage"]


@pytest.mark.parametrize("message", ["Can't open device file: /dev/vcio", "VCHI initialization failed"])
def test_denied_vcgencmd_advises_video_group(tmp_path, monkeypatch, message):
    device_fixtures.write_script(tmp_path / "vcgencmd", f'echo "{message}"; exit 255')
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (status,) = diagnostics.diagnose_devices([Device("pc")], device_fixtures.create_context())
    assert any("video group" in problem for problem in status.problems)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "500000000", "memory.current": "400000000", "memory.stat": "inactive_file 100000000"},
        {
            "memory/memory.limit_in_bytes": "500000000",
            "memory/memory.usage_in_bytes": "400000000",
            "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100000000",
        },
    ],
)
def test_available_memory_excludes_container_usage_but_not_page_cache(monkeypatch, files):
    contents = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    contents["/proc/meminfo"] = "MemTotal: 8000000 kB\nMemAvailable: 6000000 kB"
    monkeypatch.setattr(system, "LINUX", True)
    monkeypatch.setattr(system, "read_text", contents.get)
    assert system.get_system_memory()[1] == 200
