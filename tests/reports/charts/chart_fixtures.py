"""Synthetic rows and panels for the chart tests. None of these values is a measurement."""

import random

from reports.results.estimates.derivation import PERCENTILE_KEYS
from reports.results.percentiles import compute_percentile
from reports.results.records import Results
from reports.views.history import collect_sustained_runs, collect_trends
from tests.reports.row_fixtures import TABLE14_MODELS, create_board_row, create_row, create_sustained_row

RUNTIME_FACTORS = {"onnxruntime": 1.0, "ncnn": 0.7, "litert": 1.4}


def create_runtime_rows():
    """Return three models on three runtimes of a board, with power and accuracy. The last row is spoiled."""
    rows = []
    for name, *_, flops in TABLE14_MODELS[:3]:
        for runtime, factor in RUNTIME_FACTORS.items():
            ms = factor * (2 + flops / 1e6)
            power = {
                "power_w": 2 + factor,
                "mj_per_image": (2 + factor) * ms,
                "power_source": "test meter, whole board",
            }
            accuracy = {"accuracy": 80 + flops / 1e6, "accuracy_data": "test images"}
            rows.append(
                create_board_row(name, ms, runtime=runtime, provider=None, batch=1, flops=flops, **power, **accuracy)
            )
    rows[-1].spoiled = ["under-voltage"]
    return rows


def add_steady_loop(row, stall_count=20, call_count=1000):
    """Return a copy of `row` with start-up figures and a steady loop in which `stall_count` calls take 10x longer."""
    rng, call_ms = random.Random(0), row.ms_per_image * row.batch
    times = sorted(
        call_ms * rng.lognormvariate(0, 0.03) * (10 if index < stall_count else 1) for index in range(call_count)
    )
    figures = {key: compute_percentile(times, percent) for key, percent in PERCENTILE_KEYS.items()}
    figures |= {"steady_call_ms": times, "steady_call_count": call_count, "load_ms": 12.5, "file_mb": 0.25}
    return row.model_copy(update=figures)


def create_trend():
    runs = [
        Results(
            tool_version="0",
            rows=[
                create_row(name, flops / 1e6 + day / 50, day, commit=f"{day:02}abcdef")
                for name, *_, flops in TABLE14_MODELS[:3]
            ],
        )
        for day in range(1, 21)
    ]
    return collect_trends(runs)[0]


def create_sustained_run_with_power():
    row = create_sustained_row()
    for time_slice in row.processes[0].slices:
        time_slice.health.power_w = 5.5 if time_slice.at < 40 else 4.25
    return collect_sustained_runs([row])[0]
