"""The sampler of the sensors that cannot block, such as those of CPU and RAM."""

import math

from llmprof_magic.collect.samplers.base import Sampler
from llmprof_magic.collect.sensors import helper
from llmprof_magic.data.recording import Measurements


class HostSampler(Sampler):
    """It runs on the session's thread, and has a reading at each end of the window."""

    def open(self) -> None:
        self._ticks = 0
        if self.context.journal:
            helper.start()  # Before the children's time is first read, as its launcher is a child.
        self._open_sensors()
        interval_s = self.context.options.interval
        self._schedule = [(sensor, round(sensor.interval_s / interval_s)) for sensor in self._open]

    def prepare(self) -> None:
        super().prepare()
        for sensor, readings in self._read_all():
            self._store(sensor, readings, at_s=math.nan if self.context.started.is_set() else 0.0)
        self.context.timers.add(self.context.options.interval, self._tick)

    def _tick(self) -> float:
        self._ticks += 1
        if self._watch:
            self._watch.beat()
        for sensor, every in self._schedule:
            if self._ticks % every == 0:
                self._take_sample(sensor)
        return self.context.options.interval

    def stop(self, end_s: float) -> Measurements:
        self.catch_up(end_s)
        for sensor, readings in self._read_all():
            self._store(sensor, readings, at_s=end_s)
        if self.context.journal and (problem := helper.problem()):
            self.data.note(
                "no_helper",
                "No samples can be taken while a call holds the GIL, since the profiler's helper "
                f"process did not start. {problem}",
            )
        self._describe_sensors()
        return self._gathered()
