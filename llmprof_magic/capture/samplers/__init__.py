"""The threads that read the sensors."""

from __future__ import annotations

from llmprof_magic.capture.samplers.base import Sampler
from llmprof_magic.capture.samplers.detached import DetachedSampler, DormantSampler
from llmprof_magic.capture.samplers.host import HostSampler
from llmprof_magic.capture.sensors import SENSORS
from llmprof_magic.capture.sensors.base import Context, Sensor


def samplers_for(context: Context) -> tuple[HostSampler, list[Sampler]]:
    """The host's, and one for each other thread that the sensors name."""
    groups: dict[str, list[Sensor]] = {}
    for sensor in (kind(context) for kind in SENSORS if kind.applies()):
        groups.setdefault(sensor.thread, []).append(sensor)
    host = HostSampler("host", groups.pop("host"), context)
    others: list[Sampler] = []
    for name, sensors in groups.items():
        if all(sensor.sleeps for sensor in sensors):
            others.append(dormant := DormantSampler(name, sensors, context))
            host.chores.append(dormant.look)
        else:
            others.append(DetachedSampler(name, sensors, context))
    return host, others
