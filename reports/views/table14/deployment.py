"""The deployment figures of Table 14: throughput, percentiles, start-up, file size and power."""

import math
from collections.abc import Collection, Mapping, Sequence

from reports.results.comparability import get_machine_key
from reports.results.estimates.derivation import PERCENTILE_KEYS, get_time
from reports.results.percentiles import get_required_count
from reports.results.records import Row
from reports.views.notes import RowsByDevice, group_notes

_BATCH_1_KEYS = ("images_per_second", *PERCENTILE_KEYS, "load_ms", "first_call_ms", "file_mb")
_POWER_KEYS = ("power_w", "idle_power_w", "mj_per_image")
TIME_MARGIN = 1.25  # the mean call is slower than the median


def select_deployment_keys(rows: Sequence[Row]) -> list[str]:
    """Return the row keys to show by default for one device's `rows`."""
    keys = (_BATCH_1_KEYS if any(map(_is_single_image, rows)) else ()) + _POWER_KEYS
    return [key for key in keys if key in PERCENTILE_KEYS or any(getattr(row, key) is not None for row in rows)]


def build_deployment_notes(devices: RowsByDevice, shown_keys: Mapping[str, Collection[str]]) -> list[str]:
    """Return the notes on the figures in `shown_keys`, which holds the row keys of each device's columns."""
    notes = []
    for heading, rows in devices.items():
        single_rows = list(filter(_is_single_image, rows))
        for key, percent in PERCENTILE_KEYS.items():
            times_ms = [get_time(row) for row in single_rows if getattr(row, key) is None]
            if times_ms and key in shown_keys[heading]:
                call_count = get_required_count(percent)
                # The steady loops of a device share --max-time equally.
                seconds = math.ceil(TIME_MARGIN * call_count * max(times_ms) / 1000 * len(single_rows))
                notes.append(f"p{percent} needs {call_count} calls: on {heading}, run with --max-time {seconds}.")
    keys_by_device = {
        (row.device, get_machine_key(row)): set(shown_keys[heading])
        for heading, rows in devices.items()
        for row in rows
    }

    def describe_sources(row: Row) -> list[str]:
        keys, sources = keys_by_device[row.device, get_machine_key(row)], []
        if keys.intersection(PERCENTILE_KEYS) and row.call_ms_p50 and row.steady_call_count is None:
            sources.append("Percentiles are from short slices, not a steady loop")
        if keys.intersection(_POWER_KEYS) and row.power_source:
            sources.append(f"Power: {row.power_source}")
        return sources

    return notes + group_notes(devices, describe_sources)


def _is_single_image(row: Row) -> bool:
    return row.status == "ok" and row.batch == 1
