"""Derives the health of a slice or a row from a device's sensor readings."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from devices.agent.messages import MachineInfo, RoundResult, SensorReading, SliceResult, TurnResult
from reports.results.health import THROTTLE_FLAG_NAMES, get_valid_slices
from reports.results.records import Health, Process, Slice, ThrottleFlag

SINCE_BOOT_SHIFT = 16  # bits 16-19 repeat the flags as "at some time since boot"
THROTTLING_TEMP_C = 80.0  # every Raspberry Pi throttles from this temperature
COOLDOWN_TEMP_C = 75.0  # far enough below it that a retry does not throttle at once
CONTENTION_CORES = 0.4  # used by other processes, of the cores that the worker needs
IDLE_WORKER_CORES = 0.01  # far less than a starved worker gets, and about what one uses while an accelerator computes
TICK_NOISE_SECONDS = 0.03  # CPU time is counted in 10 ms ticks
MAX_MAJOR_FAULTS = 20  # per slice; an occasional fault is normal

UNDER_VOLTAGE, THROTTLING = THROTTLE_FLAG_NAMES[ThrottleFlag.UNDER_VOLTAGE], THROTTLE_FLAG_NAMES[ThrottleFlag.THROTTLED]
SWAPPING, CPU_CONTENTION = "swapping", "other processes"
ADVICE = {
    UNDER_VOLTAGE: "use a stronger power supply or a shorter cable",
    THROTTLING: "cool the board, or check its power supply",
    SWAPPING: "free some memory, or lower --batch",
}


def get_slice_health(turn: TurnResult, other_load: float | None) -> Health:
    before, after = turn.before, turn.after
    throttle_bits = _merge_throttle_bits(before, after)
    if turn.has_voltage_alarm:
        throttle_bits = (throttle_bits or 0) | ThrottleFlag.UNDER_VOLTAGE.value
    return Health(
        temp_c=_find_maximum([before.temp_c, after.temp_c]),
        clock_mhz=after.clock_mhz if before.clock_mhz in (None, after.clock_mhz) else None,
        throttle_bits=throttle_bits,
        swap_mb=turn.swap_mb,
        other_load=other_load,
        paging=isinstance(turn.result, SliceResult) and turn.result.major_fault_count > MAX_MAJOR_FAULTS,
    )


def get_idle_health(reading: SensorReading) -> Health:
    throttle_bits = _merge_throttle_bits(reading, reading)
    return Health(temp_c=reading.temp_c, clock_mhz=reading.clock_mhz, throttle_bits=throttle_bits)


def _merge_throttle_bits(before: SensorReading, after: SensorReading) -> int | None:
    """Return the flags that applied at some time between two readings."""
    # With hwmon alone, a reading is None whenever the alarm is off, so either reading may be the only one.
    known_bits = [reading.throttle_bits for reading in (before, after) if reading.throttle_bits is not None]
    if not known_bits:
        return None
    first, last = known_bits[0], known_bits[-1]
    # A since-boot bit is relevant only if it was set between the readings.
    return (first | last | (last & ~first) >> SINCE_BOOT_SHIFT) & sum(ThrottleFlag)


def detect_faults(health: Health, board: str | None) -> list[str]:
    """Return the faults that invalidate a slice. The soft limit is none, nor is the temperature of a PC."""
    bits = health.throttle_bits or 0
    is_hot = _is_raspberry_pi(board) and (health.temp_c or 0) >= THROTTLING_TEMP_C
    conditions = {
        UNDER_VOLTAGE: bits & ThrottleFlag.UNDER_VOLTAGE,
        THROTTLING: is_hot or bits & (ThrottleFlag.FREQUENCY_CAPPED | ThrottleFlag.THROTTLED),
        SWAPPING: health.paging,
    }
    return [fault for fault, is_present in conditions.items() if is_present]


def needs_cooldown(health: Health, board: str | None) -> bool:
    """Return True if waiting would help. It does not help against throttling that under-voltage causes."""
    is_warm = _is_raspberry_pi(board) and (health.temp_c or 0) > COOLDOWN_TEMP_C
    return is_warm or detect_faults(health, board) == [THROTTLING]


def compute_other_load(result: RoundResult) -> float | None:
    """Return the number of cores that other processes used during a round."""
    if result.other_cpu_seconds is None:
        return None
    return round(max(0.0, result.other_cpu_seconds - TICK_NOISE_SECONDS) / result.seconds, 2)


def is_cpu_bound(result: RoundResult) -> bool:
    """Return True if a round's workers used the processor. Contention does not affect workers that only wait."""
    cpu_seconds = sum(turn.result.cpu_seconds for turn in result.turns if isinstance(turn.result, SliceResult))
    return cpu_seconds > IDLE_WORKER_CORES * result.seconds


