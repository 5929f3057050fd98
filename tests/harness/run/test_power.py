"""Each power source, as files or a stub in its documented format. No test reads a real sensor."""

import contextlib
import os
import shutil
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from devices.agent import power_sources
from devices.agent.messages import AgentError, PowerReading
from devices.errors import InventoryError
from devices.inventory import Device, load_inventory
from exporters.errors import ModelError
from exporters.model import ModelRequest
from harness.cases import selection, suites
from harness.measurement.device_pool import run_on_device
from harness.run import power
from harness.run.journal import open_journal
from harness.run.measure import measure_cases
from reports.results.records import Row
from tests import device_fixtures, onnx_models
from tests.image_fixtures import write_files
from tests.sshd import Sshd

PMIC_OUTPUT = """\
 3V7_WL_SW_A current(0)=0.10000000A
  VDD_CORE_A current(7)=2.00000000A
  VDD_CORE_V volt(15)=0.75000000V
 3V7_WL_SW_V volt(8)=3.70000000V
     EXT5V_V volt(24)=5.10000000V
      BATT_V volt(25)=0.00000000V"""
INA226_FILES = {"hwmon/hwmon0/name": "amdgpu", "hwmon/hwmon0/power1_input": 9_000_000}
INA226_FILES |= {"hwmon/hwmon1/name": "ina226", "hwmon/hwmon1/power1_input": 2_500_000}
INA3221_FILES = {
    f"hwmon/hwmon2/{name}": value
    for name, value in {
        "name": "ina3221",
        "in1_label": "VDD_SOC",
        "in1_input": 5000,
        "curr1_input": 100,
        "in2_label": "VDD_IN",
        "in2_input": 5000,
        "curr2_input": 1200,
    }.items()
}
RAPL_FILES = {"powercap/intel-rapl:0/energy_uj": 9_000_000, "powercap/intel-rapl:0/max_energy_range_uj": 10_000_000}


