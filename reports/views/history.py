"""The tables of `bench trend`: latency across saved runs, and latency during a sustained run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from reports.rendering.tables import Column, Table
from reports.results.comparability import HISTORY_KEYS, get_case_key
from reports.results.estimates.derivation import derive_figures
from reports.results.health import get_valid_slices
from reports.results.merge import format_date
from reports.results.records import Results, Row, Slice
from reports.views import formatting
from reports.views.notes import describe_device, get_row_warnings

SUSTAINED_ROW_COUNT = 10  # enough rows to show a board reaching its steady state


@dataclass(frozen=True)
class Trend:
    """One device's cases across runs. A case's model file and runtime version may change between runs."""

    device: str
    steps: list[str]  # commits, oldest first; the date for a run outside a repository
    histories: dict[str, list[tuple[int, Row]]]  # by case name: each row with its index in `steps`


def collect_trends(runs: Sequence[Results]) -> list[Trend]:
    labelled_rows = []
    for run in runs:
        start_time = min((row.date for row in run.rows), default="")[:19].replace("T", " ")
        labelled_rows += [
            (row.commit or start_time, row) for row in derive_figures(run.rows) if row.stopped != "sustained"
        ]
    labelled_rows.sort(key=lambda item: item[1].date)
    headings = formatting.get_device_headings([row for _, row in labelled_rows])
    devices = defaultdict(list)
    for heading, labelled_row in zip(headings, labelled_rows, strict=True):
        devices[heading].append(labelled_row)
    return [_build_trend(device, device_rows) for device, device_rows in devices.items()]


def _build_trend(device: str, labelled_rows: list[tuple[str, Row]]) -> Trend:
    step_indices = {step: index for index, step in enumerate(dict.fromkeys(step for step, _ in labelled_rows))}
    cases = defaultdict(list)
    for step, row in labelled_rows:
        key = get_case_key(row, HISTORY_KEYS)
        cases[key].append((step_indices[step], row))
    names = formatting.build_case_names([history[-1][1] for history in cases.values()])
    histories: dict[str, list[tuple[int, Row]]] = defaultdict(list)
    for name, history in zip(names, cases.values(), strict=True):
        histories[name] = sorted(histories[name] + history, key=lambda item: item[1].date)
    return Trend(device, [_shorten_commit(step) for step in step_indices], dict(histories))


def _shorten_commit(step: str) -> str:
    commit, separator, suffix = step.partition("-")
    return commit[: formatting.HASH_DIGITS] + separator + suffix


def build_trend_table(trend: Trend) -> Table:
    headers = ("Time (ms/image)", "Change", "Memory (MB)")
    columns = [Column("Model"), Column("Commit"), Column("Date"), *(Column(header, True) for header in headers)]
    columns += [Column("New"), Column("Best (ms/image)", True)]
    cells, notes = [], []
    for name, history in trend.histories.items():
        previous_row: Row | None = None
        for step, row in history:
            current_ms = None if row.spoiled or row.status == "failed" else row.ms_per_image
            change = (
                f"{current_ms / previous_row.ms_per_image - 1:+.1%}"
                if current_ms and previous_row and previous_row.ms_per_image
                else "-"
            )
            changes = _describe_changes(previous_row, row) if previous_row and current_ms else ""
            commit = trend.steps[step] if row.commit else "-"
            cells.append(
                [
                    name,
                    commit,
                    format_date(row),
                    formatting.format_latency(row),
                    change,
                    formatting.format_fixed(row.memory_mb),
                    changes,
                    formatting.format_significant(row.ms_best) if row.status == "ok" else "-",
                ]
            )
            notes += [f"{warning} [{name} at {trend.steps[step]}]." for warning in get_row_warnings(row)]
            previous_row = row if current_ms else previous_row
    notes.append(describe_device(trend.device, [row for history in trend.histories.values() for _, row in history]))
    notes.append(
        "Change is relative to the previous clean run and includes machine drift; use `bench check` for a verdict."
    )
    return Table(f"Time over saved runs on {trend.device}", columns, cells, notes, key_column_count=3)


def _describe_changes(previous_row: Row, row: Row) -> str:
    """List the differences between `previous_row` and `row` that may explain a change in latency."""
    changes = {
        "model file": row.model_hash != previous_row.model_hash,
        "settings": row.settings != previous_row.settings,
        formatting.describe_runtime(row): row.runtime_version != previous_row.runtime_version,
        "system": (row.machine and row.machine.os) != (previous_row.machine and previous_row.machine.os),
    }
    return ", ".join(name for name, differs in changes.items() if differs)


@dataclass(frozen=True)
class SustainedRun:
    device: str
    name: str
    row: Row
    slices: list[Slice]

    @property
    def title(self) -> str:
        spoiled = f", SPOILED by {', '.join(self.row.spoiled)}" if self.row.spoiled else ""
        return f"{self.name} on {self.device}, {format_date(self.row)}{spoiled}"

    def compute_mean_ms(self, time_slice: Slice) -> float:
        """Return the mean time per image of `time_slice`. A median would hide the slow calls under sustained load."""
        return 1000 * sum(time_slice.samples) / len(time_slice.samples) / (self.row.batch or 1)


def collect_sustained_runs(rows: Sequence[Row]) -> list[SustainedRun]:
    runs = []
    for device, device_rows in formatting.group_by_device(rows).items():
        sustained_rows = [row for row in device_rows if row.stopped == "sustained" and get_valid_slices(row.processes)]
        names = formatting.build_case_names(sustained_rows)
        runs += [
            SustainedRun(device, name, row, get_valid_slices(row.processes))
            for name, row in zip(names, sustained_rows, strict=True)
        ]
    return runs


def build_sustained_table(run: SustainedRun) -> Table:
    last_index = len(run.slices) - 1
    slice_indices = sorted(
        {round(row_index * last_index / (SUSTAINED_ROW_COUNT - 1)) for row_index in range(SUSTAINED_ROW_COUNT)}
    )
    cells = [
        [
            formatting.format_fixed(time_slice.at),
            formatting.format_significant(run.compute_mean_ms(time_slice)),
            formatting.format_fixed(time_slice.health.temp_c),
            formatting.format_fixed(time_slice.health.clock_mhz, 0),
        ]
        for time_slice in (run.slices[index] for index in slice_indices)
    ]
    columns = [Column(header, True) for header in ("Seconds", "Time (ms/image)", "Temperature (°C)", "Clock (MHz)")]
    return Table(run.title, columns, cells, [*get_row_warnings(run.row), describe_device(run.device, [run.row])])