def has_cpu_contention(other_load: float | None, spare_cores: int) -> bool:
    return other_load is not None and other_load > max(0, spare_cores) + CONTENTION_CORES


class ClockState(NamedTuple):
    """Slices are pooled only if this is equal. The soft limit distinguishes two clocks when neither can be read."""

    clock_mhz: int | None
    is_soft_limited: bool

    @classmethod
    def from_slice(cls, time_slice: Slice) -> "ClockState":
        clock_mhz, bits = time_slice.health.clock_mhz, time_slice.health.throttle_bits or 0
        return cls(clock_mhz, clock_mhz is None and bool(bits & ThrottleFlag.SOFT_LIMIT))


def select_dominant_clock(slices: Iterable[Slice]) -> ClockState:
    """Return the most frequent known clock. A tie selects the lowest, the steady state under throttling."""
    counts = Counter(map(ClockState.from_slice, slices))
    return max(
        counts,
        key=lambda clock: (clock.clock_mhz is not None, counts[clock], -(clock.clock_mhz or 0), clock.is_soft_limited),
        default=ClockState(None, False),
    )


def filter_by_clock(processes: Sequence[Process], preferred: ClockState | None = None) -> list[Process]:
    """Return a copy in which only the slices at one clock are valid: `preferred` if present, else the dominant one."""
    slices = get_valid_slices(processes)
    clock = preferred if preferred in set(map(ClockState.from_slice, slices)) else select_dominant_clock(slices)
    return drop_slices(processes, lambda item: None if ClockState.from_slice(item) == clock else "another clock")


def drop_slices(processes: Sequence[Process], get_reason: Callable[[Slice], str | None]) -> list[Process]:
    """Return a copy in which each slice for which `get_reason` returns a reason is marked as dropped."""

    def mark_slice(time_slice: Slice) -> Slice:
        reason = None if time_slice.dropped else get_reason(time_slice)
        return time_slice.model_copy(update={"dropped": reason}) if reason else time_slice

    return [Process(slices=list(map(mark_slice, process.slices))) for process in processes]


def aggregate_health(slices: Sequence[Slice]) -> Health:
    """Return the worst of each reading, with the dominant clock and the median load."""
    readings = [time_slice.health for time_slice in slices]
    all_bits = [reading.throttle_bits for reading in readings if reading.throttle_bits is not None]
    loads = [reading.other_load for reading in readings if reading.other_load is not None]
    return Health(
        temp_c=_find_maximum(reading.temp_c for reading in readings),
        clock_mhz=select_dominant_clock(slices).clock_mhz,
        throttle_bits=sum(flag for flag in ThrottleFlag if any(bits & flag for bits in all_bits)) if all_bits else None,
        swap_mb=_find_maximum(reading.swap_mb for reading in readings),
        other_load=round(statistics.median(loads), 2) if loads else None,
        paging=any(reading.paging for reading in readings),
    )


def get_health_warnings(health: Health, machine: MachineInfo, thread_count: int) -> list[str]:
    warnings = [f"{fault} spoiled this time; {ADVICE[fault]}" for fault in detect_faults(health, machine.board)]
    if has_cpu_contention(health.other_load, machine.cores - thread_count):
        warnings.append(f"other processes kept {health.other_load:.1f} cores busy during timing")
    if "Raspberry Pi Zero" in (machine.board or ""):
        warnings.append("under-voltage is unknown: this board cannot detect it")
    return warnings


def _is_raspberry_pi(board: str | None) -> bool:
    return "Raspberry Pi" in (board or "")


def _find_maximum(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
