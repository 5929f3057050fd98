"""The verdict records of `bench check`, and their rendering as a table, Markdown, JSON and JUnit XML."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Literal
from xml.etree import ElementTree

from reports.rendering.tables import Column, Table, make_printable, to_markdown
from reports.results.records import Record

Outcome = Literal["regression", "failed", "inconclusive", "pass", "unchanged", "added", "removed"]
FORMATS = ("table", "md", "json", "junit")
SUFFIXES = {".md": "md", ".json": "json", ".xml": "junit"}


class ModelMeasurement(Record):
    """The measurement of the old or the new model in a comparison."""

    model: str
    runtime: str | None = None  # with its version
    batch: int | None = None
    threads: int | None = None
    flops: int | None = None
    ms_per_image: float | None = None
    memory_mb: float | None = None


class Verdict(Record):
    """The outcome for one model on one device. Changes and thresholds are percentages of the old time per image."""

    model: str
    device: str
    verdict: Outcome
    threshold: float
    change: float | None = None
    change_low: float | None = None
    change_high: float | None = None
    pairs: int = 0  # number of process pairs
    reasons: list[str] = []
    warnings: list[str] = []
    emulated: bool = False
    old: ModelMeasurement | None = None
    new: ModelMeasurement | None = None


def render_verdicts(verdicts: Sequence[Verdict], output_format: str) -> str:
    if output_format == "json":
        return json.dumps([verdict.model_dump() for verdict in verdicts], indent=2) + "\n"
    return _render_junit(verdicts) if output_format == "junit" else to_markdown(build_verdict_table(verdicts))


def build_verdict_table(verdicts: Sequence[Verdict]) -> Table:
    counts = Counter(verdict.verdict for verdict in verdicts)
    headers = ("Change", "Interval", "Threshold", "ms/image", "Memory (MB)", "FLOPs")
    return Table(
        "bench check: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()),
        [Column("Model"), Column("Device"), Column("Verdict"), *(Column(header, numeric=True) for header in headers)],
        [_format_cells(verdict) for verdict in verdicts],
        [
            *(
                f"{verdict.model} on {verdict.device}: {line}"
                for verdict in verdicts
                for line in (*verdict.reasons, *verdict.warnings)
            ),
            *dict.fromkeys(
                f"{verdict.device}: {_describe_settings(verdict)}"
                for verdict in verdicts
                if verdict.new and verdict.new.runtime
            ),
        ],
        key_column_count=2,
    )


def _format_cells(verdict: Verdict) -> list[str]:
    old, new = verdict.old, verdict.new
    return [
        verdict.model,
        verdict.device + " (emulated)" * verdict.emulated,
        "REGRESSION" if verdict.verdict == "regression" else verdict.verdict,
        "-" if verdict.change is None else f"{verdict.change:+.1f}%",
        _format_interval(verdict),
        f"{verdict.threshold:g}%" if verdict.old or verdict.verdict not in ("added", "removed") else "-",
        _format_old_and_new(old, new, "ms_per_image", "#.3g"),
        _format_old_and_new(old, new, "memory_mb", ".1f"),
        f"{(new.flops / old.flops - 1):+.1%}" if old and new and old.flops and new.flops is not None else "unknown",
    ]


def _format_interval(verdict: Verdict) -> str:
    return "-" if verdict.change_low is None else f"{verdict.change_low:+.1f}% to {verdict.change_high:+.1f}%"


def _format_old_and_new(
    old: ModelMeasurement | None, new: ModelMeasurement | None, key: str, format_spec: str = ""
) -> str:
    values = (getattr(measurement, key) for measurement in (old, new) if measurement)
    return (
        " -> ".join(dict.fromkeys(format(value, format_spec).rstrip(".") for value in values if value is not None))
        or "-"
    )


def _describe_settings(verdict: Verdict) -> str:
    runtime, batch, threads = (
        _format_old_and_new(verdict.old, verdict.new, key) for key in ("runtime", "batch", "threads")
    )
    return f"{runtime}, batch {batch}, threads {threads}"


def _render_junit(verdicts: Sequence[Verdict]) -> str:
    """Return `verdicts` as JUnit XML. An inconclusive verdict is an error, since CI servers treat a skip as a pass."""
    tags = {"regression": "failure", "failed": "error", "inconclusive": "error"}
    counts = Counter(tags.get(verdict.verdict) for verdict in verdicts)
    totals = {"tests": str(len(verdicts)), "failures": str(counts["failure"]), "errors": str(counts["error"])}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="edge-bench", skipped="0")
    for verdict in verdicts:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=f"edge-bench.{make_printable(verdict.device)}",
            name=make_printable(verdict.model),
        )
        change = [] if verdict.change is None else [f"{verdict.change:+.1f}% ({_format_interval(verdict)})"]
        summary = make_printable("; ".join([verdict.verdict, *change, *verdict.reasons, *verdict.warnings]))
        if verdict.verdict in tags:
            ElementTree.SubElement(case, tags[verdict.verdict], type=verdict.verdict, message=summary)
        ElementTree.SubElement(case, "system-out").text = summary
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
