"""Selection of the row that represents a case that was measured more than once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from reports.results.comparability import CASE_KEYS, REQUEST_KEYS, CaseKey, get_case_key, get_machine_key, is_same_case
from reports.results.records import Row


class _MergeEntry(NamedTuple):
    row: Row
    key: CaseKey
    run_index: int

    @property
    def recency(self) -> tuple[str, int]:
        return self.row.date, self.run_index


def merge_runs(runs: Sequence[Sequence[Row]]) -> list[Row]:
    """Return the newest clean row of each case in `runs`, and the unresolved failures.

    A later failed or spoiled run of a case is added to the warnings of its row.
    """
    runs = sorted(runs, key=lambda rows: max((row.date for row in rows), default=""))
    entries = [_MergeEntry(row, get_case_key(row), run_index) for run_index, rows in enumerate(runs) for row in rows]
    cases: dict[CaseKey, list[_MergeEntry]] = defaultdict(list)
    for entry in entries:
        if entry.row.status == "ok":
            cases[entry.key].append(entry)
    successes = [entry for history in cases.values() for entry in _select_best_entries(history)]
    latest = {key: max(history, key=lambda entry: entry.recency) for key, history in cases.items()}
    failures = _select_unresolved_failures(
        [entry for entry in entries if entry.row.status == "failed"], successes, latest
    )

    # The largest run determines the row order, so that measuring one model again does not reorder rows.
    order: dict[tuple[CaseKey, str], int] = {}
    for entry in sorted(entries, key=lambda entry: -len(runs[entry.run_index])):
        order.setdefault((entry.key, entry.row.device), len(order))
    return [entry.row for entry in sorted(successes + failures, key=lambda entry: order[entry.key, entry.row.device])]


def select_latest_rows(rows: Sequence[Row]) -> list[Row]:
    """Merge `rows` like `merge_runs`, except that a later failed or spoiled row replaces a clean one."""
    entries = [_MergeEntry(row, get_case_key(row), 0) for row in rows]
    latest_rows: list[Row] = []
    for row in merge_runs([rows]):
        entry = _MergeEntry(row, get_case_key(row), 0)
        later_rows = [other.row for other in entries if row.status == "ok" and _is_replacement(other, entry)]
        latest = max(later_rows, key=lambda later_row: later_row.date, default=row)
        if not any(
            (get_case_key(other), other.device) == (get_case_key(latest), latest.device) for other in latest_rows
        ):
            latest_rows.append(latest)
    return latest_rows


def _is_replacement(later: _MergeEntry, earlier: _MergeEntry) -> bool:
    if later.row.device != earlier.row.device or later.row.date < earlier.row.date:
        return False
    if later.row.status == "failed":
        return is_same_case(later.row, earlier.row, (*REQUEST_KEYS, "settings"))
    is_same_run = later.row.comparison is not None and later.row.comparison == earlier.row.comparison
    is_same_request = is_same_case(
        later.row, earlier.row, (*REQUEST_KEYS, "settings", "runtime version", "sustained load")
    )
    return later.row.date > earlier.row.date and is_same_request and (later.key == earlier.key or not is_same_run)


def _select_best_entries(history: list[_MergeEntry]) -> list[_MergeEntry]:
    """Return the newest clean entry of `history`; one per inventory name if its run used several for the machine."""
    history = sorted(history, key=lambda entry: entry.recency)
    clean_entries = [entry for entry in history if not entry.row.spoiled] or history
    entries_by_device = {entry.row.device: entry for entry in history if entry.run_index == clean_entries[-1].run_index}
    entries_by_device |= {
        entry.row.device: entry for entry in clean_entries if entry.run_index == clean_entries[-1].run_index
    }
    newest_row = history[-1].row
    rows_with_accuracy = [entry.row for entry in history if entry.row.accuracy is not None]
    selected_entries = []
    for entry in entries_by_device.values():
        row = entry.row.model_copy(update={"warnings": list(entry.row.warnings)})
        if newest_row.spoiled and history[-1].run_index != entry.run_index:
            row.warnings.append(
                f"a later run ({format_date(newest_row)}) was spoiled by {', '.join(newest_row.spoiled)}; "
                f"this row is from {format_date(row)}"
            )
        if row.accuracy is None and rows_with_accuracy:  # accuracy remains valid for the same file on the same machine
            row.accuracy, row.accuracy_data = rows_with_accuracy[-1].accuracy, rows_with_accuracy[-1].accuracy_data
        selected_entries.append(entry._replace(row=row))
    return selected_entries


def _select_unresolved_failures(
    failures: list[_MergeEntry], successes: list[_MergeEntry], latest: dict[CaseKey, _MergeEntry]
) -> list[_MergeEntry]:
    """Return the `failures` that need their own row. A failure after a success is added to that row's warnings."""
    entries = list(successes)
    indices_by_location: dict[tuple[str, object], list[int]] = defaultdict(list)

    def get_locations(entry: _MergeEntry) -> list[tuple[str, object]]:
        return [(entry.row.model, location) for location in (entry.row.device, get_machine_key(entry.row)) if location]

    for index, entry in enumerate(entries):
        for location in get_locations(entry):
            indices_by_location[location].append(index)
    unresolved_failures = []
    warned_indices: set[int] = set()
    for failure in sorted(failures, key=lambda entry: entry.recency, reverse=True):
        candidates = {
            index: entries[index] for location in get_locations(failure) for index in indices_by_location[location]
        }
        related_entries = {
            index: other
            for index, other in candidates.items()
            if other.run_index != failure.run_index or other.row.device == failure.row.device
        }
        if any(
            _supersedes_failure(latest[other.key] if other.row.status == "ok" else other, failure)
            for other in related_entries.values()
        ):
            continue
        earlier_indices = {
            index
            for index, other in related_entries.items()
            if other.row.status == "ok" and other.recency < failure.recency and is_same_case(failure.row, other.row)
        }
        for index in earlier_indices - warned_indices:
            entries[index].row.warnings.append(
                f"a later run ({format_date(failure.row)}) failed: {failure.row.message}"
            )
        warned_indices |= earlier_indices
        if not earlier_indices:
            unresolved_failures.append(failure)
            indices_by_location[get_locations(failure)[0]].append(len(entries))
            entries.append(failure)
    return unresolved_failures


def _supersedes_failure(later: _MergeEntry, failure: _MergeEntry) -> bool:
    if later.recency <= failure.recency:
        return False
    return is_same_case(later.row, failure.row, REQUEST_KEYS if later.run_index != failure.run_index else CASE_KEYS)


def format_date(row: Row) -> str:
    return row.date[:10]
