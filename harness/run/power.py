"""`--power`: a device's idle power, and its power while it calls a model without interruption."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from devices.agent import protocol
from devices.agent.messages import AgentError, PowerReading
from devices.agent.power_sampler import PowerSampler
from devices.client.session import Session
from devices.errors import WorkerError
from harness.measurement.device_pool import DeviceLease
from harness.measurement.jobs import ProbedJob
from harness.run import steady
from reports.results.records import Row

SETTLING_SECONDS = 3.0  # readings are ignored for this long after the load changes, since meters lag
IDLE_SETTLING_SECONDS = 6.0  # Raspberry Pi OS keeps the clock at its maximum for 5 s after a load
MIN_WINDOW_SECONDS = 5.0
MIN_READING_COUNT = 4  # extends the window for a slow meter


class PowerMeter:
    """The power source of one device. A failure of the source becomes a warning on the row, which keeps its times."""

    def __init__(self, lease: DeviceLease) -> None:
        """Open the source and measure the idle power. No worker may be running."""
        self._lease, device = lease, lease.session.device
        is_on_controller = device.power_command and device.power_command_on != "device"
        self._sampler: PowerSampler | Session = PowerSampler() if is_on_controller else lease.session
        self._warning: str | None = None
        self._idle_watts: float | None = None
        lease.update_status("measuring the idle power")
        with self._catch_failure(), self._stop_sampling():
            source = self._sampler.open_power_source(device.power_command)
            self._description = source.description
            if device.power_covers:
                self._description = f"{source.description.partition(':')[0]}: {device.power_covers}"
            self._window_seconds = max(MIN_WINDOW_SECONDS, MIN_READING_COUNT * source.period_seconds)
            self._sampler.start_power_sampling()
            time.sleep(IDLE_SETTLING_SECONDS + self._window_seconds)
            self._idle_watts = self._take_window_mean(IDLE_SETTLING_SECONDS)

    def add_power(self, row: Row, job: ProbedJob) -> None:
        """Run `job` under steady load and set the power figures of `row`. Raises WorkerError if the worker fails."""
        watts = None
        if self._idle_watts is not None:
            self._lease.update_status(f"measuring the power of {job.case.model.name}")
            request = protocol.TimeMeanCall(SETTLING_SECONDS, self._window_seconds)
            with self._lease.session.start_worker(job.runtime.location) as worker, self._stop_sampling():
                steady.load_model(worker, job)
                self._sampler.start_power_sampling()
                loop = steady.run_loop(self._lease, job, worker, request, SETTLING_SECONDS + self._window_seconds)
                with self._catch_failure():
                    watts = self._take_window_mean(SETTLING_SECONDS)
        if watts is None:
            row.warnings.append(f"power was not measured: {self._warning}")
            return
        row.power_w, row.idle_power_w, row.power_source = watts, self._idle_watts, self._description
        row.mj_per_image = 1000 * watts * loop.samples[0] / job.case.model.batch
        steady.add_faults(row, loop.faults, "the power")

    @contextlib.contextmanager
    def monitor_power(self) -> Iterator[Callable[[], float | None]]:
        """Yield a function that returns the mean of the readings since its previous call, or None without any."""

        def take_mean_watts() -> float | None:
            with self._catch_failure():
                return compute_mean_watts(self._sampler.take_power_readings())
            return None

        if self._idle_watts is None:
            yield lambda: None
            return
        with self._stop_sampling():
            self._sampler.start_power_sampling()
            yield take_mean_watts

    def _take_window_mean(self, start_seconds: float) -> float:
        readings, end_seconds = self._sampler.take_power_readings(), start_seconds + self._window_seconds
        watts = compute_mean_watts(
            [item for item in readings if start_seconds <= item.start_seconds and item.end_seconds <= end_seconds]
        )
        if watts is None:
            raise AgentError(f"the source completed no reading in {self._window_seconds:.0f} s; check the meter")
        return watts

    @contextlib.contextmanager
    def _stop_sampling(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._sampler.stop_power_sampling()

    @contextlib.contextmanager
    def _catch_failure(self) -> Iterator[None]:
        try:
            yield
        except (AgentError, WorkerError) as error:
            # A command's output may contain credentials, so it is shown but not stored.
            self._warning, _, detail = str(error).partition("\n")
            self._lease.log_message(f"power was not measured: {self._warning}" + (detail and f": {detail}"))


def compute_mean_watts(readings: Sequence[PowerReading]) -> float | None:
    return round(statistics.fmean(reading.watts for reading in readings), 4) if readings else None
