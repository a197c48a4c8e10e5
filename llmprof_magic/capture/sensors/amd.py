"""AMD GPUs, through the amdsmi package of ROCm 6.3 or later."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from llmprof_magic.capture.family import membership_test
from llmprof_magic.capture.sensors.base import GPU_COLUMNS, Reading, Sensor, Unavailable
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.recording.model import Gpu, Missing, Recording
from llmprof_magic.recording.units import MIB


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("amdsmi") is not None


def has_amdsmi() -> bool:
    return "amdsmi" in sys.modules or _is_installed()


def _number(ask: Callable[[], Any], scale: float = 1) -> float | None:
    """A card without a sensor raises, or answers "N/A"."""
    with contextlib.suppress(Exception):
        if isinstance(value := ask(), int | float):
            return value * scale
    return None


class _Card:
    def __init__(self, smi: Any, index: int, handle: Any) -> None:
        self._smi, self._handle = smi, handle
        self.gpu = Gpu(index, f"AMD GPU {index}", "")
        self.worked: set[str] = set()
        with contextlib.suppress(Exception):
            if (name := self._ask("gpu_asic_info")["market_name"]) not in ("", "N/A"):
                self.gpu.name = name
            self.gpu.uuid = self._ask("gpu_device_uuid")
        total = _number(lambda: self._ask("gpu_vram_usage")["vram_total"], MIB)
        self.gpu.vram_total_bytes = round(total) if total else None
        self.gpu.power_limit_w = (
            _number(lambda: self._ask("power_cap_info")["power_cap"], 1e-6) or None
        )
        self.hip_index = _number(lambda: self._ask("gpu_enumeration_info")["hip_id"])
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
        return sum(p["memory_usage"]["vram_mem"] for p in ours) or None

    def read(self, is_ours: Callable[[int], bool]) -> dict[str, float | None]:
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
        return {self.gpu.prefix + name: value for name, value in values.items()}


class AmdSensor(Sensor):
    """It stands in where NVML found no card, since both count their cards from 0."""

    title = "AMD"
    thread = "gpu"
    min_interval_s = 0.05
    applies = staticmethod(has_amdsmi)

    def open(self) -> None:
        self._cards: list[_Card] = []
        self._is_ours = membership_test(self.context.settings.pids)
        missing, wanted = self.context.recording.missing, self.context.settings.gpus
        if "vram" not in missing or wanted == ():
            return
        try:
            self._cards = self._chosen(self._all_cards(), wanted)
        except Unavailable as error:
            if wanted:
                raise OptionError(f"Cannot watch GPU {wanted[0]}: {error}.") from None
            missing.update(dict.fromkeys(GPU_COLUMNS, error.missing))

    def _all_cards(self) -> list[_Card]:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # It prints when it has no library.
                smi = importlib.import_module("amdsmi")
            smi.amdsmi_init()  # Never shut down: that would also end torch's use of it.
            return [_Card(smi, *card) for card in enumerate(smi.amdsmi_get_processor_handles())]
        except Exception as error:
            reason = f"there is no NVIDIA card, and amdsmi did not start ({describe(error)})"
            raise Unavailable(reason, "Check amd-smi; the package must match your ROCm.") from None

    def _chosen(self, cards: list[_Card], wanted: tuple[int, ...] | None) -> list[_Card]:
        if wanted:
            if absent := set(wanted) - {card.gpu.index for card in cards}:
                raise OptionError(f"There is no GPU {min(absent)}: amd-smi lists {len(cards)}.")
            return [card for card in cards if card.gpu.index in wanted]
        visible = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
        words = [word.strip() for word in (visible or "").split(",") if word.strip()]
        # Where the numbers cannot be matched to cards, all are watched.
        matchable = (
            all(word.isdecimal() for word in words) and "ROCR_VISIBLE_DEVICES" not in os.environ
        )
        if visible is not None and matchable:
            numbers = [None, *map(int, words)] if words else []
            cards = [card for card in cards if card.hip_index in numbers]
        if not cards:
            raise Unavailable("no AMD GPU is visible", "Check amd-smi and HIP_VISIBLE_DEVICES.")
        return cards

    def read(self) -> Iterator[Reading]:
        for card in self._cards:
            yield Reading(f"gpu{card.gpu.index}", time.perf_counter(), card.read(self._is_ours))

    def describe(self, recording: Recording) -> None:
        if self._cards:
            recording.gpus = [card.gpu for card in self._cards]
            for quantity, column in GPU_COLUMNS.items():
                recording.missing.pop(quantity, None)
                if not any(column in card.worked for card in self._cards):
                    recording.missing[quantity] = Missing("not supported on this device")
