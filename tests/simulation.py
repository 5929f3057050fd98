"""A seeded simulation of a machine with speed drift, a bias per process, and outlier slices."""

import math

import numpy as np

SLICE_SECONDS = 0.025
FORKED = {"start_seconds": 0.06, "round_count": 4}  # the defaults describe spawned workers


class SimulatedMachine:
    """`drift`, `process_deviation` and `noise` are standard deviations of the logarithm of a slice's time."""

    def __init__(
        self,
        seed,
        drift=0.07,
        drift_seconds=2.0,
        process_deviation=0.015,
        noise=0.02,
        outlier_rate=0.03,
        start_seconds=0.12,
        round_count=6,
    ):
        self._start_seconds, self._round_count = start_seconds, round_count
        self._generator = np.random.default_rng(seed)
        self._drift, self._drift_seconds = drift, drift_seconds
        self._process_deviation, self._noise, self._outlier_rate = process_deviation, noise, outlier_rate
        self._log_slowdown = self._generator.normal(0, drift)
        self._round_number = 0
        self.seconds = 0.0

    def run_generation(self, true_seconds, cases):
        """Append one process to each series in `cases`. `true_seconds` holds the true call time of each case."""
        generator, case_count = self._generator, len(true_seconds)
        self._advance_clock(self._start_seconds * case_count)
        biases = generator.normal(0, self._process_deviation, case_count)
        for case in cases:
            case.append({})
        shape = (self._round_count, case_count)
        outlier_factors = np.where(generator.random(shape) < self._outlier_rate, generator.uniform(1.2, 2, shape), 1)
        times = true_seconds * np.exp(biases + generator.normal(0, self._noise, shape)) * outlier_factors
        orders = generator.random(shape).argsort()
        for order, round_times in zip(orders.tolist(), times.tolist(), strict=True):
            self._round_number += 1
            for index in order:
                self._advance_clock(SLICE_SECONDS)
                cases[index][-1][self._round_number] = round_times[index] * math.exp(self._log_slowdown)

    def _advance_clock(self, seconds):
        self.seconds += seconds
        correlation = math.exp(-seconds / self._drift_seconds)
        innovation = self._drift * math.sqrt(1 - correlation**2) * self._generator.standard_normal()
        self._log_slowdown = correlation * self._log_slowdown + innovation
