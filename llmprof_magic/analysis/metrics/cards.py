"""Which cards a run used. The live tiles, the totals, findings and memory all go by this rule.

A card was used if the run allocated or worked on it. Memory that an earlier cell left there is no
evidence, and nor is a neighbour's load.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from llmprof_magic.analysis.metrics.children import children_did_the_work, has_childrens_models
from llmprof_magic.data.recording import Gpu, Recording
from llmprof_magic.data.track import Floats
from llmprof_magic.data.units import MIB

LARGEST_CONTEXT_BYTES = 640 * MIB  # An upper bound on a CUDA context with nothing allocated in it.
_DRIVERS_OWN_BYTES = 64 * MIB  # What the driver may take for itself, or for our events.
_BUSY_PCT = 10
# For this long, a reading may still show the work of an earlier cell.
_UTILISATION_LAG_S = 2.0
_POWER_LAG_S = {"instant": 0.3, "averaged": 1.3}
# Shares of the power limit that a card does not reach by merely waking from its deepest sleep.
_WORKING_POWER_SHARE = 0.6
_WORKING_POWER_RISE = 0.35


class Cards(NamedTuple):
    used: list[Gpu]
    """The watched cards that the run is known to have used."""
    counted: list[Gpu]
    """Those that totals cover: the used ones, else those that hold memory of ours, else all."""
    torch_devices: list[str]
    """torch's names for the devices that the run used, watched or not. Empty if that is unknown."""
    are_idle: bool
    """Whether the models ran elsewhere, so that no watched card's readings describe them."""


def holds_ours(recording: Recording, gpu: Gpu) -> bool:
    columns = (f"{gpu.prefix}vram_process_bytes", f"{gpu.prefix}torch_bytes")
    return any(len(recording.readings(column)[1]) for column in columns)


class _Evidence:
    """What the readings say about one card."""

    def __init__(self, recording: Recording, gpu: Gpu) -> None:
        self.gpu = gpu
        self._recording = recording
        self.holds_ours = holds_ours(recording, gpu)
        self.lists_ours = bool(len(self._values("vram_process_bytes")))

    def _values(self, name: str, after_s: float = -math.inf) -> Floats:
        t_s, values = self._recording.readings(self.gpu.prefix + name)
        return values[t_s > after_s]

    def _our_memory_grew(self) -> bool:
        """Return whether our processes took more than a context. Any engine shows this way."""
        t_s, ours = self._recording.readings(self.gpu.prefix + "vram_process_bytes")
        if not len(ours):
            return False
        # A process that the first reading does not list held nothing then.
        before = ours[0] + _DRIVERS_OWN_BYTES if t_s[0] <= 0 else LARGEST_CONTEXT_BYTES
        return bool(ours.max() > before)

    def _has_no_neighbour(self) -> bool:
        whole = self._values("vram_bytes").max(initial=0)
        if self.lists_ours:
            return bool(whole - self._values("vram_process_bytes").max() < _DRIVERS_OWN_BYTES)
        return bool(
            whole - self._values("torch_reserved_bytes").max(initial=0) < LARGEST_CONTEXT_BYTES
        )

    def worked(self) -> bool:
        """Return whether anybody's kernels ran during the run. Power tells that soonest."""
        if self._values("util_pct", _UTILISATION_LAG_S).max(initial=0) >= _BUSY_PCT:
            return True
        watts = self._values("power_w", _POWER_LAG_S[self.gpu.power_reading or "instant"])
        if not (len(watts) and (limit_w := self.gpu.power_limit_w)):
            return False
        risen_w = self._values("power_w").min() + _WORKING_POWER_RISE * limit_w
        return bool(watts.max() > min(risen_w, _WORKING_POWER_SHARE * limit_w))

    def memory_grew(self) -> bool:
        whole = self._values("vram_bytes")
        return bool(len(whole) and whole.max() > whole[0] + _DRIVERS_OWN_BYTES)

    def shows_our_use(self) -> bool:
        is_ours = self.holds_ours and self._has_no_neighbour()
        return self._our_memory_grew() or (is_ours and self.worked())


def cards_of(recording: Recording) -> Cards:
    cards = [_Evidence(recording, gpu) for gpu in recording.gpus]

    def where(test: Callable[[_Evidence], bool]) -> list[Gpu]:
        return [card.gpu for card in cards if test(card)]

    held = where(lambda card: card.holds_ours)
    if not recording.counts_allocations:
        return Cards(held, held or list(recording.gpus), [], are_idle=False)
    tracks = torch_tracks(recording)
    allocated = {
        device
        for device, name in tracks.items()
        if recording.readings(f"{name}_allocations")[1].any()
    }
    if recording.failed_allocation and recording.failed_allocation.device:
        allocated.add(recording.failed_allocation.device)
    # Candidates that take turns see each other's memory and work, so only torch's counts are safe.
    goes_by_readings = not (recording.interleaving and allocated)
    is_listed = any(card.lists_ours for card in cards)
    takes_any_work = _has_another_engine(recording) and not is_listed

    in_children = tuple({uuid for child in recording.processes for uuid in child.cards})

    def is_used(card: _Evidence) -> bool:
        if device_name(card.gpu) in allocated or card.gpu.uuid.endswith(in_children):
            return True
        return goes_by_readings and (card.shows_our_use() or (takes_any_work and card.worked()))

    used = where(is_used)
    are_named = any(gpu.torch_device for gpu in recording.gpus)
    ran_elsewhere = not _has_another_engine(recording) and (
        ran_on_cpu(recording) or (bool(allocated) and are_named)
    )
    # Failing that, the best of the weaker signs decides.
    if not (used or ran_elsewhere):
        if is_listed:
            used = where(lambda card: card.holds_ours and card.worked())
        else:
            used = where(_Evidence.worked) or where(_Evidence.memory_grew)
    if not (used or tracks):  # Another engine holds the memory, and its use cannot be seen.
        used = held
    devices = sorted(allocated | {gpu.torch_device for gpu in used if gpu.torch_device})
    return Cards(
        used,
        counted=used or held or list(recording.gpus),
        torch_devices=devices if all(name.startswith("cuda:") for name in tracks) else [],
        are_idle=ran_elsewhere and not used,
    )


def device_name(gpu: Gpu) -> str:
    """Return torch's name for a card, such as "cuda:0", or else "gpu0" as nvidia-smi counts."""
    return gpu.torch_device or gpu.prefix[:-1]


def torch_tracks(recording: Recording) -> dict[str, str]:
    """Return the names of the allocator's tracks, by the name of their device."""
    devices = {f"{gpu.prefix}torch": device_name(gpu) for gpu in recording.gpus}
    return {
        devices.get(name) or name.removesuffix("_torch").replace("cuda", "cuda:"): name
        for name in recording.tracks
        if name.endswith("_torch")
    }


def _has_another_engine(recording: Recording) -> bool:
    """Return whether a model may have run on this machine's cards outside our view of torch."""
    nearby = (call for call in recording.calls if call.origin != "remote")
    if recording.pids or any(not recording.models[call.model].device for call in nearby):
        return True
    in_children = children_did_the_work(recording) or has_childrens_models(recording)
    return in_children and not ran_on_cpu(recording)


def ran_on_cpu(recording: Recording) -> bool:
    """Return whether the models whose device is known all ran on the CPU."""
    devices = {model.device for model in recording.models_run() if model.device}
    return devices == {"cpu"}
