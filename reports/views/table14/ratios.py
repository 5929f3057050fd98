"""The ratios of Table 14: the Relative column, the ratio between devices, and the closing lines."""

from collections import defaultdict
from collections.abc import Sequence

from reports.results.estimates.derivation import get_time, is_comparable, select_references
from reports.results.estimates.paired import TimeRatio, estimate_time_ratio
from reports.results.ratio import compute_ratio_interval
from reports.results.records import Row
from reports.views import formatting
from reports.views.notes import RowsByDevice, group_notes


def format_ratio(ratio: TimeRatio, suffix: str = "") -> str:
    value, low, high = map(formatting.format_significant, ratio)
    return f"{value}{suffix} " + ("(no interval)" if ratio.low is None else f"({low} to {high})")


def format_relative(row: Row) -> str:
    if row.relative is None:
        return formatting.EMPTY_CELL
    if row.relative_low == row.relative_high == 1:
        return "1.00"
    interval = formatting.format_interval(row.relative, row.relative_low, row.relative_high)
    return f"{formatting.format_significant(row.relative)} {interval}"


def format_device_ratio(row: Row | None, reference: Row | None) -> str:
    """Format the time of `row` divided by that of `reference`, which ran on another device."""
    if not (row and reference and is_comparable(row) and is_comparable(reference)):
        return formatting.EMPTY_CELL
    ratio = get_time(row) / get_time(reference)
    low, high = compute_ratio_interval(row, reference) or (None, None)
    return f"{formatting.format_significant(ratio)} {formatting.format_interval(ratio, low, high)}"


def build_relative_notes(devices: RowsByDevice, reference_model: str | None) -> list[str]:
    def describe_missing_interval(row: Row) -> list[str]:
        note = "No interval for Relative: not timed side by side with the reference, or in too few processes"
        return [note] if row.relative and row.relative_low is None else []

    return [
        f"Relative is the time divided by that of {reference_model or 'the fastest row'} (1.00) on the same device, "
        "with its paired 95% interval.",
        *group_notes(devices, describe_missing_interval),
    ]


def build_closing_lines(devices: RowsByDevice, reference_model: str | None) -> list[str]:
    """Compare each device's fastest row with its nearest rival, and then name the fastest runtime of each model."""
    model_lines, runtime_lines = [], []
    for heading, device_rows in devices.items():
        rows = sorted(filter(is_comparable, device_rows), key=get_time)
        prefix = f"On {heading}, " if len(devices) > 1 else ""
        names = formatting.build_case_names(rows)
        for name, row, reference in zip(names, rows, select_references(rows, reference_model), strict=True):
            if reference and reference is not row and row.relative:
                ratio = TimeRatio(row.relative, row.relative_low, row.relative_high)
                model_lines.append(prefix + _describe_pair(name, names[rows.index(reference)], ratio))
                break
        runtime_lines += _describe_fastest_runtimes(heading, rows)
    return model_lines + runtime_lines


def _describe_fastest_runtimes(heading: str, sorted_rows: Sequence[Row]) -> list[str]:
    cases: dict[tuple[object, ...], dict[str, Row]] = defaultdict(dict)
    for row in sorted_rows:
        cases[row.model, row.variant, row.inputs, row.batch, row.threads].setdefault(row.runtime, row)
    pairs = [list(rows.values())[:2] for rows in cases.values() if len(rows) > 1]
    names = formatting.build_case_names(
        [best.model_copy(update={"runtime": "", "runtime_version": None}) for best, _ in pairs]
    )
    return [
        f"Fastest runtime for {name} on {heading}: "
        + _describe_pair(second.runtime, best.runtime, estimate_time_ratio(second, best))
        for name, (best, second) in zip(names, pairs, strict=True)
    ]


def _describe_pair(name: str, reference_name: str, ratio: TimeRatio) -> str:
    """Describe `ratio`, the time of `name` divided by that of `reference_name`, with the faster one first."""
    if ratio.value < 1:
        inverse = TimeRatio(1 / ratio.value, ratio.high and 1 / ratio.high, ratio.low and 1 / ratio.low)
        return _describe_pair(reference_name, name, inverse)
    caveat = ", which is not a significant difference" if ratio.low is not None and ratio.low <= 1 else ""
    caveat = caveat if ratio.low is not None else ", which may be noise"
    return f"{reference_name} is {format_ratio(ratio, 'x')} faster than {name}{caveat}."
