"""Where the memory went, on the device that ran the model."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llmprof_magic.analysis.metrics.cards import LARGEST_CONTEXT_BYTES, device_name, torch_tracks
from llmprof_magic.analysis.metrics.children import children_did_the_work
from llmprof_magic.analysis.metrics.gpu import GpuReadings, GpuTotals
from llmprof_magic.analysis.metrics.series import Series, marked_peak
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.model_info import Cache, Model
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import listed

_ACCELERATORS = ("cuda", "mps", "xpu")


class Breakdown(NamedTuple):
    """The parts of memory at the peak. What is not known is None."""

    device: str
    """"RAM" or "VRAM"."""
    weights_bytes: int | None
    """The weights on every device, and on disk."""
    weights_by_device: dict[str, int]
    offloaded_bytes: int | None
    """The weights that are neither in this memory nor on another card."""
    kv_cache_bytes: int | None
    kv_bytes_per_token: int | None
    other_bytes: int | None
    allocator_slack_bytes: int | None
    """What torch had reserved but not allocated. It is not included in `peak_bytes`."""
    other_processes_bytes: int | None
    unattributed_bytes: int | None
    """Other processes and our CUDA context, where the driver does not tell them apart."""
    peak_bytes: int | None
    limit_bytes: int | None
    name: str = ""
    """Which card it is, or which cards together."""
    by_device: Mapping[str, "Breakdown"] = {}
    """The same for each card that the run used."""
    weights_on_other_cards_bytes: int = 0
    context_bytes: int | None = None
    """With the next two, the parts of `other_bytes`: what our process holds outside torch."""
    held_before_bytes: int | None = None
    activations_bytes: int | None = None
    driver_bytes: int = 0
    """The part of the limit that a GPU's driver keeps."""

    @property
    def resident_weights_bytes(self) -> int:
        elsewhere = (self.offloaded_bytes or 0) + self.weights_on_other_cards_bytes
        return (self.weights_bytes or 0) - elsewhere

    @property
    def available_bytes(self) -> int | None:
        """The limit, less what other processes and the driver hold."""
        others = self.other_processes_bytes or self.unattributed_bytes or 0
        return self.limit_bytes and self.limit_bytes - others - self.driver_bytes


def breakdown(analysis: Analysis, model: Model | None = None) -> Breakdown:
    """Break down RAM, or one card's VRAM. Cards are added up only where a model is split.

    With several cards in use it is `model`'s, or else that of the run's largest model.
    """
    recording = analysis.recording
    weights = recording.weights
    on_device = {place: size for place, size in weights.items() if place.startswith(_ACCELERATORS)}
    if not _is_in_vram(analysis):
        resident = sum(on_device.values()) if on_device else weights.get("cpu", 0)
        sizes = _on_host(analysis, unified=bool(on_device))
        return _split_up(recording, "RAM", resident, _cache_peak(recording, _whole), sizes)
    if recording.failed_allocation and recording.failed_allocation.memory == "RAM":
        cache_bytes = max((cache.host_bytes for cache in _caches(recording)), default=None)
        sizes = _on_host(analysis, unified=False)
        return _split_up(recording, "RAM", weights.get("cpu", 0), cache_bytes, sizes)
    cache_bytes = _cache_peak(recording, lambda cache: cache.peak_bytes - cache.host_bytes)
    counted = [] if analysis.cards.are_idle else analysis.counted_gpus
    sizes = _on_gpus(analysis, counted, analysis.cards.torch_devices)
    whole = _split_up(recording, "VRAM", sum(on_device.values()), cache_bytes, sizes)
    cards: dict[str, GpuReadings | None] = {device_name(each.gpu): each for each in counted}
    if not counted or any(gpu.torch_device for gpu in recording.gpus):
        cards = dict.fromkeys(analysis.cards.torch_devices) | cards  # Some may not be watched.
    if len(cards) == 1:
        return whole._replace(by_device=dict.fromkeys(cards, _own_weights_only(whole)))
    if not cards.keys() >= on_device.keys():
        return whole  # The weights cannot be matched with the watched cards.
    parts = {device: _on_cards(analysis, {device: each}) for device, each in cards.items()}
    chosen = [device for device in _main_devices(recording, model, parts) if device in cards]
    main = _on_cards(analysis, {device: cards[device] for device in chosen}) if chosen else whole
    return main._replace(by_device={key: _own_weights_only(part) for key, part in parts.items()})


