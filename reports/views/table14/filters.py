"""The row filters of `bench report`."""

from collections.abc import Mapping, Sequence

from reports.errors import ResultsError
from reports.results.records import Row


def filter_rows(rows: Sequence[Row], filters: Mapping[str, str | None]) -> list[Row]:
    """Return the `rows` whose value for each key of `filters` is among its comma-separated names, in any case."""
    for key, names in filters.items():
        if names is None:
            continue
        known_names = dict.fromkeys(getattr(row, key).casefold() for row in rows)
        requested_names = [name.strip().casefold() for name in names.split(",")]
        for name in requested_names:
            if name not in known_names:
                raise ResultsError(f"--{key} {name!r} matches no row. Choose from: {', '.join(known_names)}.")
        rows = [row for row in rows if getattr(row, key).casefold() in requested_names]
    return list(rows)
