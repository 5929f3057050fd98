"""Loops that call a model without interruption, as an application does."""

from __future__ import annotations

import array
import time
from typing import TYPE_CHECKING

from . import system
from .messages import SliceResult

if TYPE_CHECKING:
    from .backends import LoadedModel

MAX_CALL_COUNT = 100_000  # limits the size of the reply


def time_each_call(model: LoadedModel, warmup_seconds: float, timed_seconds: float) -> SliceResult:
    """Return the duration of every call that starts within `timed_seconds`, up to MAX_CALL_COUNT."""
    run, feeds, clock = model.run, model.feeds, time.perf_counter
    samples = array.array("d")
    start_cpu_seconds = time.process_time()
    _warm_up_model(model, warmup_seconds)
    start_fault_count = system.count_major_faults()
    deadline = clock() + timed_seconds
    for _ in range(MAX_CALL_COUNT):
        start = clock()
        run(feeds)
        stop = clock()
        samples.append(stop - start)
        if stop >= deadline:
            break
    fault_count = system.count_major_faults() - start_fault_count
    return SliceResult([round(sample, 9) for sample in samples], fault_count, time.process_time() - start_cpu_seconds)


def time_mean_call(model: LoadedModel, warmup_seconds: float, timed_seconds: float) -> SliceResult:
    """Call the model for at least `timed_seconds`, and return the mean duration of a call as the only sample."""
    start_cpu_seconds = time.process_time()
    _warm_up_model(model, warmup_seconds)
    start_fault_count, start = system.count_major_faults(), time.perf_counter()
    call_count = _call_until(model, start + timed_seconds)
    mean_seconds = (time.perf_counter() - start) / call_count
    fault_count = system.count_major_faults() - start_fault_count
    return SliceResult([mean_seconds], fault_count, time.process_time() - start_cpu_seconds)


def _warm_up_model(model: LoadedModel, seconds: float) -> None:
    """Make at least one call, since the first after a suspension has cold caches and a sleeping thread pool."""
    _call_until(model, time.perf_counter() + seconds)


def _call_until(model: LoadedModel, deadline: float) -> int:
    """Call the model at least once, and return the number of calls."""
    call_count = 0
    while not call_count or time.perf_counter() < deadline:
        model.run(model.feeds)
        call_count += 1
    return call_count
