"""Formatting of numbers, device headings and case names, shared by all tables and charts."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from reports.results.comparability import format_settings, get_machine_key
from reports.results.records import PUBLISHED_BATCH, Published, Row

EMPTY_CELL = "-"
UNKNOWN = "unknown"
HASH_DIGITS = 8
MAX_SYMMETRIC_PERCENT = 50  # a wider interval is too asymmetric for ±, which would imply times near or below zero


def format_significant(value: float | None, digits: int = 3) -> str:
    """Format `value` with at least `digits` significant digits and no exponent."""
    if value is None:
        return UNKNOWN
    decimal_places = digits - 1 - int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:.{max(decimal_places, 0)}f}"


def format_fixed(value: float | None, decimal_places: int = 1) -> str:
    return UNKNOWN if value is None else f"{value:.{decimal_places}f}"


def format_thousands(count: int | None) -> str:
    if count is None:
        return UNKNOWN
    return f"{count / 1000:.1f}" if count >= 1000 else f"{count / 1000:g}"


def select_count_prefix(counts: Sequence[int | None]) -> str:
    """Return the SI prefix that suits all `counts`. Table 14's models stay in k."""
    known_counts = [count for count in counts if count]
    if max(known_counts, default=0) < 10**7:
        return "k"
    return "G" if max(known_counts) >= 10**9 and min(known_counts) >= 10**7 else "M"


def format_count(count: int | None, prefix: str) -> str:
    if prefix == "k":
        return format_thousands(count)
    return format_significant(count and count / {"M": 1e6, "G": 1e9}[prefix])


def format_latency(row: Row) -> str:
    """Format the time per image of `row` with its interval or SPOILED. An asterisk refers to a warning."""
    if row.status == "failed":
        return "failed"
    suffix = (
        "SPOILED"
        if row.spoiled
        else format_interval(row.ms_per_image, row.ms_low, row.ms_high) + "*" * bool(row.warnings)
    )
    return f"{format_significant(row.ms_per_image)} {suffix}"


def format_interval(value: float | None, low: float | None, high: float | None) -> str:
    """Format the wider side of the 95% interval, or both bounds if that side exceeds MAX_SYMMETRIC_PERCENT."""
    if not value or low is None or high is None:
        return "±?"
    percent = 100 * max(high - value, value - low) / value
    tenths = math.ceil(round(percent * 10, 6))  # rounded up, so that it always covers the interval
    if tenths > 10 * MAX_SYMMETRIC_PERCENT:
        return f"({format_significant(low)} to {format_significant(high)})"
    return f"±{tenths / 10:.1f}%" if tenths < 100 else f"±{math.ceil(tenths / 10)}%"


def get_accuracy(row: Row) -> float | None:
    """Return `row.accuracy`, or None if the row failed or its weights are untrained and score at chance level."""
    return None if row.trained is False or row.status == "failed" else row.accuracy


def get_comparable_published(row: Row) -> Published | None:
    """Return the paper's figures, without times and memory unless `row.batch` is the paper's batch size."""
    if row.published is None or row.batch == PUBLISHED_BATCH:
        return row.published
    return row.published.model_copy(update={"memory_mb": None, "pi_ms": None, "pc_ms": None})


def is_emulated(row: Row) -> bool:
    return row.machine is not None and row.machine.emulated


def describe_runtime(row: Row) -> str:
    provider = row.provider and row.provider != "CPUExecutionProvider" and f"({row.provider})"
    return " ".join(part for part in (row.runtime, row.runtime_version, provider) if part)


def group_by_device(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Return `rows` grouped by device heading."""
    groups = defaultdict(list)
    for heading, row in zip(get_device_headings(rows), rows, strict=True):
        groups[heading].append(row)
    return dict(groups)


def get_device_headings(rows: Sequence[Row]) -> list[str]:
    """Return the device heading of each of `rows`. Two machines with the same name get different headings."""
    machines: dict[str, list[object]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.date):
        machine = get_machine_key(row)
        if machine and machine not in machines[row.device]:
            machines[row.device].append(machine)
    device_keys = []
    devices: dict[tuple[str, int], list[Row]] = defaultdict(list)
    for row in rows:
        known_machines, machine = machines[row.device], get_machine_key(row)
        device_key = row.device, known_machines.index(machine) + 1 if machine else len(known_machines)
        device_keys.append(device_key)
        devices[device_key].append(row)

    labels = {key: max(group, key=lambda row: row.date).label or key[0] for key, group in devices.items()}
    label_counts = Counter(label for _, label in {(name, label) for (name, _), label in labels.items()})
    headings: dict[tuple[str, int], str] = {}
    for (name, machine_number), group in devices.items():
        label = labels[name, machine_number]
        heading = label if label_counts[label] == 1 or label == name else f"{label} ({name})"
        heading += f" #{machine_number}" if len(machines[name]) > 1 else ""
        heading += " (emulated)" if any(map(is_emulated, group)) else ""
        while heading in headings.values():  # only if a user's label ends in one of these suffixes
            heading += "'"
        headings[name, machine_number] = heading
    return [headings[key] for key in device_keys]


_QUALIFIER_GETTERS: list[Callable[[Row], str | None]] = [
    lambda row: f"batch {row.batch}" if row.batch else None,
    lambda row: f"{row.threads} thread{'s' * (row.threads != 1)}" if row.threads else None,
    lambda row: row.runtime,
    lambda row: describe_runtime(row) if row.runtime_version else None,
    lambda row: row.inputs or None,
    lambda row: row.model_hash and row.model_hash[:HASH_DIGITS],
    format_settings,
]


def has_distinct_values(get_value: Callable[[Row], str | None], rows: Sequence[Row]) -> bool:
    """Return True if `get_value` differs between `rows`. None is ignored for a failed row."""
    return len({value for row in rows if (value := get_value(row)) is not None or row.status == "ok"}) > 1


def build_case_names(rows: Sequence[Row]) -> list[str]:
    """Return a name for each of one device's `rows`: the model name plus the qualifiers that distinguish it."""
    qualifiers: list[list[str]] = [
        [qualifier for qualifier in (row.variant, row.stopped) if qualifier in ("tuned", "int8", "sustained")]
        for row in rows
    ]
    for get_qualifier in _QUALIFIER_GETTERS:
        indices_by_name = defaultdict(list)
        for index, row in enumerate(rows):
            indices_by_name[row.model, *qualifiers[index]].append(index)
        for indices in indices_by_name.values():
            if len(indices) > 1 and has_distinct_values(get_qualifier, [rows[index] for index in indices]):
                for index in indices:
                    qualifiers[index] += filter(None, [get_qualifier(rows[index])])
    return [
        f"{row.model} ({', '.join(row_qualifiers)})" if row_qualifiers else row.model
        for row, row_qualifiers in zip(rows, qualifiers, strict=True)
    ]
