"""Power sensors and meter commands. A source raises AgentError if it cannot give a valid reading.

The first line of such an error may be stored in a results file. Further lines hold a command's output, which may not.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import glob
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO

from . import system
from .messages import AgentError
from .sensors import VCGENCMD_ACCESS_ERROR

COMMAND_TIMEOUT_SECONDS = 10.0
COUNTER_INTERVAL_SECONDS = 0.25  # far less than the minutes after which a RAPL counter wraps
MAX_WATTS = 5000.0
NO_SOURCE_MESSAGE = (
    "the device has no Pi 5 PMIC, INA sensor or RAPL counter; "
    "connect a USB meter or smart plug, and set `power_command` in the inventory"
)
INA_TOTAL_RAILS = ("VDD_IN", "POM_5V_IN", "VIN")
_WATTS_PATTERN = re.compile(r"\+?(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:w|watts?)?", re.IGNORECASE)
_PMIC_PATTERN = re.compile(r"(\w+)_([AV]) +(?:current|volt)\(\d+\)=(\d+\.?\d*)[AV]")


class PowerSource:
    description: str  # the sensor, and what it covers
    pause_seconds = 0.2  # between readings

    def read_watts(self) -> float:
        watts = self._read_raw_watts()
        if not 0 < watts < MAX_WATTS:
            raise AgentError(
                f"{self.description.partition(':')[0]} gave {watts:g} W, which is not between 0 and {MAX_WATTS:g}; "
                "check the sensor, or set `power_command` in the inventory to a command that prints watts"
            )
        return watts

    def cancel_reading(self) -> None:
        """End a reading that is in progress in another thread."""

    def _read_raw_watts(self) -> float:
        raise NotImplementedError


class _Subprocess:
    """A command with a timeout and bounded output."""

    def __init__(self, name: str, command: str | Sequence[str]) -> None:
        self._name, self._command = name, command
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.kill_process)  # the command has its own session, so Ctrl-C does not reach it

    def capture_output(self) -> tuple[int, str, str]:
        """Run the command, and return its exit code and the end of its stdout and stderr."""
        process = self._process = subprocess.Popen(
            self._command,
            shell=isinstance(self._command, str),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        tails: list[collections.deque[bytes]] = [collections.deque(maxlen=2) for _ in range(2)]
        threads = [
            threading.Thread(target=_drain_stream, args=arguments, daemon=True)
            for arguments in zip((process.stdout, process.stderr), tails)
        ]
        for thread in threads:
            thread.start()
        try:
            exit_code = process.wait(COMMAND_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill_process()
            raise AgentError(
                f"{self._name} did not exit within {COMMAND_TIMEOUT_SECONDS:g} s; it must print one reading and exit"
            ) from None
        for thread in threads:
            thread.join(1.0)  # a background process that the command started may keep the stream open
        stdout, stderr = (b"".join(list(tail)).decode("utf-8-sig", "replace").strip() for tail in tails)
        return exit_code, stdout, stderr

    def kill_process(self) -> None:
        """Kill the command and its children, if it is running."""
        if self._process and self._process.returncode is None:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                if sys.platform != "win32":
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.kill()
                self._process.wait(1.0)


def _drain_stream(stream: IO[bytes], tail: collections.deque[bytes]) -> None:
    with stream:
        while chunk := stream.read(4096):
            tail.append(chunk)


class CommandSource(PowerSource):
    """A shell command that prints one reading in watts."""

    description = "power_command: whatever its meter is connected to"
    pause_seconds = 0.5

    def __init__(self, command: str) -> None:
        self._subprocess = _Subprocess("power_command", command)

    def cancel_reading(self) -> None:
        self._subprocess.kill_process()

    def _read_raw_watts(self) -> float:
        exit_code, stdout, stderr = self._subprocess.capture_output()
        if exit_code:
            raise AgentError(f"power_command exited with code {exit_code}; try it in a shell\n{stderr[-200:]!r}")
        match = _WATTS_PATTERN.fullmatch(stdout)
        if match is None:
            raise AgentError(f"power_command must print only one number in watts, such as 4.2\n{stdout[-200:]!r}")
        return float(match[1])


class PmicSource(PowerSource):
    description = "Pi 5 PMIC: the board's internal rails, without USB devices and other 5 V loads"

    def __init__(self, vcgencmd_path: str) -> None:
        self._subprocess = _Subprocess("vcgencmd", [vcgencmd_path, "pmic_read_adc"])

    def read_rails(self) -> list[float]:
        """Return the watts of each rail that has a current and a voltage. Boards before the Pi 5 have none."""
        _, stdout, stderr = self._subprocess.capture_output()
        if VCGENCMD_ACCESS_ERROR.search(stdout + stderr):
            raise AgentError("vcgencmd was denied access; add the account to the group `video`, and log in again")
        values = {(rail, unit): float(value) for rail, unit, value in _PMIC_PATTERN.findall(stdout)}
        currents = {rail: value for (rail, unit), value in values.items() if unit == "A"}
        if any((rail, "V") not in values for rail in currents):
            raise AgentError("vcgencmd pmic_read_adc printed a current without its voltage; update the firmware")
        return [amperes * values[rail, "V"] for rail, amperes in currents.items()]

    def _read_raw_watts(self) -> float:
        return sum(self.read_rails())


class HwmonSource(PowerSource):
    """The product of the values in some hwmon files: microwatts, or millivolts and milliamperes."""

    def __init__(self, description: str, paths: Sequence[str]) -> None:
        self.description, self._paths = description, paths

    def _read_raw_watts(self) -> float:
        watts = 1e-6
        for path in self._paths:
            watts *= _read_integer(path)
        return watts


class RaplSource(PowerSource):
    description = "RAPL: the processor packages, without memory, storage and the rest of the machine"
    pause_seconds = 0.0

    def __init__(self, directories: Sequence[str]) -> None:
        self._directories = directories
        self._ranges = [_read_integer(f"{directory}/max_energy_range_uj") for directory in directories]

    def _read_counters(self) -> tuple[float, list[int]]:
        return time.monotonic(), [_read_integer(f"{directory}/energy_uj") for directory in self._directories]

    def _read_raw_watts(self) -> float:
        start_time, first_counters = self._read_counters()
        time.sleep(COUNTER_INTERVAL_SECONDS)
        end_time, last_counters = self._read_counters()
        microjoules = sum(
            last - first + (counter_range if last < first else 0)
            for first, last, counter_range in zip(first_counters, last_counters, self._ranges)
        )
        return microjoules / 1e6 / (end_time - start_time)


def _read_integer(path: str) -> int:
    name = os.path.basename(path)
    try:
        with open(path) as file:
            return int(file.read())
    except PermissionError:
        raise AgentError(f"reading {name} was denied; allow it with `sudo chmod a+r` on that file\n{path}") from None
    except (OSError, ValueError) as error:
        raise AgentError(f"{name} does not contain an integer; check the sensor's driver\n{error}") from None


def find_power_source(command: str | None) -> PowerSource:
    """Return `command` as a source if it is set, and otherwise the machine's sensor that covers the most."""
    if command:
        return CommandSource(command)
    vcgencmd_path = shutil.which("vcgencmd")
    if vcgencmd_path and (pmic := PmicSource(vcgencmd_path)).read_rails():
        return pmic
    sysfs = glob.escape(os.environ.get("EDGE_BENCH_POWER_SYSFS", "/sys"))
    hwmon_sources = [
        source for directory in sorted(glob.glob(f"{sysfs}/class/hwmon/hwmon*")) for source in _list_rails(directory)
    ]
    if len(hwmon_sources) == 1:
        return hwmon_sources[0]
    # Subzones such as intel-rapl:0:0 are part of their package, and the zone `psys` includes the packages.
    package_directories = [
        directory
        for directory in sorted(glob.glob(f"{sysfs}/class/powercap/intel-rapl:*"))
        if os.path.basename(directory).count(":") == 1 and system.read_text(f"{directory}/name") != "psys"
    ]
    if package_directories:
        return RaplSource(package_directories)
    if hwmon_sources:
        raise AgentError(
            f"the device has {len(hwmon_sources)} INA sensors, and none is known to be the total; "
            "set `power_command` in the inventory to a command that prints the right one in watts"
        )
    raise AgentError(NO_SOURCE_MESSAGE)


def _list_rails(directory: str) -> list[HwmonSource]:
    """Return the supply rails of a hwmon directory. Drivers other than INA's measure one component, such as a GPU."""
    name = system.read_text(f"{directory}/name") or ""
    if re.fullmatch(r"ina2\d\d", name) and os.path.exists(f"{directory}/power1_input"):
        return [HwmonSource(f"hwmon {name}: the rail that the sensor is wired to", [f"{directory}/power1_input"])]
    return [
        HwmonSource(
            f"hwmon {name} {label}: the module's input rail",
            [f"{directory}/in{channel}_input", f"{directory}/curr{channel}_input"],
        )
        for channel in (1, 2, 3)
        if name == "ina3221" and (label := system.read_text(f"{directory}/in{channel}_label")) in INA_TOTAL_RAILS
    ]
