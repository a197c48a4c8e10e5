"""The GPU sensor, which reads the first make of GPU that this machine has."""

from collections import Counter
from collections.abc import Iterator

from llmprof_magic.collect.sensors.base import Reading, Sensor, Unavailable, is_apple_silicon
from llmprof_magic.collect.sensors.gpu.amd import AmdDriver
from llmprof_magic.collect.sensors.gpu.base import Driver
from llmprof_magic.collect.sensors.gpu.nvidia import NvidiaDriver
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.collect.system.processes import process_tree_test
from llmprof_magic.core.clock import Clock
from llmprof_magic.data import responses
from llmprof_magic.data.channels import QUANTITIES
from llmprof_magic.data.recording import Measurements, Missing
from llmprof_magic.errors import OptionError

# Only one is used, since each numbers its devices from 0.
DRIVERS: list[type[Driver]] = [NvidiaDriver, AmdDriver]
_COLUMNS = {"vram": "vram_bytes", "power": "power_w", "util": "util_pct"}


class GpuSensor(Sensor):
    title = "GPU"
    thread = "gpu"
    quantities = tuple(_COLUMNS)
    min_interval_s = 0.05  # Faster polling brings spurious errors and zeros.

    @staticmethod
    def applies() -> bool:
        return not is_apple_silicon()

    def is_quick(self) -> bool:
        return all(kind.is_known_absent() or not kind.is_installed() for kind in DRIVERS)

    def in_helper(self) -> type[Sensor] | None:
        # The helper finds a card by its index, which does not tell one MIG slice from another.
        gpus = self.context.gpus
        return type(self) if gpus and not any(g.uuid.startswith("MIG-") for g in gpus) else None

    def open(self) -> None:
        wanted = self.context.options.gpus
        self._is_ours = process_tree_test({self.context.pid, *self.context.options.pids})
        self._rested_at = 0.0
        self._vram_peaks: dict[str, int] = {}
        problem = Unavailable("no GPU was chosen")
        if wanted == ():
            raise problem
        for kind in DRIVERS:
            if kind.is_installed():
                try:
                    self._driver = kind(wanted)
                    return
                except Unavailable as error:
                    problem = Unavailable(error.missing.reason, error.missing.remedy)
        if wanted:
            raise OptionError(f"Cannot watch GPU {wanted[0]}: {problem}.")
        raise problem

    def read(self) -> Iterator[Reading]:
        # A run's last reading may be requested sooner than the driver can safely be polled.
        if (rest_s := self._rested_at - Clock.monotonic()) > 0:
            Clock.sleep(rest_s)
        self._rested_at = Clock.monotonic() + self.min_interval_s
        for device in self._driver.devices:
            clock, name = Clock.now(), f"gpu{device.index}"
            values = device.read(self._is_ours)
            yield Reading(name, clock, {f"{name}_{key}": value for key, value in values.items()})
        held = sum((Counter(device.vram_by_pid) for device in self._driver.devices), Counter[int]())
        for pid, size in held.items():
            self._vram_peaks[str(pid)] = max(size, self._vram_peaks.get(str(pid), 0))

    def describe(self) -> Measurements:
        devices = self._driver.confirmed_devices()
        self.discarded_tracks = [f"gpu{d.index}" for d in self._driver.devices if d not in devices]
        ended = self.context.stopping.is_set()
        data = self._driver.describe(devices, ended=ended)
        data.vram_peaks = self._vram_peaks
        named = {gpu.index: gpu.torch_device for gpu in self.context.gpus}
        self.context.gpus[:] = data.gpus = [device.describe() for device in devices]
        for gpu in data.gpus:
            gpu.torch_device = torch_cuda.device_with(gpu.uuid) or named.get(gpu.index)
            gpu.responses = responses.load(gpu, data.environment.get("nvidia_driver"))
        for quantity, column in _COLUMNS.items():
            lacking = {d.index: why for d in devices if (why := d.why_missing(column))}
            if len(lacking) == len(devices):
                data.missing[quantity] = Missing(lacking[devices[0].index])
            elif ended:
                for index, why in lacking.items():
                    data.note(
                        "sensor_missing", f"No {QUANTITIES[quantity]} for GPU {index}: {why}."
                    )
        return data

    def close(self) -> None:
        self._driver.close()