def _is_in_vram(analysis: Analysis) -> bool:
    recording, summary = analysis.recording, analysis.summary
    if recording.failed_allocation and recording.failed_allocation.memory == "VRAM":
        return True
    if recording.weights:
        return any(place.startswith("cuda") for place in recording.weights)
    if summary["torch_peak_bytes"] or summary["vram_process_peak_bytes"]:
        return True
    # The model may be in another process, whose memory the driver does not list as ours.
    is_vllm = any(call.engine.name == "vllm" for call in recording.calls)
    is_held = is_vllm and (summary["vram_peak_bytes"] or 0) > LARGEST_CONTEXT_BYTES
    return is_held or bool(recording.calls and analysis.cards.used and analysis.watched_the_engine)


def _main_devices(
    recording: Recording, model: Model | None, parts: Mapping[str, Breakdown]
) -> list[str]:
    """Return the card that matters most, with any others that hold the same model."""
    if model and model.cuda_devices:
        return model.cuda_devices
    main = recording.failed_allocation and recording.failed_allocation.device
    if not main and parts:
        main = max(parts, key=lambda device: _importance(parts[device]))
    models = recording.models_run() or recording.models
    together = (each.cuda_devices for each in models if main in each.cuda_devices)
    return max(together, key=len, default=[main] if main else [])


def _importance(card: Breakdown) -> tuple[int, int]:
    return card.resident_weights_bytes, card.peak_bytes or card.unattributed_bytes or 0


def _on_cards(analysis: Analysis, cards: Mapping[str, GpuReadings | None]) -> Breakdown:
    def size_of(cache: Cache) -> int:
        return round(
            cache.peak_bytes * sum(share for on, share in cache.card_shares if on in cards)
        )

    recording = analysis.recording
    resident = sum(recording.weights.get(device, 0) for device in cards)
    watched = [each for each in cards.values() if each]
    sizes = _on_gpus(analysis, watched if len(watched) == len(cards) else [], list(cards))
    sizes["name"] = sizes["name"] or listed(list(cards))
    return _split_up(recording, "VRAM", resident, _cache_peak(recording, size_of), sizes)


def _own_weights_only(card: Breakdown) -> Breakdown:
    weights = None if card.weights_bytes is None else card.resident_weights_bytes
    return card._replace(
        weights_bytes=weights,
        weights_by_device={},
        offloaded_bytes=None,
        weights_on_other_cards_bytes=0,
        kv_bytes_per_token=None,
    )


def _split_up(
    recording: Recording, device: str, resident: int, cache_bytes: int | None, sizes: dict[str, Any]
) -> Breakdown:
    """Divide the peak in `sizes` among the weights that are resident, the cache and the rest."""
    weights = recording.weights
    largest = max(_caches(recording), key=lambda cache: cache.peak_bytes, default=None)
    per_token = largest and largest.token_bytes + sum(size for _, size in largest.windows)
    if largest and largest.unexplained:
        per_token = largest.quantised_token_bytes
    on_cards = sum(size for place, size in weights.items() if place.startswith("cuda"))
    on_other_cards = on_cards - resident if device == "VRAM" else 0
    other = sizes["peak_bytes"] and sizes["peak_bytes"] - resident - (cache_bytes or 0)
    # Below zero, some weights were mapped from their file and never read.
    other = other if other is not None and other >= 0 else None
    increase, new_weights = sizes.pop("increase_bytes"), sizes.pop("new_weights_bytes")
    # Older files lack a part. And if it grew by less than its new weights, something was freed.
    is_known = recording.kept and (increase or 0) >= 0.95 * min(new_weights, resident)
    if other is not None and increase is not None and is_known:
        rest = max(other - (sizes["context_bytes"] or 0), 0)
        activations = min(max(increase - min(new_weights, resident) - (cache_bytes or 0), 0), rest)
        sizes |= {"activations_bytes": activations, "held_before_bytes": rest - activations}
        sizes["context_bytes"] = sizes["context_bytes"] and other - rest
    else:
        sizes["context_bytes"] = None
    return Breakdown(
        device=device,
        weights_bytes=sum(weights.values()) if weights else None,
        weights_by_device=dict(weights),
        offloaded_bytes=sum(weights.values()) - resident - on_other_cards if weights else None,
        weights_on_other_cards_bytes=on_other_cards,
        kv_cache_bytes=cache_bytes,
        kv_bytes_per_token=per_token or None,
        other_bytes=other,
        **sizes,
    )


def _caches(recording: Recording) -> Iterator[Cache]:
    yield from (call.cache for call in recording.calls if call.cache and not call.pid)
    yield from (passes.cache for passes in recording.passes if passes.cache and not passes.pid)


def _whole(cache: Cache) -> int:
    return cache.peak_bytes


def _cache_peak(recording: Recording, size_of: Callable[[Cache], int]) -> int | None:
    """Return the peak size of all caches, assuming that overlapping calls peak at the same time."""
    changes = sorted(
        change
        for call in recording.calls
        if call.cache and not call.pid
        for change in ((call.start_s, size_of(call.cache)), (call.end_s, -size_of(call.cache)))
    )
    levels = itertools.accumulate(size for _, size in changes)
    return max([*levels, *map(size_of, _caches(recording))], default=None)


