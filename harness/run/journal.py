"""A run's results file, which is kept up to date while the run is in progress."""

import importlib.metadata
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import BaseFileLock

from exporters import cache
from harness.errors import UsageError
from harness.run import resume
from harness.run.redaction import redact_text
from reports.results import comparability, store
from reports.results.estimates.derivation import derive_figures
from reports.results.records import Results, Row

RowKey = tuple[int, int]  # the index of the case, and the index of the device

# A planned row is not yet marked as sustained, so the caller compares that.
RESUME_KEYS = (*(key for key in comparability.CASE_KEYS if key != "sustained load"), "device")
MAX_SAVE_FRACTION = 0.02  # of a run's time, for saving checkpoints


def is_same_measurement(earlier: Row, row: Row) -> bool:
    has_same_data = (earlier.model_hash, earlier.accuracy_data) == (row.model_hash, row.accuracy_data)
    return has_same_data and comparability.is_same_case(earlier, row, RESUME_KEYS)


def is_reusable(row: Row) -> bool:
    """Return True if resuming may keep `row`. A spoiled row is measured again, since its fault may be resolved."""
    return row.status == "ok" and not row.spoiled


class Journal:
    """Thread-safe. Create one with `open_journal`."""

    def __init__(self, path: Path, command: Sequence[str], earlier: Results | None, file_lock: BaseFileLock) -> None:
        self.path = path
        self._command = list(map(redact_text, command))
        self._file_lock = file_lock
        self._tool_version = importlib.metadata.version("edge-bench")
        self._earlier_rows = earlier.rows if earlier else []
        self._is_same_command = (
            earlier is not None and bool(command) and resume.is_same_command(earlier.command, command)
        )
        self._rows: dict[RowKey, Row] = {}
        self._lock = threading.RLock()
        self._next_save_time = 0.0
        self._is_closed = False
        self._is_new_file = False

    @property
    def rows(self) -> list[Row]:
        """The rows of this run's cases, in order and without redaction."""
        with self._lock:
            return derive_figures([self._rows[key] for key in sorted(self._rows)])

    def create_file(self) -> None:
        """Write an empty results file, so that an unwritable path is reported before any measurement."""
        self._is_new_file = True
        self._save_file()

    def get_row(self, key: RowKey) -> Row | None:
        return self._rows.get(key)

    def find_earlier_rows(self, row: Row) -> list[Row]:
        """Return the resumed file's rows for the same measurement as `row`."""
        with self._lock:
            return [earlier for earlier in self._earlier_rows if is_same_measurement(earlier, row)]

    def adopt_row(self, key: RowKey, row: Row) -> None:
        """Make an earlier row one of this run's, unchanged."""
        with self._lock:
            self._earlier_rows = [earlier for earlier in self._earlier_rows if earlier is not row]
            self._rows[key] = row

    def adopt_all(self, planned_rows: Mapping[RowKey, Row]) -> bool:
        """Adopt all rows of one device and return True, if the same command finished each of them."""
        devices = {row.device for row in planned_rows.values()}
        earlier_rows = [row for row in self._earlier_rows if row.device in devices and row.model_hash]
        if not self._is_same_command or len(earlier_rows) != len(planned_rows):
            return False
        pairs = list(zip(planned_rows, earlier_rows, strict=True))
        if not all(is_reusable(row) and is_same_measurement(row, planned_rows[key]) for key, row in pairs):
            return False
        for key, row in pairs:
            self.adopt_row(key, row)
        return True

    def put_rows(self, rows: Mapping[RowKey, Row]) -> None:
        """Set these rows. A final row is saved at once, and checkpoints as often as MAX_SAVE_FRACTION allows."""
        with self._lock:
            if self._is_closed or not rows:
                return
            for row in rows.values():
                self._earlier_rows = [earlier for earlier in self._earlier_rows if not _supersedes_row(row, earlier)]
            self._rows |= rows
            if time.monotonic() >= self._next_save_time or not all(row.unfinished for row in rows.values()):
                self._save_file()

    def close(self) -> None:
        """Save the file, and ignore later calls from threads that have not yet stopped."""
        with self._lock:
            self._is_closed = True
            try:
                if self._rows:
                    self._save_file()
                elif self._is_new_file:
                    self.path.unlink(missing_ok=True)
            finally:
                self._file_lock.release()

    def _save_file(self) -> None:
        start_time = time.monotonic()
        rows = list(map(_redact_row, [*self._earlier_rows, *self.rows]))
        store.save_results(Results(tool_version=self._tool_version, command=self._command, rows=rows), self.path)
        self._next_save_time = start_time + (time.monotonic() - start_time) / MAX_SAVE_FRACTION


def open_journal(path: Path, command: Sequence[str], is_resumed: bool = False, force: bool = False) -> Journal:
    """Lock the results file at `path` against other runs. Raises UsageError if it may not be written."""
    file_lock = cache.try_lock_output(path)
    if file_lock is None:
        raise UsageError(f"another run is writing {path}; wait for it, or choose another --out")
    try:
        check_results_path(path, is_resumed or force)
        earlier = store.load_results(path) if is_resumed and path.exists() else None
        journal = Journal(path, command, earlier, file_lock)
        if not path.exists():
            journal.create_file()
        resume.save_private_command(path, command)
    except BaseException:
        file_lock.release()
        raise
    return journal


def check_results_path(path: Path, may_exist: bool) -> None:
    """Raise UsageError unless `path` is unused or, if `may_exist`, is a results file or is empty."""
    if path.is_dir():
        raise UsageError(f"--out names a results file, but {path} is a directory; try --out {path / 'run.json'}")
    if path.exists() and not may_exist:
        raise UsageError(f"{path} exists; choose another --out, continue it with --resume, or replace it with --force")
    if path.exists() and path.stat().st_size and not store.is_results_file(path):
        raise UsageError(f"{path} is not a results file, so it is not replaced; choose another --out, or delete it")


def _supersedes_row(row: Row, earlier: Row) -> bool:
    if not is_same_measurement(earlier, row) or is_reusable(earlier):
        return False
    is_same_load = (row.stopped == "sustained") == (earlier.stopped == "sustained")
    return earlier.status == "failed" or (row.status == "ok" and is_same_load)


def _redact_row(row: Row) -> Row:
    if not (row.message or row.warnings):
        return row
    message = row.message and redact_text(row.message)
    return row.model_copy(update={"message": message, "warnings": list(map(redact_text, row.warnings))})
