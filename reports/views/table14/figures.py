"""The header and cell format of each figure that Table 14 can show, by row key."""

from collections.abc import Callable
from typing import NamedTuple

from reports.results.records import Row
from reports.views import formatting
from reports.views.table14 import ratios


class DeviceFigure(NamedTuple):
    header: str
    format_cell: Callable[[Row], str]


COUNT_HEADERS = {"flops": "{}FLOPs", "macs": "{}MACs", "params": "Parameters ({})"}  # {} is the SI prefix
_SIGNIFICANT_HEADERS = {
    "ms_best": "Best (ms/image)",
    "images_per_second": "Images/s",
    "call_ms_p50": "p50 (ms)",
    "call_ms_p95": "p95 (ms)",
    "call_ms_p99": "p99 (ms)",
    "load_ms": "Load (ms)",
    "first_call_ms": "First call (ms)",
    "file_mb": "File (MB)",
    "power_w": "Power (W)",
    "idle_power_w": "Idle (W)",
    "mj_per_image": "Energy (mJ/image)",
}


def _create_significant_figure(key: str, header: str) -> DeviceFigure:
    return DeviceFigure(header, lambda row: formatting.format_significant(getattr(row, key)))


DEVICE_FIGURES = {
    "accuracy": DeviceFigure("Accuracy (%)", lambda row: formatting.format_fixed(formatting.get_accuracy(row), 2)),
    "memory_mb": DeviceFigure("Memory (MB)", lambda row: formatting.format_fixed(row.memory_mb)),
    "peak_mb": DeviceFigure("Peak (MB)", lambda row: formatting.format_fixed(row.peak_mb)),
    "ms_per_image": DeviceFigure("Time (ms/image)", formatting.format_latency),
    "relative": DeviceFigure("Relative", ratios.format_relative),
    **{key: _create_significant_figure(key, header) for key, header in _SIGNIFICANT_HEADERS.items()},
    "clock_mhz": DeviceFigure("Clock (MHz)", lambda row: formatting.format_fixed(row.health.clock_mhz, 0)),
}


def format_status(row: Row) -> str:
    """Return the mark that the time cell of `row` would carry, for a table without that column."""
    if row.status == "failed":
        return "failed"
    return "SPOILED" if row.spoiled else "ok" + "*" * bool(row.warnings)
