"""The histogram of a row's steady-loop call times, with its percentiles. Positions are percentages of its width."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reports.results.estimates.derivation import PERCENTILE_KEYS
from reports.results.percentiles import get_required_count
from reports.results.records import Row
from reports.views import formatting

BIN_COUNT = 50
TICK_POSITIONS = (10, 37, 63, 90)
LABEL_WIDTH = 28  # of a percentile's label, in the narrowest layout
MIN_MS = 1e-6  # the stored resolution; a log axis cannot show 0
RANGE_MARGIN = 1.05  # keeps the range from being empty if all calls took the same time


class HistogramBar(NamedTuple):
    position: float
    height: float  # from 0 to 1: the square root of the count relative to the largest, so that one stall is visible


class AxisMark(NamedTuple):
    position: float
    label: str


class PercentileMark(NamedTuple):
    position: float
    label: str
    is_label_on_left: bool
    level: int  # the label's line of text, from the top


class CallHistogram(NamedTuple):
    name: str
    bars: list[HistogramBar]
    percentiles: list[PercentileMark]
    ticks: list[AxisMark]
    summary: str


def build_call_histograms(rows: Sequence[Row]) -> list[CallHistogram]:
    """Return a histogram for each of one device's `rows` that ran a steady loop."""
    named_rows = zip(rows, formatting.build_case_names(rows), strict=True)
    return [_build_call_histogram(row, name) for row, name in named_rows if row.status == "ok" and row.steady_call_ms]


def _build_call_histogram(row: Row, name: str) -> CallHistogram:
    log_ms = np.log(np.maximum(row.steady_call_ms, MIN_MS))
    low, high = log_ms.min() - math.log(RANGE_MARGIN), log_ms.max() + math.log(RANGE_MARGIN)
    counts, _ = np.histogram(log_ms, BIN_COUNT, (low, high))
    bars = [
        HistogramBar(100 * index / BIN_COUNT, round(math.sqrt(count / counts.max()), 3))
        for index, count in enumerate(counts)
        if count
    ]

    def create_mark(ms: float, label: str) -> AxisMark:
        return AxisMark(round(100 * (math.log(max(ms, MIN_MS)) - low) / (high - low), 2), label)

    call_count = row.steady_call_count or len(row.steady_call_ms)
    summary_parts = [f"SPOILED by {fault}" for fault in row.spoiled]
    summary_parts.append(
        f"{call_count} calls at batch {row.batch}, slowest {formatting.format_significant(max(row.steady_call_ms))} ms"
    )
    percentiles = []
    for key, percent in PERCENTILE_KEYS.items():
        if (ms := getattr(row, key)) is None:
            summary_parts.append(f"p{percent} needs {get_required_count(percent)} calls")
        else:
            percentiles.append(create_mark(ms, f"p{percent} {formatting.format_significant(ms)} ms"))
    tick_labels = [formatting.format_significant(math.exp(low + (high - low) * x / 100)) for x in TICK_POSITIONS]
    ticks = [create_mark(float(label), label) for label in tick_labels]
    return CallHistogram(name, bars, _arrange_labels(percentiles), ticks, "; ".join(summary_parts))


def _arrange_labels(marks: Sequence[AxisMark]) -> list[PercentileMark]:
    """Give each of the ascending `marks` a side and a level, so that its label passes above its neighbours' lines."""
    if all(mark.position <= 100 - LABEL_WIDTH for mark in marks):
        right_count = len(marks)
    elif all(mark.position >= LABEL_WIDTH for mark in marks):
        right_count = 0
    else:
        right_count = sum(mark.position < 50 for mark in marks)
    levels = [*range(right_count), *reversed(range(right_count, len(marks)))]
    return [PercentileMark(*mark, index >= right_count, levels[index]) for index, mark in enumerate(marks)]