def write_sysfs(directory, files):
    write_files(directory / "sys/class", {name: f"{value}\n".encode() for name, value in files.items()})


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """Point the agent at stub files and programs, and shorten the power pass."""
    variables = {"EDGE_BENCH_POWER_SYSFS": str(tmp_path / "sys"), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    device_fixtures.write_script(tmp_path / "bin/vcgencmd", 'echo error=1 error_msg="Command not registered"')
    for name in ("SETTLING_SECONDS", "IDLE_SETTLING_SECONDS", "MIN_WINDOW_SECONDS"):
        monkeypatch.setattr(power, name, 0.05)
    return variables


@pytest.fixture(params=["local", pytest.param("ssh", marks=pytest.mark.slow)])
def create_device(request, tmp_path, environment):
    if request.param == "local":
        yield lambda **keys: Device("pc", **keys)
        return
    with Sshd(tmp_path / "sshd", environment | {"EDGE_BENCH_LOCK": tmp_path / "server.lock"}) as sshd:
        yield lambda **keys: sshd.create_device(**{"python": sys.executable, **keys})


def open_meter(device):
    """Return the PowerMeter of `device`, after it has measured the idle power."""
    return run_on_device(device, device_fixtures.create_context(), power.PowerMeter)


def get_power_warning(device):
    row = Row(model="net", device="pc", date="", status="ok")
    open_meter(device).add_power(row, None)
    assert (row.power_w, row.idle_power_w, row.mj_per_image, row.power_source) == (None,) * 4
    (warning,) = row.warnings
    return warning


@pytest.mark.parametrize(
    ("files", "expected_watts", "sensor"),
    [(None, 1.87, "PMIC"), (INA226_FILES, 2.5, "ina226"), (INA3221_FILES, 6.0, "VDD_IN")],
)
def test_sensor_is_read_in_its_format(tmp_path, create_device, files, expected_watts, sensor):
    if files:
        write_sysfs(tmp_path, files)
    else:
        device_fixtures.write_script(tmp_path / "bin/vcgencmd", f"echo '{PMIC_OUTPUT}'")
    meter = open_meter(create_device())
    assert meter._idle_watts == pytest.approx(expected_watts) and sensor in meter._description


def test_rapl_sums_only_packages_and_handles_a_wrap(tmp_path, environment, monkeypatch):
    zones = {"0": "package-0", "0:0": "core", "1": "package-1", "2": "psys"}

    def write_counters(*values):
        for (zone, name), value in zip(zones.items(), values, strict=True):
            files = {"name": name, "energy_uj": value, "max_energy_range_uj": 10_000_000}
            write_sysfs(tmp_path, {f"powercap/intel-rapl:{zone}/{key}": text for key, text in files.items()})

    write_counters(9_000_000, 0, 1_000_000, 0)
    fake_time = SimpleNamespace(
        monotonic=iter([0, 0.5]).__next__, sleep=lambda _: write_counters(2_000_000, 500_000, 3_000_000, 8_000_000)
    )
    monkeypatch.setattr(power_sources, "time", fake_time)
    assert power_sources.find_power_source(None).read_watts() == 10


@contextlib.contextmanager
def advance_counter(path):
    """Decrement the counter at `path` continuously, so that every reading sees a wrap."""
    stop_event = threading.Event()

    def write_values():
        value = int(path.read_text())
        while not stop_event.wait(0.01):
            value -= 1
            path.with_name("next").write_text(f"{value}\n")
            path.with_name("next").replace(path)

    thread = threading.Thread(target=write_values)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def test_wrapping_rapl_counter_gives_a_positive_power(tmp_path, create_device):
    write_sysfs(tmp_path, RAPL_FILES)
    with advance_counter(tmp_path / "sys/class/powercap/intel-rapl:0/energy_uj"):
        meter = open_meter(create_device())
    assert 0 < meter._idle_watts <= 10 / power_sources.COUNTER_INTERVAL_SECONDS and "RAPL" in meter._description


def test_denied_rapl_read_names_the_fix(tmp_path, create_device):
    write_sysfs(tmp_path, RAPL_FILES)
    (tmp_path / "sys/class/powercap/intel-rapl:0/energy_uj").chmod(0)
    python = sys.executable
    if os.geteuid() == 0:  # root ignores file modes unless it drops these capabilities
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv when run as root")
        capabilities = "-dac_override,-dac_read_search"
        command = f'exec setpriv --bounding-set={capabilities} --inh-caps={capabilities} {python} "$@"'
        python = device_fixtures.write_script(tmp_path / "python", command)
    assert "energy_uj was denied; allow it with `sudo chmod a+r`" in get_power_warning(create_device(python=python))


@pytest.mark.parametrize(
    ("files", "expected"),
    [({}, "set `power_command`"), (RAPL_FILES, "RAPL gave 0 W"), (INA226_FILES | INA3221_FILES, "2 INA sensors")],
)
def test_missing_or_unusable_source_gives_no_figure(tmp_path, create_device, files, expected):
    write_sysfs(tmp_path, files)
    assert expected in get_power_warning(create_device())


def test_denied_vcgencmd_names_the_group(tmp_path, create_device):
    device_fixtures.write_script(tmp_path / "bin/vcgencmd", 'echo "Can\'t open device file: /dev/vcio"')
    assert "group `video`" in get_power_warning(create_device())


@pytest.mark.parametrize("output", ["4.2", " 4.2 W\\r\\n", "42e-1"])
def test_command_output_is_parsed(output):
    assert power_sources.CommandSource(f"printf '{output}'").read_watts() == 4.2


@pytest.mark.parametrize("output", ["", "nan", "inf", "-3", "0", "4,2", "420 mW", "5.1 0.8", "4\\n5", "1e9", "\\377"])
def test_ambiguous_command_output_is_rejected(output):
    with pytest.raises(AgentError, match="power_command"):
        power_sources.CommandSource(f"printf -- '{output}'").read_watts()


@pytest.mark.parametrize(("command", "expected"), [("echo token=abc", "only one number"), ("echo 4; exit 7", "code 7")])
def test_failing_command_is_reported_without_storing_its_output(create_device, command, expected):
    warning = get_power_warning(create_device(power_command=command, power_command_on="device"))
    assert expected in warning and "abc" not in warning


@pytest.mark.slow
def test_hanging_command_is_killed_with_its_children(tmp_path, create_device):
    command = f"sleep 600 & echo $! > {tmp_path}/pid; wait"
    assert "did not exit" in get_power_warning(create_device(power_command=command, power_command_on="device"))
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("host", [None, "device"])
def test_command_runs_on_the_selected_host(create_device, host):
    command = f"[ $PPID = {os.getpid()} ] && echo 1 || echo 2"
    meter = open_meter(create_device(power_command=command, power_command_on=host, power_covers="the whole board"))
    assert (meter._idle_watts, meter._description) == (2 if host else 1, "power_command: the whole board")


def test_readings_outside_the_window_are_ignored():
    meter = power.PowerMeter.__new__(power.PowerMeter)
    readings = [PowerReading(2.9, 3.1, 1), PowerReading(3, 4, 4), PowerReading(7, 8, 6), PowerReading(7.9, 8.1, 1)]
    meter._sampler, meter._window_seconds = SimpleNamespace(take_power_readings=lambda: readings), 5
    assert meter._take_window_mean(3) == 5


@pytest.mark.slow
def test_row_has_power_energy_and_sustained_readings(tmp_path, create_device, monkeypatch):
    path, watts_path = onnx_models.create_conv_chain(tmp_path / "net.onnx"), tmp_path / "watts"
    watts_path.write_text("2")
    load_model, run_loop, loops = power.steady.load_model, power.steady.run_loop, []
    monkeypatch.setattr(power.steady, "load_model", lambda *args: (watts_path.write_text("5"), load_model(*args)))
    monkeypatch.setattr(power.steady, "run_loop", lambda *args: loops.append(run_loop(*args)) or loops[-1])
    context = device_fixtures.create_context()
    cases = selection.build_cases([ModelRequest(str(path), batch=4)], context, threads=[1])
    device = create_device(power_command=f"cat {watts_path}", power_command_on="device")
    (row,) = measure_cases(cases, [device], context, open_journal(tmp_path / "r.json", []), 2, measures_power=True)
    assert (row.status, row.power_w, row.idle_power_w) == ("ok", 5, 2)
    assert row.mj_per_image == pytest.approx(5 * 1000 * loops[0].samples[0] / 4)
    assert {item.health.power_w for item in row.processes[0].slices} - {None} == {2}


def test_command_is_not_run_without_the_power_option(tmp_path):
    context, path = device_fixtures.create_context(max_seconds=0.01), onnx_models.create_conv_chain(tmp_path / "a.onnx")
    cases = selection.build_cases([ModelRequest(str(path), batch=2)], context, threads=[1])
    device = Device("pc", power_command=f"touch {tmp_path}/ran")
    (row,) = measure_cases(cases, [device], context, open_journal(tmp_path / "r.json", []))
    assert row.status == "ok" and not (tmp_path / "ran").exists()


def test_only_the_inventory_accepts_a_command(tmp_path):
    device_fixtures.write_inventory(tmp_path, pc={"power_command": "meter | cut -f 2", "power_command_on": "Device"})
    device = load_inventory(tmp_path / "inventory.yaml").devices["pc"]
    assert (device.power_command, device.power_command_on) == ("meter | cut -f 2", "device")
    device_fixtures.write_inventory(tmp_path, pc={"power_command_on": "pi"})
    with pytest.raises(InventoryError, match="`controller` or `device`"):
        load_inventory(tmp_path / "inventory.yaml")
    (tmp_path / "suite.yaml").write_text("models:\n  munet: {power_command: echo 1}")
    with pytest.raises(ModelError, match="unknown key"):
        suites.load_suite(tmp_path / "suite.yaml")