def _on_host(analysis: Analysis, *, unified: bool) -> dict[str, Any]:
    recording = analysis.recording
    # An accelerator's share of unified memory is not all in the RSS, and cannot be added to it.
    mps = analysis.series("mps_driver_bytes").peak()
    peak: float | None = analysis.summary["ram_peak_bytes"]
    others: float | None = recording.others_ram_bytes
    server = analysis.summary["children_ram_peak_bytes"]
    increase = None if unified else analysis.summary["ram_increase_bytes"]
    if recording.pids and server and not recording.weights:  # The model is in the server.
        increase = None
        others = None if others is None else max(others - server, 0) + (peak or 0)
        peak = server
    elif server and children_did_the_work(recording):
        left = float(analysis.series("children_ram_bytes").values[-1])
        others = None if others is None else round(max(others - left, 0)) + (peak or 0)
        peak, increase = server, None
    if unified and mps and others is not None:  # The system counts it as in use, but not as ours.
        others = max(others - round(analysis.series("mps_driver_bytes").values[-1]), 0)
    return {
        "peak_bytes": (mps and round(mps)) if unified else peak,
        "increase_bytes": increase,
        "new_weights_bytes": max(
            recording.new_weights.get("cpu", 0), recording.mapped_increase_bytes or 0
        ),
        "context_bytes": None,
        "allocator_slack_bytes": None,
        "other_processes_bytes": others,
        "unattributed_bytes": None,
        "limit_bytes": recording.ram_limit_bytes,
    }


def _on_gpus(
    analysis: Analysis, gpus: Sequence[GpuReadings], devices: Sequence[str]
) -> dict[str, Any]:
    """Return the sizes on some cards. `devices` are torch's names for them, if they are known."""
    recording = analysis.recording
    tracks = [name for on, name in torch_tracks(recording).items() if on in devices or not devices]
    start, allocated = (
        recording.counters.in_torch(devices) if tracks or not devices else (None, None)
    )
    if tracks and devices and not analysis.cards.torch_devices:  # Only the tracks tell them apart.
        allocated = round(sum((marked_peak(recording, name) or (0, 0))[1] for name in tracks))
        start = None
    pools = Series.total([analysis.series(f"{name}_reserved_bytes") for name in tracks]).peak()
    reserved = round(pools or allocated or 0)
    totals = GpuTotals(gpus)
    ours, whole = totals.process_vram.peak(), totals.vram.peak()
    # These figures are sampled, so they may miss a peak that torch's own counter caught.
    held = max(round(ours or 0), reserved)
    rest = None if whole is None else max(round(whole) - held, 0)
    capacities = [each.gpu.vram_total_bytes for each in gpus]
    indexes = listed([str(each.gpu.index) for each in gpus]) if gpus else ""
    return {
        "peak_bytes": held - reserved + (allocated or 0) or None,
        "increase_bytes": None if start is None or allocated is None else allocated - start,
        "new_weights_bytes": sum(
            size
            for place, size in recording.new_weights.items()
            if place in devices or (not devices and place.startswith("cuda"))
        ),
        "context_bytes": held - reserved if ours else None,
        "allocator_slack_bytes": None if allocated is None else max(reserved - allocated, 0),
        "other_processes_bytes": rest if ours else None,
        "unattributed_bytes": None if ours else rest,
        "limit_bytes": sum(filter(None, capacities)) if capacities and all(capacities) else None,
        "driver_bytes": sum(each.gpu.vram_reserved_bytes for each in gpus),
        "name": gpus[0].gpu.title if len(gpus) == 1 else indexes and f"GPUs {indexes} together",
    }


def memory_unknowns(analysis: Analysis) -> Iterator[Note]:
    memory = breakdown(analysis)
    if memory.weights_bytes is None:
        message = "No weights were seen in this process, so memory is not split into its parts."
        yield Note("no_weights_bytes", message)
    elif memory.other_bytes is None:
        yield Note(
            "no_other_bytes",
            "Activations are unknown: the weights were not all resident, or the peak is unknown.",
        )
    if memory.kv_cache_bytes is None and memory.weights_bytes is not None:
        yield Note("no_kv_cache_bytes", "The model returned no cache whose size could be measured.")
    elif memory.kv_cache_bytes and memory.kv_bytes_per_token is None:
        message = "The cache has no size per token: its size is fixed, or it grows irregularly."
        yield Note("no_kv_bytes_per_token", message)
    if memory.device == "RAM":
        message = "Allocator slack is known only on CUDA. In RAM it is included in other_bytes."
        yield Note("no_allocator_slack_bytes", message)
