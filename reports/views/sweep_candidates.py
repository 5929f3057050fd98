"""The candidate record and table of `bench sweep`."""

import json
from collections.abc import Sequence

from reports.rendering.tables import Column, Table
from reports.results.records import Record

METRIC_HEADERS = {
    "ms_per_image": "ms/image",
    "short_accuracy": "Short training (%)",
    "full_accuracy": "Full training (%)",
}


class SweepCandidate(Record):
    """One candidate model. Its accuracies are measured on the validation set."""

    model: str
    widths: tuple[int, ...]
    flops: int
    params: int
    ms_per_image: float | None = None
    short_accuracy: float | None = None
    full_accuracy: float | None = None


def build_candidate_table(title: str, candidates: Sequence[SweepCandidate]) -> Table:
    metric_keys = [
        key for key in METRIC_HEADERS if any(getattr(candidate, key) is not None for candidate in candidates)
    ]
    rows = [
        [
            candidate.model,
            "/".join(map(str, candidate.widths)),
            f"{candidate.flops / 1000:.1f}",
            f"{candidate.params:,}",
        ]
        + ["-" if getattr(candidate, key) is None else f"{getattr(candidate, key):#.4g}" for key in metric_keys]
        for candidate in candidates
    ]
    headers = ["kFLOPs", "Parameters", *(METRIC_HEADERS[key] for key in metric_keys)]
    return Table(
        title, [Column("Model"), Column("Widths"), *(Column(header, numeric=True) for header in headers)], rows
    )


def to_json(candidates: Sequence[SweepCandidate]) -> str:
    return json.dumps([candidate.model_dump() for candidate in candidates], indent=2) + "\n"
