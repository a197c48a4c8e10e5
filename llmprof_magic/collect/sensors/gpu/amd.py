"""AMD GPUs, through the amdsmi package of ROCm 6.3 or later."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from llmprof_magic.collect.sensors.base import Unavailable
from llmprof_magic.collect.sensors.gpu.base import Driver
from llmprof_magic.core.patches import Patches
from llmprof_magic.data.recording import Gpu, Measurements
from llmprof_magic.data.units import MIB
from llmprof_magic.errors import OptionError, describe


@functools.cache
def _is_on_the_path() -> bool:
    return importlib.util.find_spec("amdsmi") is not None


class _WithoutThisThread:
    """A stream that drops what the thread that made it writes, and passes on all else."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._thread = threading.get_ident()

    def write(self, text: str) -> Any:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _import_quietly() -> Any:
    """amdsmi prints when it finds no library. The cell may be running, and keeps its own output."""
    patches = Patches()
    try:
        if "amdsmi" not in sys.modules:
            patches.set(sys, "stdout", _WithoutThisThread(sys.stdout))
        return importlib.import_module("amdsmi")
    finally:
        patches.undo()


def _number(ask: Callable[[], Any], scale: float = 1) -> float | None:
    """Return a reading, or None where a device without that sensor raises or answers "N/A"."""
    with contextlib.suppress(Exception):
        if isinstance(value := ask(), int | float):
            return value * scale
    return None


class _Device:
    def __init__(self, smi: Any, index: int, handle: Any) -> None:
        self._smi = smi
        self.index = index
        self._handle = handle
        self.gpu = Gpu(index, f"AMD GPU {index}", "")
        self.worked: set[str] = set()
        self.vram_by_pid: dict[int, int] = {}
        with contextlib.suppress(Exception):
            if (name := self._ask("gpu_asic_info")["market_name"]) not in ("", "N/A"):
                self.gpu.name = name
            self.gpu.uuid = self._ask("gpu_device_uuid")
        total = _number(lambda: self._ask("gpu_vram_usage")["vram_total"], MIB)
        self.gpu.vram_total_bytes = round(total) if total else None
        self.gpu.power_limit_w = (
            _number(lambda: self._ask("power_cap_info")["power_cap"], 1e-6) or None
        )
        # Either gives the order in which ROCm numbers the cards. ROCm 6.3 has only the second.
        self.rank = _number(lambda: self._ask("gpu_enumeration_info")["hip_id"])
        if self.rank is None:
            self.rank = _number(lambda: self._ask("gpu_kfd_info")["node_id"])
        self.hip_uuid = ""
        with contextlib.suppress(Exception):
            self.hip_uuid = self._ask("gpu_enumeration_info")["hip_uuid"]
        instant = _number(lambda: self._ask("power_info")["current_socket_power"])
        self.gpu.power_reading = "instant" if instant else "averaged"
        self._power_key = "current_socket_power" if instant else "average_socket_power"

    def _ask(self, what: str, *arguments: Any) -> Any:
        return getattr(self._smi, f"amdsmi_get_{what}")(self._handle, *arguments)

    def _microjoules(self) -> Any:
        count = self._ask("energy_count")
        return count["energy_accumulator"] * count["counter_resolution"]

    def _our_bytes(self, is_ours: Callable[[int], bool]) -> Any:
        ours = [p for p in self._ask("gpu_process_list") if is_ours(p["pid"])]
        sizes = {p["pid"]: int(p["memory_usage"]["vram_mem"]) for p in ours}
        self.vram_by_pid = sizes
        return sum(sizes.values()) or None

    def read(self, is_ours: Callable[[int], bool]) -> dict[str, float | None]:
        values = self._read(is_ours)
        if all(value is None for value in values.values()):  # Another library has shut it down.
            with contextlib.suppress(Exception):
                self._smi.amdsmi_init()
                self._handle = self._smi.amdsmi_get_processor_handles()[self.index]
                return self._read(is_ours)
        return values

    def _read(self, is_ours: Callable[[int], bool]) -> dict[str, float | None]:
        smi = self._smi
        hotspot = (smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT)
        values = {
            "vram_bytes": _number(lambda: self._ask("gpu_vram_usage")["vram_used"], MIB),
            "vram_process_bytes": _number(lambda: self._our_bytes(is_ours)),
            "power_w": _number(lambda: self._ask("power_info")[self._power_key]) or None,
            "energy_j": _number(self._microjoules, 1e-6) or None,
            "util_pct": _number(lambda: self._ask("gpu_activity")["gfx_activity"]),
            "temperature_c": _number(lambda: self._ask("temp_metric", *hotspot)),
            "sm_clock_mhz": _number(lambda: self._ask("clock_info", smi.AmdSmiClkType.GFX)["clk"]),
        }
        self.worked |= {name for name, value in values.items() if value is not None}
        return values

    def why_missing(self, column: str) -> str | None:
        return None if column in self.worked else "not supported on this device"

    def describe(self) -> Gpu:
        return self.gpu


class AmdDriver(Driver):
    """amdsmi. It is never shut down, as that would also end torch's use of it."""

    def __init__(self, wanted: tuple[int, ...] | None) -> None:
        try:
            smi = _import_quietly()
            smi.amdsmi_init()
            found = [_Device(smi, *each) for each in enumerate(smi.amdsmi_get_processor_handles())]
        except Exception as error:
            reason = f"there is no NVIDIA card, and amdsmi did not start ({describe(error)})"
            raise Unavailable(reason, "Check amd-smi; the package must match your ROCm.") from None
        if absent := set(wanted or ()) - {device.index for device in found}:
            raise OptionError(f"There is no GPU {min(absent)}: amd-smi lists {len(found)}.")
        chosen = [found[index] for index in wanted] if wanted else _visible(found)
        self.devices = found if chosen is None else chosen
        self._certain = chosen is not None
        if not self.devices:
            raise Unavailable("no AMD GPU is visible", "Check amd-smi and HIP_VISIBLE_DEVICES.")

    def describe(self, devices: Sequence[Any], *, ended: bool) -> Measurements:
        data = Measurements()
        if not self._certain:
            message = "All GPUs were watched, as ROCm does not say which are visible. Use `--gpu`."
            data.note("gpus_ambiguous", message)
        return data

    @staticmethod
    def is_installed() -> bool:
        return "amdsmi" in sys.modules or _is_on_the_path()


def _visible(devices: list[_Device]) -> list[_Device] | None:
    """Return the devices that HIP sees, or None where its numbers cannot be matched to them."""
    hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    ranks = {device.rank for device in devices} - {None}
    ranked = len(ranks) == len(devices) or len(devices) < 2
    left = sorted(devices, key=lambda device: device.rank or 0)
    # HIP's indexes count only the devices that ROCR_VISIBLE_DEVICES leaves.
    for setting in (os.environ.get("ROCR_VISIBLE_DEVICES"), hip):
        if setting is None:
            continue
        chosen = []
        for word in (word.strip() for word in setting.split(",")):
            named = [device for device in left if word and device.hip_uuid.startswith(word)]
            if (word.isdecimal() and not ranked) or (word.startswith("GPU-") and not named):
                return None
            if not (named := left[int(word) :][:1] if word.isdecimal() else named[:1]):
                break  # It stops at the first entry that it cannot use.
            chosen += named
        left = chosen
    return [device for device in devices if device in left]
