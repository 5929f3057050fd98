"""Interpretation of the health data in a results file."""

from collections.abc import Iterable

from reports.results.records import Process, Slice, ThrottleFlag

THROTTLE_FLAG_NAMES = {
    ThrottleFlag.UNDER_VOLTAGE: "under-voltage",
    ThrottleFlag.FREQUENCY_CAPPED: "capped clock",
    ThrottleFlag.THROTTLED: "throttling",
    ThrottleFlag.SOFT_LIMIT: "soft temperature limit",
}


def get_valid_slices(processes: Iterable[Process]) -> list[Slice]:
    """Return the slices of `processes` that have samples and were not dropped."""
    return [time_slice for process in processes for time_slice in process.valid_slices]


def get_throttle_flag_names(throttle_bits: int) -> list[str]:
    """Return the name of each flag that is set in `throttle_bits`."""
    return [name for flag, name in THROTTLE_FLAG_NAMES.items() if throttle_bits & flag]
