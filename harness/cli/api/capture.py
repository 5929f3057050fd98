"""The results of the running command, which the API's child process returns to its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reports.rendering.tables import Table
    from reports.results.records import Row
    from reports.views.verdicts import Verdict


@dataclass
class CapturedOutput:
    tables: list["Table"] = field(default_factory=list)
    rows: Sequence["Row"] = ()
    verdicts: Sequence["Verdict"] = ()
    results_path: Path | None = None
    error: Exception | None = None
    error_message: str | None = None


captured = CapturedOutput()
