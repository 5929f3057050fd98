"""Table notes: the provenance of the measurements, and their warnings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import or_

from reports.results.health import get_throttle_flag_names
from reports.results.merge import format_date
from reports.results.records import Row
from reports.views import formatting
from reports.views.formatting import UNKNOWN

RowsByDevice = Mapping[str, Sequence[Row]]

MIN_COMPLEMENT_FRACTION = 0.75  # from this fraction of the rows, listing the other rows is shorter
EMULATED_WARNING = "EMULATED: its figures say nothing about the real board"
UNCHECKED_WARNING_PREFIX = "outputs unchecked"
_FIDELITY_NOTES = {
    "matches": "the rebuilt network has the paper's count",
    "close": "within 6% of the paper's count, in the paper's unit",
    "assumed": "the paper does not specify all layers",
}
_STOP_REASON_NOTES = {
    "precise": "Timing stopped at the target precision",
    "time limit": "Timing stopped at the time limit",
    "sustained": "Timed under sustained load",
}


def describe_device(heading: str, rows: Sequence[Row], *, brief: bool = False) -> str:
    machine = max(rows, key=lambda row: (row.machine is not None, row.date)).machine
    if machine is None:
        return f"Device {heading}: not reached."
    systems = _join_distinct(row.machine.os for row in rows if row.machine)
    hardware = ", ".join(filter(None, (machine.board, machine.cpu, systems))) or "unknown hardware"
    if brief:
        hardware = machine.board or machine.cpu or hardware
    measured_rows = [row for row in rows if row.status == "ok"] or rows
    dates = " to ".join(sorted({min(map(format_date, rows)), max(map(format_date, rows))}))
    details = [
        *([EMULATED_WARNING] if machine.emulated else []),
        hardware,
        _join_distinct(map(formatting.describe_runtime, measured_rows)),
        f"threads {_join_distinct(row.threads for row in measured_rows) or UNKNOWN}",
        f"batch {_join_distinct(row.batch for row in measured_rows) or UNKNOWN}",
        describe_sensors(measured_rows, brief=brief),
        *([] if brief else [dates]),
    ]
    return f"Device {heading}: {'; '.join(details)}."


def describe_sensors(rows: Sequence[Row], *, brief: bool = False) -> str:
    """Describe the clock, temperature and throttle flags. `brief` keeps only the clock and the flags that are set."""

    def describe_reading(name: str, values: list[float | None], format_values: Callable[[list[float]], str]) -> str:
        known_values = [value for value in values if value is not None]
        if not known_values:
            return f"{name} {UNKNOWN}"
        return f"{name} {format_values(known_values)}" + (
            f" ({UNKNOWN} for some rows)" if len(known_values) < len(values) else ""
        )

    def format_clock(values: list[float]) -> str:
        return " to ".join(f"{value:.0f}" for value in sorted({min(values), max(values)})) + " MHz"

    def format_throttle_flags(values: list[float]) -> str:
        return " + ".join(get_throttle_flag_names(reduce(or_, map(int, values)))) or "none"

    clock = describe_reading("clock", [row.health.clock_mhz for row in rows], format_clock)
    if brief:
        return ", ".join(
            [clock, *get_throttle_flag_names(reduce(or_, (row.health.throttle_bits or 0 for row in rows)))]
        )
    return ", ".join(
        [
            clock,
            describe_reading(
                "temperature",
                [row.health.temp_c for row in rows],
                lambda known_values: f"up to {max(known_values):.0f} °C",
            ),
            describe_reading("throttle flags", [row.health.throttle_bits for row in rows], format_throttle_flags),
        ]
    )


def is_skipped(row: Row) -> bool:
    """Return True if `row` is a runtime that `--runtime all` added but that cannot run the model on the device."""
    return row.status == "failed" and row.optional and not row.unfinished


def get_row_warnings(row: Row) -> list[str]:
    if is_skipped(row):
        return [f"Not run on {row.runtime}: {row.message or 'cause unknown'}"]
    if row.status == "failed":
        return [f"FAILED: {row.message or 'cause unknown'}"]
    spoiled_notes = [f"SPOILED by {', '.join(row.spoiled)}: the time is unreliable"] if row.spoiled else []
    return spoiled_notes + [f"Warning (*): {warning}" for warning in row.warnings]


def _describe_provenance(row: Row) -> list[str]:
    notes = [_STOP_REASON_NOTES[row.stopped]] if row.stopped else []
    if row.fidelity:
        notes.append(f"Fidelity: {row.fidelity} ({_FIDELITY_NOTES.get(row.fidelity, 'rebuilt from the paper')})")
    return notes + _describe_caveats(row)


def _describe_caveats(row: Row) -> list[str]:
    """Return the part of the provenance of `row` that changes what its figures mean."""
    notes = []
    if row.settings.get("per_image"):
        notes.append(f"{row.runtime} runs the batch image by image")
    if row.trained is False:
        notes.append("Untrained weights")
    if formatting.get_accuracy(row) is not None:
        notes.append(f"Top-1 accuracy measured on {row.accuracy_data or 'unknown data'}")
    if row.variant == "int8":
        error = (
            f"{UNKNOWN} (output shapes differ)"
            if row.output_error is None
            else f"{formatting.format_significant(100 * row.output_error, 2)}% of the channel's scale"
        )
        agreement = UNKNOWN if row.top1_agreement is None else f"{row.top1_agreement:.1f}%"
        notes.append(f"int8 against float32: worst-channel output error {error}, top-1 agreement {agreement}")
    return notes


def build_table_notes(devices: RowsByDevice) -> list[str]:
    timed_rows = _select_timed_rows(devices)
    return [
        *_build_warning_notes(devices),
        *(describe_device(heading, rows) for heading, rows in devices.items()),
        f"{_describe_method(timed_rows)}. Memory is the peak RSS growth of a new process, for the whole batch.",
        *group_notes(timed_rows, _describe_provenance),
    ]


def build_short_notes(
    devices: RowsByDevice, published_notes: list[str], deployment_notes: list[str], legend_notes: list[str]
) -> list[str]:
    """Return the notes in order of importance, since a renderer truncates them at the height of the table."""
    timed_rows = _select_timed_rows(devices)

    def describe_caveats(row: Row) -> list[str]:
        is_assumed = row.fidelity == "assumed"
        return _describe_caveats(row) + ["Some layers are assumed"] * is_assumed

    notes = [
        *_build_warning_notes(devices),
        *(describe_device(heading, rows, brief=True) for heading, rows in devices.items()),
        " ".join(published_notes),
        " ".join(group_notes(timed_rows, describe_caveats) + deployment_notes),
        " ".join([f"{_describe_method(timed_rows)}.", *legend_notes]) if timed_rows else "",
    ]
    return list(filter(None, notes))


def summarize_flags(rows: Sequence[Row], *, has_published: bool) -> str:
    """Name each reason to distrust a figure of `rows`. This sentence replaces the notes that are truncated."""
    warnings = [warning for row in rows for warning in row.warnings]
    flags = {
        "FAILED rows": any(row.status == "failed" for row in rows),
        "SPOILED times": any(row.spoiled for row in rows),
        "EMULATED figures": any(map(formatting.is_emulated, rows)),
        "unchecked outputs": any(warning.startswith(UNCHECKED_WARNING_PREFIX) for warning in warnings),
        "warnings (*)": bool(warnings),
        "published figures (not measured)": has_published,
    }
    names = ", ".join(name for name, is_set in flags.items() if is_set)
    return names and f"Includes {names}."


def _select_timed_rows(devices: RowsByDevice) -> RowsByDevice:
    timed_rows = {heading: [row for row in rows if row.status == "ok"] for heading, rows in devices.items()}
    return {heading: rows for heading, rows in timed_rows.items() if rows}


def _build_warning_notes(devices: RowsByDevice) -> list[str]:
    notes = group_notes(devices, get_row_warnings)
    return sorted(notes, key=lambda note: (note.startswith("Not run"), note.startswith("Warning")))


def _describe_method(timed_rows: RowsByDevice) -> str:
    method = f"Times are {_describe_estimator(timed_rows)}; ± covers the 95% interval"
    if any(" to " in formatting.format_latency(row) for rows in timed_rows.values() for row in rows):
        method += ", a wide interval is given by its bounds"
    if any("?" in formatting.format_latency(row) for rows in timed_rows.values() for row in rows):
        method += ", and ±? means too few processes for an interval"
    return method


def _describe_estimator(devices: RowsByDevice) -> str:
    is_sustained = {row.stopped == "sustained" for rows in devices.values() for row in rows}
    estimator = "pseudo-medians over processes, corrected for drift"
    if is_sustained == {True}:
        return "medians of slices"
    return f"{estimator} (under sustained load, medians of slices)" if True in is_sustained else estimator


def group_notes(devices: RowsByDevice, get_notes: Callable[[Row], list[str]]) -> list[str]:
    """Return each distinct note from `get_notes` once, followed by the names of the rows that it applies to."""
    names_by_note: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    all_names = {heading: formatting.build_case_names(rows) for heading, rows in devices.items()}
    for heading, rows in devices.items():
        for row, name in zip(rows, all_names[heading], strict=True):
            for note in dict.fromkeys(get_notes(row)):
                names_by_note[note.rstrip(". ")][heading].append(name)
    return [f"{note} [{_format_row_names(names, all_names)}]." for note, names in names_by_note.items()]


def _format_row_names(names: Mapping[str, list[str]], all_names: Mapping[str, list[str]]) -> str:
    headings = defaultdict(list)
    for heading, device_names in names.items():
        description = ", ".join(device_names)
        if len(device_names) >= MIN_COMPLEMENT_FRACTION * len(all_names[heading]):
            included_names = set(device_names)
            excluded_names = ", ".join(name for name in all_names[heading] if name not in included_names)
            description = f"all rows but {excluded_names}" if excluded_names else "all rows"
        headings[description].append(heading)
    return "; ".join(
        description if len(device_headings) == len(all_names) else f"{description} on {', '.join(device_headings)}"
        for description, device_headings in headings.items()
    )


def _join_distinct(values: Iterable[object]) -> str:
    return ", ".join(str(value) for value in dict.fromkeys(values) if value is not None)
