"""What all samplers do: open sensors, store their readings, and turn their errors into notes."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from llmprof_magic.collect.collector import Collector, Context
from llmprof_magic.collect.sensors import helper
from llmprof_magic.collect.sensors.base import Reading, Sensor, Unavailable
from llmprof_magic.core import faults
from llmprof_magic.data.late_samples import LATE_INTERVALS
from llmprof_magic.data.recording import NOTHING, Event, Measurements, Missing
from llmprof_magic.data.track import Track
from llmprof_magic.errors import OptionError, describe

_SHORTEST_RATE_S = 0.04  # A rate that is read this soon after a gap still covers the gap.


class Sampler(Collector):
    """The sensors of one thread. If one raises, only its own readings are lost."""

    def __init__(self, context: Context, name: str, sensors: list[Sensor]) -> None:
        super().__init__(context)
        self.title = f"The {name} sampler"
        self.data.channels = [channel for sensor in sensors for channel in sensor.channels]
        self._name = name
        self._sensors = sensors
        self._open: list[Sensor] = []
        self._failed: set[Sensor] = set()
        self._descriptions: dict[Sensor, Measurements] = {}
        self._abandoned = False
        self._undecoded: deque[tuple[Sensor, Any]] = deque()
        self._watch: helper.Watch | None = None
        self._rates_after_gap: dict[str, tuple[float, dict[str, float | None]]] = {}

    def prepare(self) -> None:
        """Have the helper process cover for this sampler."""
        covered = [(sensor, kind) for sensor in self._open if (kind := sensor.in_helper())]
        if covered:
            interval_s = min(sensor.interval_s for sensor, _ in covered)
            self._watch = helper.watch(self.context, [kind for _, kind in covered], interval_s)
        if self._watch:
            self._watch.start(self.origin)

    def start(self, origin: float) -> None:
        super().start(origin)
        if self._watch:
            self._watch.start(origin)

    def snapshot(self) -> tuple[Measurements, Measurements]:
        return self._gathered(), NOTHING

    def _gathered(self) -> Measurements:
        if not self._descriptions:
            return self.data
        data = Measurements.combine([self.data, *self._descriptions.values()])
        for sensor in self._sensors:
            for name in sensor.discarded_tracks:
                data.tracks.pop(name, None)
        return data

    def _open_sensors(self) -> None:
        for sensor in self._sensors:
            try:
                sensor.open()
            except OptionError:
                raise
            except Unavailable as error:
                self._mark_missing(sensor, error.missing)
            except Exception as error:
                faults.report(f"The {sensor.title} sensor", error)
                reason = f"the {sensor.title} sensor failed ({describe(error)})"
                self._mark_missing(sensor, Missing(reason))
            else:
                self._open.append(sensor)

    def _read_all(self) -> list[tuple[Sensor, list[Reading]]]:
        return [(sensor, self._read(sensor)) for sensor in self._open]

    def _read(self, sensor: Sensor) -> list[Reading]:
        try:
            return [] if (sample := sensor.sample()) is None else list(sensor.decode(sample))
        except Exception as error:
            self._report(sensor, error)
            return []

    def _take_sample(self, sensor: Sensor) -> None:
        """Keep a sample for `catch_up`, which decodes them in batches.

        A running model leaves the processor's caches cold, so each line run here is expensive.
        """
        try:
            if (sample := sensor.sample()) is not None:
                self._undecoded.append((sensor, sample))
        except Exception as error:
            self._report(sensor, error)

    def catch_up(self, end_s: float = math.inf) -> None:
        # Once the window has closed, only `stop` knows which samples came before its end.
        is_open = self.context.started.is_set() and not self.context.stopping.is_set()
        while self._undecoded and (is_open or end_s < math.inf):
            sensor, sample = self._undecoded.popleft()
            try:
                readings = sensor.decode(sample)
                self._store(sensor, (r for r in readings if r.clock - self.origin < end_s - 1e-6))
            except Exception as error:
                self._report(sensor, error)

    def _store(self, sensor: Sensor, readings: Iterable[Reading], at_s: float = math.nan) -> None:
        """Add readings to their tracks, at their own times or else all at `at_s`."""
        if self._abandoned:
            return
        tracks = self.data.tracks
        for name, clock, values in readings:
            if name not in tracks:
                tracks[name] = Track(sensor.interval_s, (), dict.fromkeys(values, ()))
            track = tracks[name]
            t_s = round(clock - self.origin, 6) if math.isnan(at_s) else at_s
            t_s = max(t_s, track.end_s)  # A sample may have been stored just as the window closed.
            if len(track) and t_s - track.end_s > LATE_INTERVALS * track.interval_s:
                self._rates_after_gap[name] = t_s, self._fill_gap(sensor, name, t_s)
            since_s, rates = self._rates_after_gap.get(name, (-math.inf, {}))
            track.append(t_s, {**values, **rates} if t_s - since_s < _SHORTEST_RATE_S else values)

    def _fill_gap(self, sensor: Sensor, name: str, until_s: float) -> dict[str, float | None]:
        """Add the helper's samples. Return its last rates, as ours are means over the whole gap."""
        track, watch = self.data.tracks[name], self._watch
        start_s = track.end_s
        if not (last := watch and watch.fill(name, track, until_s - track.interval_s / 4)):
            return {}
        if name == "host":
            stall = Event("read by the helper", start_s, until_s - start_s)
            self.data.events.setdefault("stall", []).append(stall)
        return {column: last.values.get(column) for column in sensor.rates}

    def _describe_sensors(self) -> None:
        for sensor in self._open:
            try:
                self._descriptions[sensor] = sensor.describe()
            except Exception as error:
                self._report(sensor, error)

    def _close_sensors(self) -> None:
        sensors, self._open = self._open, []
        for sensor in sensors:
            with faults.guard(f"Closing the {sensor.title} sensor", self.data.note):
                sensor.close()

    def _report(self, sensor: Sensor, error: Exception) -> None:
        if sensor not in self._failed:
            self._failed.add(sensor)
            faults.report(f"The {sensor.title} sensor", error)
            message = f"The {sensor.title} sensor failed, so it has gaps ({describe(error)})."
            self.data.note("fault", message)

    def _mark_missing(self, sensor: Sensor, missing: Missing) -> None:
        self.data.missing.update(dict.fromkeys(sensor.quantities, missing))
        if not sensor.quantities:
            self.data.note("sensor_missing", f"Some figures are missing: {missing.reason}.")

    def _end_watch(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.end()

    def close(self) -> None:
        self._end_watch()
        self._close_sensors()
