"""Opens NVML, reads each watched card, and says what could not be read."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from typing import ClassVar

import pynvml

from llmprof_magic.capture.family import membership_test
from llmprof_magic.capture.sensors.amd import has_amdsmi
from llmprof_magic.capture.sensors.base import GPU_COLUMNS, Context, Reading, Sensor, Unavailable
from llmprof_magic.capture.sensors.nvidia.card import Card
from llmprof_magic.capture.sensors.nvidia.query import Query
from llmprof_magic.capture.sensors.nvidia.visible import seen_by_cuda, visible
from llmprof_magic.errors import OptionError
from llmprof_magic.recording.metrics import QUANTITIES
from llmprof_magic.recording.model import Missing, Recording
from llmprof_magic.recording.units import listed

_NO_LIBRARY, _LOOK_AGAIN_S = 12, 10
_START_FAILURES = {
    _NO_LIBRARY: (
        "no NVIDIA library (NVML) on this machine",
        "If it has an NVIDIA GPU, install the driver; start a container with --gpus all.",
    ),
    9: (
        "the NVIDIA driver is not loaded",
        "Check nvidia-smi. On a hosted notebook, choose a GPU runtime.",
    ),
    18: (
        "the NVIDIA driver and its library have different versions",
        "This follows a driver upgrade: reboot the machine.",
    ),
    4: ("no permission to use the NVIDIA driver", "Ask for access to /dev/nvidia*."),
}


class NvidiaSensor(Sensor):
    title = "NVIDIA"
    thread = "gpu"
    quantities = tuple(GPU_COLUMNS)
    # Faster polling brings spurious errors and zeros.
    min_interval_s = 0.05
    rest_s = 0.05
    _no_library_until: ClassVar[float] = 0.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._no_library = pynvml.nvmlLib is None and time.monotonic() < self._no_library_until
        if self._no_library:
            self.thread = "host"  # Nothing can hang, so the cell is spared a thread.

    def open(self) -> None:
        wanted = self.context.settings.gpus
        if wanted == ():
            raise Unavailable("no GPU was chosen")
        self._is_ours = membership_test(self.context.settings.pids)
        try:
            self._start(wanted)
        except Unavailable as error:
            if wanted and not has_amdsmi():
                raise OptionError(f"Cannot watch GPU {wanted[0]}: {error}.") from None
            raise

    def _start(self, wanted: tuple[int, ...] | None) -> None:
        if self._no_library:
            raise Unavailable(*_START_FAILURES[_NO_LIBRARY])
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value == _NO_LIBRARY:
                NvidiaSensor._no_library_until = time.monotonic() + _LOOK_AGAIN_S
            unknown = (f"NVML did not start ({error})", "Check nvidia-smi.")
            raise Unavailable(*_START_FAILURES.get(error.value, unknown)) from None
        try:
            self._cards = self._choose(wanted)
            self._driver = Query(pynvml.nvmlSystemGetDriverVersion).insist()
        except BaseException:
            self.close()
            raise

    def _choose(self, wanted: tuple[int, ...] | None) -> list[Card]:
        cards, self._unreachable = [], []
        for index in range(Query(pynvml.nvmlDeviceGetCount).insist() or 0):
            handle = Query(functools.partial(pynvml.nvmlDeviceGetHandleByIndex, index)).insist()
            if handle is None:
                self._unreachable.append(str(index))
            else:
                cards.append(Card(index, handle))
        if not cards:
            raise Unavailable("the NVIDIA driver offers no GPU", "Check nvidia-smi.")
        if wanted:
            present = [card.index for card in cards]
            if absent := [index for index in wanted if index not in present]:
                indexes = listed([str(index) for index in present])
                raise OptionError(f"There is no GPU {absent[0]}: this machine has GPU {indexes}.")
            cards, self._certain = [card for card in cards if card.index in wanted], True
        else:
            cards, self._certain = visible(cards)
        if not cards:
            raise Unavailable(
                "CUDA_VISIBLE_DEVICES hides every GPU", "Unset it, or choose a card with --gpu."
            )
        for card in cards:
            if not card.is_slice:
                card.use_slice()
        return cards

    def read(self) -> Iterator[Reading]:
        for card in self._cards:
            clock = time.perf_counter()
            values = card.read(self._is_ours)
            name = f"gpu{card.index}"
            yield Reading(name, clock, {f"{name}_{key}": value for key, value in values.items()})

    def describe(self, recording: Recording) -> None:
        ended = self.context.ending.is_set()
        cards = self._cards
        if not self._certain and (confirmed := seen_by_cuda(cards)):
            for card in cards:
                if card not in confirmed:
                    recording.tracks.pop(f"gpu{card.index}", None)
            cards = confirmed
        elif not self._certain and ended:
            recording.note(
                "All GPUs were watched: the cards differ, so the numbers in CUDA_VISIBLE_DEVICES "
                "may not be nvidia-smi's. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use --gpu."
            )
        recording.gpus = [card.describe() for card in cards]
        recording.environment["nvidia_driver"] = self._driver
        for quantity, column in GPU_COLUMNS.items():
            lacking = [card for card in cards if not card.queries[column].worked]
            recording.missing.pop(quantity, None)
            if len(lacking) == len(cards):
                recording.missing[quantity] = Missing(cards[0].queries[column].problem)
            elif ended:
                for card in lacking:
                    problem = card.queries[column].problem
                    recording.note(f"No {QUANTITIES[quantity]} for GPU {card.index}: {problem}.")
        if ended:
            self._write_notes(recording, cards)

    def _write_notes(self, recording: Recording, cards: list[Card]) -> None:
        if self._unreachable:
            recording.note(f"The driver gives no access to GPU {listed(self._unreachable)}.")
        if failures := sum(q.failures for c in cards for q in c.queries.values() if q.worked):
            recording.note(f"{failures} GPU readings failed; they show as gaps.")
        if any(card.is_slice for card in cards):
            recording.note("Under MIG, VRAM is the slice's; power and energy are the whole card's.")

    def close(self) -> None:
        pynvml.nvmlShutdown()
