"""The figure columns of Table 14: the default selection, or that of `--columns`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from reports.errors import ResultsError
from reports.rendering.tables import Column
from reports.results.records import Row
from reports.views import formatting
from reports.views.formatting import EMPTY_CELL
from reports.views.notes import RowsByDevice
from reports.views.table14 import deployment, ratios
from reports.views.table14.figures import COUNT_HEADERS, DEVICE_FIGURES, format_status

WIDE_INTERVAL_RATIO = 1.2  # ms_high / ms_low, about ±10%; above it the best time is shown too
# A desktop's clock varies slightly between readings; a Pi's soft temperature limit lowers it by 14%.
MAX_CLOCK_RATIO = 1.05

ColumnData = tuple[Column, list[str]]


@dataclass
class TableLine:
    key_values: tuple[str | None, ...]
    cells: dict[str, Row]  # by device heading

    @property
    def row(self) -> Row:
        """The row with the most complete model metadata."""
        return min(self.cells.values(), key=lambda row: (row.status == "failed", row.model_hash is None))


class ColumnBuilder:
    """Collects the figure columns for `lines` in `column_data`, and each device's row keys in `shown_keys`."""

    def __init__(self, devices: RowsByDevice, lines: Sequence[TableLine], include_published: bool) -> None:
        self._devices, self._lines = devices, lines
        self._labels = _build_device_labels(devices)
        rows = [line.row for line in lines]
        published_counts = [row.published.flops for row in rows if row.published and include_published]
        self.flops_prefix = formatting.select_count_prefix([row.flops for row in rows] + published_counts)
        self.column_data: list[ColumnData] = []
        self.shown_keys: dict[str, list[str]] = {heading: [] for heading in devices}

    def add_default_columns(self) -> None:
        """Add the paper's columns, and then the comparisons."""
        self._add_count_column("flops")
        accuracy = DEVICE_FIGURES["accuracy"]
        accuracies = [
            set(map(accuracy.format_cell, line.cells.values())) - {formatting.UNKNOWN} for line in self._lines
        ]
        accuracies_differ = any(len(values) > 1 for values in accuracies)
        if any(accuracies) and not accuracies_differ:
            cells = [min(values, default=EMPTY_CELL) for values in accuracies]
            self.column_data.append((Column(accuracy.header, True), cells))
        for heading, rows in self._devices.items():
            keys = ["memory_mb", "ms_per_image", *deployment.select_deployment_keys(rows)]
            keys += ["accuracy"] * accuracies_differ
            clocks = [row.health.clock_mhz for row in rows if row.health.clock_mhz]
            if clocks and max(clocks) > MAX_CLOCK_RATIO * min(clocks):
                keys.append("clock_mhz")
            for key in keys:
                self._add_device_column(heading, key)
        for key, is_needed in (("relative", lambda row: row.relative), ("ms_best", _has_wide_interval)):
            for heading, rows in self._devices.items():
                if any(map(is_needed, rows)):
                    self._add_device_column(heading, key, group_by_figure=len(self._devices) > 1)
        if len(self._devices) == 2:
            column, cells = self._build_time_ratio_column()
            if set(cells) != {EMPTY_CELL}:
                self.column_data.append((column, cells))

    def add_requested_columns(self, keys: Sequence[str]) -> None:
        """Add the figures in `keys`, in order. Without the time column, a Status column carries its marks."""
        for is_per_device, adjacent_keys in groupby(keys, DEVICE_FIGURES.__contains__):
            group_keys = list(adjacent_keys)
            for heading in self._devices if is_per_device else ():
                for key in group_keys:
                    self._add_device_column(heading, key)
            for key in group_keys:
                if key in COUNT_HEADERS:
                    self._add_count_column(key)
                elif key == "time_ratio":
                    self.column_data.append(self._build_time_ratio_column())
        for heading, rows in self._devices.items():
            if "ms_per_image" not in keys and any(format_status(row) != "ok" for row in rows):
                self._insert_status_column(heading)

    def _insert_status_column(self, heading: str) -> None:
        label = self._labels[heading]
        indices = [index for index, (column, _) in enumerate(self.column_data) if column.group == label]
        cells = self._format_cells(heading, format_status, include_failed=True)
        self.column_data.insert(
            max(indices, default=len(self.column_data)) + 1, (Column("Status", False, label), cells)
        )

    def _add_count_column(self, key: str) -> None:
        counts = [getattr(line.row, key) for line in self._lines]
        prefix = self.flops_prefix if key == "flops" else formatting.select_count_prefix(counts)
        cells = [formatting.format_count(count, prefix) for count in counts]
        self.column_data.append((Column(COUNT_HEADERS[key].format(prefix), True), cells))

    def _add_device_column(self, heading: str, key: str, *, group_by_figure: bool = False) -> None:
        (header, format_cell), label = DEVICE_FIGURES[key], self._labels[heading]
        column = Column(label, True, header) if group_by_figure else Column(header, True, label)
        self.column_data.append(
            (column, self._format_cells(heading, format_cell, include_failed=key == "ms_per_image"))
        )
        self.shown_keys[heading].append(key)

    def _format_cells(self, heading: str, format_cell: Callable[[Row], str], *, include_failed: bool) -> list[str]:
        cells = (line.cells.get(heading) for line in self._lines)
        return [format_cell(row) if row and (include_failed or row.status == "ok") else EMPTY_CELL for row in cells]

    def _build_time_ratio_column(self) -> ColumnData:
        devices = self._devices
        if len(devices) != 2:
            raise ResultsError(
                f"time_ratio needs 2 devices, but the rows have {len(devices)}. Select two with --device."
            )
        times = {heading: min(row.ms_per_image or math.inf for row in rows) for heading, rows in devices.items()}
        divisor, dividend = sorted(devices, key=lambda heading: (devices[heading][0].device != "pc", times[heading]))
        cells = [ratios.format_device_ratio(line.cells.get(dividend), line.cells.get(divisor)) for line in self._lines]
        return Column(f"{self._labels[dividend]} / {self._labels[divisor]}", True, "Time ratio"), cells


def _has_wide_interval(row: Row) -> bool:
    return bool(row.ms_best) and (row.ms_high or 0) > WIDE_INTERVAL_RATIO * (row.ms_low or 0)


def _build_device_labels(devices: RowsByDevice) -> dict[str, str]:
    """Return the column heading of each device, which names its runtime if the devices differ in it."""
    runtimes = {heading: {row.runtime for row in rows if row.status == "ok"} for heading, rows in devices.items()}
    is_mixed = len(set().union(*runtimes.values())) > 1
    return {
        heading: f"{heading} ({min(names)})" if is_mixed and len(names) == 1 else heading
        for heading, names in runtimes.items()
    }
