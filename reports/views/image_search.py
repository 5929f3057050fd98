"""The result records and tables of `bench search`."""

from reports.rendering.tables import Column, Table
from reports.results.records import Record


class SearchCosts(Record):
    model: str
    trained: bool | None
    device: str
    emulated: bool
    runtime: str
    threads: int
    stage_ms: dict[str, float]  # medians of warm queries
    query_ms: float
    open_ms: float  # one-time cost of loading the features
    memory_mb: float  # growth over a process that has only imported the runtime
    peak_mb: float
    indexed: int
    index_kb: float

    @property
    def device_label(self) -> str:
        return self.device + " (emulated)" * self.emulated

    def build_notes(self) -> list[str]:
        stages = ", ".join(f"{name} {ms:.2f}" for name, ms in self.stage_ms.items())
        return [
            f"A warm query takes {self.query_ms:.2f} ms on {self.device_label} ({stages}); "
            f"opening the index took {self.open_ms:.0f} ms.",
            f"Memory {self.memory_mb:.1f} MB (whole process {self.peak_mb:.0f} MB). "
            f"Index {self.index_kb:,.0f} KB for {self.indexed:,} images.",
            f"{self.model}{' (untrained weights)' * (self.trained is False)}, {self.runtime}, {self.threads} threads.",
        ]


class SearchHit(Record):
    id: int
    name: str
    similarity: float
    predicted: str
    label: str | None
    picture: str  # a PNG or JPEG file, in base64


class SearchResult(Record):
    query: str
    predicted: str
    narrowed: bool
    hits: list[SearchHit]
    costs: SearchCosts

    @property
    def title(self) -> str:
        return f"Most similar to {self.query} (predicted {self.predicted}){', within that class' * self.narrowed}"


class PrecisionResult(Record):
    queries: int
    top: int
    narrowed: bool
    precision: float  # percent
    own: int  # queries that are in the index
    costs: SearchCosts


def build_result_table(result: SearchResult) -> Table:
    columns = [
        Column("Rank", True),
        Column("Id", True),
        Column("Image"),
        Column("Predicted"),
        Column("Similarity", True),
    ]
    rows = [
        [str(rank), str(hit.id), hit.name, hit.predicted, f"{hit.similarity:.4f}"]
        for rank, hit in enumerate(result.hits, 1)
    ]
    empty_notes = [] if result.hits else ["No indexed image has that class; omit --narrow."]
    return Table(result.title, columns, rows, empty_notes + result.costs.build_notes())


def build_precision_table(result: PrecisionResult) -> Table:
    indexed_query_notes = (
        [f"{result.own:,} queries are in the index; their own entries are not counted as hits."] if result.own else []
    )
    return Table(
        f"Image search{', within the predicted class' * result.narrowed}",
        [Column("Queries", True), Column(f"Precision at {result.top}", True)],
        [[f"{result.queries:,}", f"{result.precision:.1f}%"]],
        indexed_query_notes + result.costs.build_notes(),
    )
