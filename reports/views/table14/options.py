"""The presentation options of Table 14: its columns, order, caption, label and notes."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from reports.errors import ResultsError
from reports.results.records import Row
from reports.views import formatting
from reports.views.table14.figures import COUNT_HEADERS, DEVICE_FIGURES

NAME_KEYS = ("model", "width", "dataset", "variant", "batch", "threads", "runtime")
COLUMN_KEYS = (*NAME_KEYS, *COUNT_HEADERS, *DEVICE_FIGURES, "time_ratio")
SORT_KEYS = (*NAME_KEYS, *COUNT_HEADERS, *DEVICE_FIGURES)
DESCENDING_PREFIX = "-"

T = TypeVar("T")


@dataclass(frozen=True)
class TableOptions:
    column_keys: tuple[str, ...] = ()  # empty: the columns follow from the rows
    sort_keys: tuple[str, ...] = ()
    caption: str | None = None
    label: str | None = None
    note_level: str = "short"  # "none", "short" or "full"


def parse_table_options(
    columns: str | None, sort: str | None, caption: str | None, label: str | None, note_level: str | None
) -> TableOptions:
    """Validate the values of the options of `bench report`. None selects an option's default."""
    if label is not None and not re.fullmatch("[A-Za-z0-9:._/+-]+", label):
        raise ResultsError(f"--label {label!r} is not a LaTeX label. Use letters, digits and :._/+-, as in tab:times.")
    return TableOptions(
        _parse_keys("--columns", columns, COLUMN_KEYS),
        _parse_keys("--sort", sort, SORT_KEYS, DESCENDING_PREFIX),
        caption,
        label,
        note_level or TableOptions.note_level,
    )


def _parse_keys(option: str, text: str | None, known_keys: Collection[str], prefix: str = "") -> tuple[str, ...]:
    if text is None:
        return ()
    keys = tuple(dict.fromkeys(key.strip().lower() for key in text.strip(", ").split(",")))
    for key in keys:
        if key.removeprefix(prefix) not in known_keys:
            raise ResultsError(f"{option} has no key {key!r}. Choose from: {', '.join(known_keys)}.")
    return keys


def sort_by_keys(items: Sequence[T], sort_keys: Sequence[str], get_row: Callable[[str, T], Row | None]) -> list[T]:
    """Return `items` in the order of `sort_keys`. Unknown values come last in both directions.

    `get_row` returns the row of an item that holds the value for a key.
    """
    items = list(items)
    for sort_key in reversed(sort_keys):
        key = sort_key.removeprefix(DESCENDING_PREFIX)
        pairs = [(_get_sort_value(key, get_row(key, item)), item) for item in items]
        known_pairs = sorted(
            (pair for pair in pairs if pair[0] is not None), key=lambda pair: pair[0], reverse=key != sort_key
        )
        items = [item for _, item in known_pairs] + [item for value, item in pairs if value is None]
    return items


def _get_sort_value(key: str, row: Row | None) -> Any:
    if row is None or (key in DEVICE_FIGURES and row.status == "failed"):
        return None
    if key == "accuracy":
        return formatting.get_accuracy(row)
    value = getattr(row.health if key == "clock_mhz" else row, key)
    return value.casefold() if isinstance(value, str) else value
