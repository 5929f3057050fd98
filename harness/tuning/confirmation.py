"""Measures a written tuned directory against the plain model, in new processes and without the search's samples."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from devices.agent.messages import OutputDeviation, PackedTensor
from harness.cases.case import TunedModel
from harness.measurement import memory, output_check
from harness.measurement.comparison import PairedComparison, iter_comparisons
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import JobFactory, ProbedJob
from harness.measurement.scheduler import Scheduler
from harness.measurement.stats import Estimate
from harness.measurement.timing import TimingResult
from harness.tuning import calibration
from reports.results.records import Health

MIN_PAIR_COUNT, MAX_PAIR_COUNT = 5, 12
ALPHA = 0.05
TARGET_RELATIVE_ERROR = 0.05
UNEVEN_BATCH_SIZE = 3  # not a multiple of any tile or pack size


@dataclass(frozen=True)
class Confirmation:
    plain: TimingResult
    tuned: TimingResult
    speedup: Estimate
    deviation: OutputDeviation
    health: Health


@dataclass(frozen=True)
class Confirmer:
    lease: DeviceLease
    scheduler: Scheduler
    factory: JobFactory
    plain_job: ProbedJob
    plain_outputs: Sequence[PackedTensor]
    can_split_batch: bool
    int8_samples: calibration.CalibrationSamples | None

    def confirm_tuning(self, tuning: TunedModel) -> Confirmation:
        """Raises WorkerError if `tuning` fails or changes the outputs."""
        self.lease.update_status("confirming the best candidate")
        job = self.factory.create_job(dataclasses.replace(self.plain_job.case, tuning=tuning))
        probe, outputs = memory.probe_memory(self.lease.session, job)
        tuned_job = job.add_probe(probe)
        comparison = self._compare_times(tuned_job)
        if self.int8_samples:
            deviation = calibration.measure_deviation(
                self.lease, self.factory, self.plain_job, tuned_job, self.int8_samples
            )
        else:
            deviation = OutputDeviation(self._check_outputs(tuned_job, outputs), None)
        assert comparison.old
        speedup = comparison.ratio or Estimate(1.0)
        return Confirmation(comparison.new, comparison.old, speedup, deviation, comparison.aggregate_health())

    def _compare_times(self, tuned_job: ProbedJob) -> PairedComparison:
        """The tuned job takes the role of the old one, so that the ratio is the speed-up."""
        comparisons = iter_comparisons(self.scheduler, tuned_job, self.plain_job, ALPHA)
        while True:
            comparison = next(comparisons)
            ratio = comparison.ratio or Estimate(1.0)
            is_significant = not (ratio.low or 0) <= 1 <= (ratio.high or math.inf)
            is_late = comparison.elapsed_seconds > (self.lease.context.max_seconds or math.inf)
            can_stop = is_late or (is_significant and ratio.error <= TARGET_RELATIVE_ERROR)
            if comparison.pair_count >= (MIN_PAIR_COUNT if can_stop else MAX_PAIR_COUNT):
                return comparison

    def _check_outputs(self, tuned_job: ProbedJob, outputs: Sequence[PackedTensor]) -> float:
        """Return the largest relative error, at the timed batch size and at one that the tiles do not divide."""
        noise_floors = tuned_job.case.model.noise_floors
        error = output_check.check_tuned_outputs(outputs, self.plain_outputs, noise_floors)
        if self.can_split_batch:
            actual, expected = (
                memory.compute_outputs(self.lease.session, job, UNEVEN_BATCH_SIZE)
                for job in (tuned_job, self.plain_job)
            )
            error = max(error, output_check.check_tuned_outputs(actual, expected, noise_floors))
        return error
