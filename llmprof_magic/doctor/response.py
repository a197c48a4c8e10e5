"""The cost of a driver's calls, and the lag and update interval of its power sensors."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from llmprof_magic.analysis.metrics.gpu import shortest_for
from llmprof_magic.collect.sensors.base import Unavailable
from llmprof_magic.collect.sensors.gpu.nvidia import NvidiaDriver
from llmprof_magic.collect.sensors.gpu.nvidia_device import NvidiaDevice
from llmprof_magic.data import responses
from llmprof_magic.data.recording import Gpu, Response
from llmprof_magic.data.track import Floats
from llmprof_magic.data.units import show
from llmprof_magic.doctor.checks import Check, Skipped
from llmprof_magic.errors import FileError

if TYPE_CHECKING:
    from llmprof_magic.doctor.loads import TorchLoads

_POLL_S = 0.025
_RESTING_S = 1.5  # Lets earlier work leave the sensors' averages.
_IDLE_S = 0.6
_LOADED_S = 3.0
_LEVEL_S = 1.0  # The last part of the load, in which the sensors have settled.
_MIN_STEP_W = 10
_SENSORS = {"power_w": "Power sensor", "energy_j": "Energy counter"}


@contextlib.contextmanager
def _device(gpu: Gpu) -> Iterator[NvidiaDevice]:
    try:
        driver = NvidiaDriver((gpu.index,))
    except Unavailable:
        raise Skipped("only NVIDIA's driver is measured") from None
    with contextlib.closing(driver):
        yield driver.devices[0]


def _in_words(column: str) -> str:
    """Return a column's name without its unit: "sm clock" for `sm_clock_mhz`."""
    return (column.rpartition("_")[0] or column).replace("_", " ")


def call_costs(gpu: Gpu) -> Iterator[Check]:
    with _device(gpu) as device:
        queries = {**device.queries, "processes": device.processes}
        costs_s: dict[str, list[float]] = {name: [] for name in queries}
        for _ in range(5):
            for name, query in queries.items():
                start = time.perf_counter()
                query.read()
                costs_s[name].append(time.perf_counter() - start)
            time.sleep(0.05)
    medians_s = {k: statistics.median(each) for k, each in costs_s.items() if queries[k].worked}
    parts = ", ".join(f"{_in_words(key)} {show('_s', each)}" for key, each in medians_s.items())
    total = show("_s", sum(medians_s.values()))
    yield Check("The driver's calls for a sample", "measured", total, remark=parts)


def step_response(gpu: Gpu, driver: object, loads: TorchLoads) -> Iterator[Check]:
    readings: dict[str, list[tuple[float, float]]] = {name: [] for name in _SENSORS}

    def poll(seconds: float) -> None:
        end = time.perf_counter() + seconds
        while (now := time.perf_counter()) < end:
            for name, found in readings.items():
                if value := device.queries[name].read():
                    found.append((time.perf_counter(), value))
            time.sleep(max(now + _POLL_S - time.perf_counter(), 0))

    with _device(gpu) as device:
        time.sleep(_RESTING_S)
        poll(_IDLE_S)
        start = time.perf_counter()
        with loads.steady():
            poll(_LOADED_S)
    found = {}
    for name, title in _SENSORS.items():
        t_s, values = np.array(readings[name]).reshape(-1, 2).T
        if response := response_of(t_s - start, values, is_total=name == "energy_j"):
            found[name] = response
            ours = f"{show('_s', response.lag_s)} late, every {show('_s', response.step_s)}"
            remark = f"measuring energy needs {show('_s', shortest_for(response))} without a break"
            yield Check(title, "measured", ours, remark=remark)
        else:
            yield Check(title, "skipped", remark=f"the power rose by less than {_MIN_STEP_W} W")
    try:
        responses.save(gpu, driver, found)
    except (OSError, FileError):
        yield Check("Saving the sensors' lag", "skipped", remark="cannot write to the cache folder")


def response_of(t_s: Floats, values: Floats, *, is_total: bool) -> Response | None:
    """Return a sensor's response to a load that began at 0 and lasted to its last reading."""
    if len(t_s) < 10 or (t_s < 0).sum() < 3:
        return None
    # Fit a line to the energy before the load, and one once it has settled. They cross at the lag.
    areas = np.diff(t_s) * (values[1:] + values[:-1]) / 2
    joules = values - values[0] if is_total else np.append(0, areas.cumsum())
    before, settled = t_s < 0, t_s > t_s[-1] - _LEVEL_S
    (idle_w, idle_j), (loaded_w, loaded_j) = (
        np.polyfit(t_s[part], joules[part], 1) for part in (before, settled)
    )
    if loaded_w - idle_w < _MIN_STEP_W:
        return None
    changes_s = t_s[1:][np.diff(values) != 0]
    step_s = np.median(np.diff(changes_s if len(changes_s) > 3 else t_s))
    return Response(max(float((idle_j - loaded_j) / (loaded_w - idle_w)), 0.0), float(step_s))
