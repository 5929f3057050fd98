"""Synthetic rows for the tests and benchmarks of reports. None of these values is a measurement."""

import csv
import hashlib
import random

from exporters.zoo.catalog import get_zoo_spec
from reports.results.records import Health, Machine, Process, Published, Results, Row, Slice
from reports.results.store import save_results
from tests.support import get_reference_path

PC = Machine(id="pc-id", cpu="Test CPU", cores=2, bits=64, os="Debian 12", python="3.11.2", memory_mb=8000)
BOARD = Machine(id="board-id", board="Test board", cpu="Cortex-A53", cores=4, bits=64, os="Debian 13")
SPECIAL_CHARACTER_NAMES = [
    "<script>alert(1)</script>",
    "=1+1",
    "a_b&c|d",
    "[bold]x[/bold]",
    "\x1b[31mred",
    r"$\bad{$ 100%#~^",
    "模型 é",
]
TABLE14_MODELS = [
    ("iotnet-3-4-k0.7", "IoTNet-3-4", 0.7, "CIFAR-10", 9360824),
    ("iotnet-3-2-k0.68", "IoTNet-3-2", 0.68, "CIFAR-10", 4241902),
    ("iotnet-3-5-k0.14-svhn", "IoTNet-3-5", 0.14, "SVHN", 499792),
    ("iotnet-3-2-k0.22-gtsrb", "IoTNet-3-2", 0.22, "GTSRB", 531546),
    ("iotnet-3-2-k0.18-gtsrb", "IoTNet-3-2", 0.18, "GTSRB", 301593),
]


def create_row(model="net", ms=1.0, day=1, **overrides):
    fields = {
        "model": model,
        "model_hash": hashlib.sha256(model.encode()).hexdigest(),
        "inputs": "image=3x32x32",
        "macs": 900_000,
        "flops": 1_000_000,
        "params": 5000,
        "device": "pc",
        "machine": PC,
        "runtime_version": "1.32.0",
        "provider": "CPUExecutionProvider",
        "batch": 128,
        "threads": 2,
        "date": f"2027-01-{day:02}T10:00:00+00:00",
        "status": "ok",
        "stopped": "precise",
        "ms_per_image": ms,
        "ms_low": ms * 0.98,
        "ms_high": ms * 1.02,
        "memory_mb": 12.5,
    }
    return Row(**fields | overrides)


def create_board_row(model="net", ms=30.0, **overrides):
    health = Health(temp_c=58.5, clock_mhz=1200, throttle_bits=8)
    return create_row(model, ms, **{"device": "board", "machine": BOARD, "threads": 4, "health": health} | overrides)


def create_failed_row(model="net", day=1, **overrides):
    """Return a row of an unreachable device."""
    fields = {
        "model": model,
        "device": "pc",
        "date": create_row(day=day).date,
        "status": "failed",
        "message": "no route",
    }
    return Row(**fields | overrides)


def add_samples(row, process_count=4, slice_count=10, seed=0):
    """Return a copy of `row` with raw samples distributed around its time."""
    rng = random.Random(seed)
    call_seconds, call_count = row.ms_per_image * row.batch / 1000, rng.randint(1, 25)

    def create_slice(round_number):
        samples = [round(call_seconds * rng.lognormvariate(0, 0.05), 9) for _ in range(call_count)]
        return Slice(
            round=round_number, at=round_number * 0.25, samples=samples, health=Health(swap_mb=0, other_load=0.02)
        )

    process_records = [
        Process(slices=[create_slice(process_index * slice_count + slice_index) for slice_index in range(slice_count)])
        for process_index in range(process_count)
    ]
    return row.model_copy(update={"processes": process_records})


def create_sustained_row(model="net"):
    """Return a sustained row of a board that heats up and lowers its clock after 40 seconds."""
    slices = [
        Slice(
            round=second,
            at=second,
            samples=[3.84 if second < 40 else 4.48],
            health=Health(temp_c=min(45 + second * 0.4, 61), clock_mhz=1400 if second < 40 else 1200),
        )
        for second in range(0, 120, 4)
    ]
    return create_board_row(
        model, 35.0, stopped="sustained", ms_low=None, ms_high=None, processes=[Process(slices=slices)]
    )


def create_table14_rows():
    rows = []
    for row_factory, ms_per_mflop in ((create_board_row, 9.0), (create_row, 0.02)):
        for name, family, width, dataset, flops in TABLE14_MODELS:
            paper = Published(paper="IoTNet", flops=flops + 7000, flops_unit="MAC + BN", memory_mb=392, pi_ms=87.5)
            metadata = {"family": family, "width": width, "dataset": dataset, "published": paper, "trained": False}
            counts = {"flops": flops, "macs": int(flops * 0.9), "fidelity": "matches", "memory_mb": flops / 40_000}
            rows.append(row_factory(name, ms_per_mflop * flops / 1e6, **metadata, **counts))
    return rows


def create_zoo_rows(seed=0):
    """Return a row for each zoo model, with its real cost and a synthetic time that is loosely correlated with it."""
    with get_reference_path("models.csv").open() as file:
        models = list(csv.DictReader(file))
    rng, rows = random.Random(seed), []
    for model in models:
        macs, family = int(model["macs"]), get_zoo_spec(model["model"]).metadata.family
        ms = 0.01 * (macs / 300_000) ** 0.7 * rng.lognormvariate(0, 0.4)
        rows.append(create_row(model["model"], ms, macs=macs, flops=int(macs * 1.1), family=family, peak_gmacs=219))
    return rows


def write_results(path, rows):
    save_results(Results(tool_version="0.1.0", rows=rows), path)
    return path
