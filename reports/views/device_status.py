"""The result record and table of `bench devices`."""

from collections.abc import Sequence

from reports.rendering.tables import Column, Table
from reports.results.health import get_throttle_flag_names
from reports.results.records import Health, Machine, Record
from reports.views.formatting import UNKNOWN


class DeviceStatus(Record):
    device: str
    machine: Machine | None = None  # None if the device is unreachable
    runtime: str | None = None  # the default one
    available_runtimes: list[str] = []
    available_mb: float | None = None
    disk_mb: float | None = None
    health: Health = Health()
    problems: list[str] = []  # each message includes the remedy


def build_status_table(statuses: Sequence[DeviceStatus]) -> Table:
    """Return a table with one column per device in `statuses`."""
    columns = [_describe_status(status) for status in statuses]
    names = dict.fromkeys(name for column in columns for name in column)
    return Table(
        "",
        [Column(""), *(Column(status.device) for status in statuses)],
        [[name, *(column.get(name, "-") for column in columns)] for name in names],
        [f"{status.device}: {problem}" for status in statuses for problem in status.problems],
    )


def _describe_status(status: DeviceStatus) -> dict[str, str]:
    machine, health = status.machine, status.health
    state = {"State": "needs a fix" if status.problems else "ready"}
    if machine is None:
        return state
    throttle_bits = health.throttle_bits
    return state | {
        "Board": (machine.board or UNKNOWN) + " (emulated)" * machine.emulated,
        "Processor": f"{machine.cpu or UNKNOWN}, {machine.cores} cores",
        "System": machine.os or UNKNOWN,
        "Python": f"{machine.python}, {machine.bits}-bit",
        "Runtime": status.runtime or "none",
        "Can run": ", ".join(status.available_runtimes) or "none",
        "Free memory": f"{status.available_mb:,.0f} of {machine.memory_mb:,.0f} MB",
        "Free disk": f"{status.disk_mb:,.0f} MB",
        "Temperature": UNKNOWN if health.temp_c is None else f"{health.temp_c:.1f} C",
        "Clock": UNKNOWN if health.clock_mhz is None else f"{health.clock_mhz} MHz",
        "Throttling": UNKNOWN if throttle_bits is None else ", ".join(get_throttle_flag_names(throttle_bits)) or "none",
    }
