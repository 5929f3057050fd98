"""Reads the temperature, the clock and the throttle bits. An unreadable value is None."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator

from . import system
from .messages import SensorReading

VCGENCMD_TIMEOUT_SECONDS = 5
VCGENCMD_ACCESS_ERROR = re.compile("Can't open device file|VCHI initialization failed|Permission denied")
ALARM_POLL_SECONDS = 0.25  # the rpi_volt driver holds each alarm for 2 s


class Sensors:
    def __init__(self) -> None:
        self._vcgencmd = shutil.which("vcgencmd")
        self._is_vcgencmd_denied = False
        self._alarm_paths = [
            os.path.join(directory, "in0_lcrit_alarm")
            for directory in glob.glob("/sys/class/hwmon/hwmon*")
            if system.read_text(f"{directory}/name") == "rpi_volt"
        ]

    def read_sensors(self) -> SensorReading:
        clock_mhz = self._read_clock_mhz()  # first, before the governor reacts to the end of the load
        return SensorReading(clock_mhz, self._read_throttle_bits(), self._read_temperature(), self._is_vcgencmd_denied)

    @contextlib.contextmanager
    def monitor_voltage(self) -> Iterator[threading.Event]:
        """Poll the hwmon alarm during the block. The event is set if under-voltage occurred, even if it cleared."""
        alarm_event, stop_event = threading.Event(), threading.Event()
        if not self._alarm_paths:
            yield alarm_event
            return

        def poll_alarm() -> None:
            while not stop_event.wait(ALARM_POLL_SECONDS):
                if self._has_voltage_alarm():
                    alarm_event.set()

        thread = threading.Thread(target=poll_alarm, daemon=True)
        thread.start()
        try:
            yield alarm_event
        finally:
            stop_event.set()
            thread.join()

    def _has_voltage_alarm(self) -> bool:
        return any(system.read_text(path) == "1" for path in self._alarm_paths)

    def _run_vcgencmd(self, command: str, pattern: str) -> str | None:
        """Return the first group of `pattern` in the output of `vcgencmd command`."""
        if self._vcgencmd is None:
            return None
        try:
            process = subprocess.run(
                [self._vcgencmd, *command.split()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=VCGENCMD_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            self._vcgencmd = None
            return None
        if VCGENCMD_ACCESS_ERROR.search(process.stdout + process.stderr):
            self._is_vcgencmd_denied = True
        match = re.search(pattern, process.stdout)  # vcgencmd also prints its errors to stdout
        return match[1] if match else None

    def _read_clock_mhz(self) -> int | None:
        # scaling_cur_freq is not used: it reports the full clock while the firmware throttles.
        hertz = self._run_vcgencmd("measure_clock arm", r"frequency\(\d+\)=([1-9]\d*)")
        return round(int(hertz) / 1e7) * 10 if hertz else None  # the measured clock varies by a few kHz

    def _read_throttle_bits(self) -> int | None:
        bits = self._run_vcgencmd("get_throttled", r"throttled=0x([0-9a-fA-F]+)")
        bits = bits or system.read_text("/sys/devices/platform/soc/soc:firmware/get_throttled")
        if bits and re.fullmatch(r"(0x)?[0-9a-fA-F]+", bits):
            return int(bits, 16)
        # The alarm covers only bit 0, so the other bits are unknown when it is off.
        return 1 if self._has_voltage_alarm() else None

    def _read_temperature(self) -> float | None:
        millidegrees = system.read_text("/sys/class/thermal/thermal_zone0/temp") or ""
        if millidegrees.lstrip("-").isdigit():
            return round(int(millidegrees) / 1000, 1)
        degrees = self._run_vcgencmd("measure_temp", r"temp=(-?\d+\.?\d*)")
        return float(degrees) if degrees else None
