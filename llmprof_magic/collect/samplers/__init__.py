"""Samplers: the collectors that read sensors at intervals, one sampler for each thread."""

from llmprof_magic.collect.collector import Collector, Context
from llmprof_magic.collect.samplers.background import BackgroundSampler
from llmprof_magic.collect.samplers.host import HostSampler
from llmprof_magic.collect.sensors import SENSORS
from llmprof_magic.collect.sensors.base import Sensor


def samplers_for(context: Context) -> list[Collector]:
    """Return a sampler for each thread that the sensors of this machine name."""
    groups: dict[str, list[Sensor]] = {}
    for kind in SENSORS:
        if kind.applies() and (sensor := kind(context)).is_wanted():
            groups.setdefault(kind.thread, []).append(sensor)
    return [
        (HostSampler if name == "host" else BackgroundSampler)(context, name, sensors)
        for name, sensors in groups.items()
    ]
