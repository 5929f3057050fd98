"""Detects a clock that a dynamic cpufreq governor has lowered, so that a warm-up runs only when it is needed."""

from __future__ import annotations

import os

from . import system

CPU_DIRECTORY = "/sys/devices/system/cpu"
DYNAMIC_GOVERNORS = ("ondemand", "conservative")
MAX_RAMP_SECONDS = 0.25  # they sample the load every 100 ms, and need one whole busy period
MIN_CLOCK_FRACTION = 0.95  # of the maximum; some drivers report a measured clock


def read_governor_name() -> str | None:
    return system.read_text(f"{CPU_DIRECTORY}/cpu0/cpufreq/scaling_governor")


def is_clock_lowered(thread_count: int) -> bool:
    """Return True unless enough cores for `thread_count` threads are known to run at their maximum clock."""
    if read_governor_name() not in DYNAMIC_GOVERNORS:
        return False
    readings = [_read_clock_fraction(cpu) for cpu in os.sched_getaffinity(0)]
    fractions = [fraction for fraction in readings if fraction is not None]
    fast_core_count = sum(fraction >= MIN_CLOCK_FRACTION for fraction in fractions)
    return not fractions or fast_core_count < min(thread_count, len(fractions))


def _read_clock_fraction(cpu: int) -> float | None:
    current_khz, max_khz = (
        system.read_text(f"{CPU_DIRECTORY}/cpu{cpu}/cpufreq/scaling_{name}_freq") or "" for name in ("cur", "max")
    )
    return int(current_khz) / int(max_khz) if current_khz.isdigit() and max_khz.isdigit() else None
