"""Reads a power source repeatedly in a thread. It runs in the supervisor, or on the controller for a meter there."""

from __future__ import annotations

import queue
import threading
import time

from .messages import AgentError, PowerReading, PowerSourceInfo
from .power_sources import PowerSource, find_power_source


class PowerSampler:
    _source: PowerSource

    def __init__(self) -> None:
        self._stop_event: threading.Event | None = None
        self._readings: queue.SimpleQueue[PowerReading | AgentError] = queue.SimpleQueue()

    def open_power_source(self, command: str | None) -> PowerSourceInfo:
        """Select the source and test it with one reading. Raises AgentError if that fails."""
        self._source = find_power_source(command)
        self._stop_event, start_time = threading.Event(), time.monotonic()
        self._source.read_watts()
        return PowerSourceInfo(self._source.description, time.monotonic() - start_time + self._source.pause_seconds)

    def start_power_sampling(self) -> None:
        self._stop_event, self._readings = threading.Event(), queue.SimpleQueue()
        threading.Thread(target=self._sample_source, args=(self._stop_event, self._readings), daemon=True).start()

    def take_power_readings(self) -> list[PowerReading]:
        """Return the readings completed since the previous call. Raises AgentError if one failed."""
        readings = []
        while not self._readings.empty():
            reading = self._readings.get()
            if isinstance(reading, AgentError):
                raise reading
            readings.append(reading)
        return readings

    def stop_power_sampling(self) -> None:
        if self._stop_event:
            self._stop_event.set()
            self._source.cancel_reading()

    def _sample_source(
        self, stop_event: threading.Event, readings: queue.SimpleQueue[PowerReading | AgentError]
    ) -> None:
        origin = time.monotonic()
        while not stop_event.wait(self._source.pause_seconds):
            start_seconds = time.monotonic() - origin
            try:
                watts = self._source.read_watts()
            except (AgentError, OSError) as error:
                readings.put(AgentError(str(error)))
                return
            readings.put(PowerReading(start_seconds, time.monotonic() - origin, watts))
