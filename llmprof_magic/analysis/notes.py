"""Sentences about how far a run's figures can be trusted, and why some are unknown."""

from __future__ import annotations

from collections.abc import Iterator

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.gpu import CardReadings
from llmprof_magic.analysis.memory import memory_unknowns
from llmprof_magic.analysis.runs import run_caveats
from llmprof_magic.analysis.series import stalls
from llmprof_magic.analysis.token_notes import server_caveats, token_caveats, token_unknowns
from llmprof_magic.recording.counters import SHORTEST_COUNTED_S
from llmprof_magic.recording.metrics import QUANTITIES
from llmprof_magic.recording.model import Recording
from llmprof_magic.recording.units import listed, show

_LARGE_DISAGREEMENT = 0.25


def all_notes(analysis: Analysis) -> list[str]:
    return [*missing_lines(analysis.recording), *caveats(analysis), *_unknowns(analysis)]


def missing_lines(recording: Recording) -> list[str]:
    """One line for each reason why a panel is absent."""
    by_reason: dict[str, list[str]] = {}
    for quantity, title in QUANTITIES.items():
        if missing := recording.missing.get(quantity):
            reason = missing.reason
            if quantity == "cpu_power" and (watts := recording.cpu_watts):
                title = "CPU power sensor"
                reason += f". The dashed line is an estimate, from {watts:g} W at full load"
            elif quantity == "cpu_power":
                reason += "; --cpu-watts W draws an estimate"
            by_reason.setdefault(reason, []).append(title)
    return [f"No {listed(titles, 'or')}: {reason}." for reason, titles in by_reason.items()]


def caveats(analysis: Analysis) -> list[str]:
    """What a reader of the card must know about the figures on it."""
    recording = analysis.recording
    return [
        *recording.notes,
        *run_caveats(analysis),
        *token_caveats(analysis),
        *server_caveats(analysis),
        *_stall_note(recording),
        *_gpu_notes(analysis),
    ]


def _stall_note(recording: Recording) -> Iterator[str]:
    if gaps := stalls(recording):
        start_s, end_s = max(gaps, key=lambda gap: gap[1] - gap[0])
        others = f" (the longest of {len(gaps)} gaps)" if len(gaps) > 1 else ""
        yield (
            f"No samples from {start_s:.2f} to {end_s:.2f} s{others}: a call held the GIL, or the "
            "machine was too busy. CPU time includes that stretch."
        )


def _gpu_notes(analysis: Analysis) -> Iterator[str]:
    cards, wall_s = analysis.gpu.cards, analysis.recording.wall_s
    if len(cards) < len(analysis.cards):
        yield f"GPU totals cover {_names(cards)}, which this run used."
    if averaged := [card for card in cards if card.gpu.power_reading == "averaged"]:
        yield f"The driver may average the power of {_names(averaged)} over 1 s, hiding bursts."
    energies = {card: card.energy(0.0, wall_s) for card in cards}
    if unknown := [c for c, energy in energies.items() if c.power and energy.joules is None]:
        yield f"Energy is unknown: {_names(unknown)} gave too few readings."
    elif integrated := [c for c, energy in energies.items() if energy.method == "integrated"]:
        if wall_s < SHORTEST_COUNTED_S:
            yield "Under a second, GPU energy (integrated from power) and use are rough."
        else:
            yield f"Energy is integrated from power: no usable counter on {_names(integrated)}."
    for card, (counted_j, integrated_j) in energies.items():
        if counted_j and integrated_j and abs(integrated_j / counted_j - 1) > _LARGE_DISAGREEMENT:
            yield (
                f"The energy counter of {_names([card])} gives {show('_j', counted_j)}, which is "
                f"reported; its power readings add up to {show('_j', integrated_j)}."
            )
        share, reasons = card.throttling()
        if reasons:
            yield (
                f"{_names([card])} was throttled ({listed(reasons)}) in "
                f"{show('_pct', share)} of readings."
            )


def _unknowns(analysis: Analysis) -> Iterator[str]:
    """Why figures that the card leaves out are None."""
    summary, cards = analysis.summary, analysis.gpu.cards
    if cards and summary["vram_process_peak_bytes"] is None:
        yield (
            "Process VRAM is unknown: the driver lists no memory for our processes. They used "
            "none, or this is a container, Windows or WSL."
        )
    if any(card.power and not card.gpu.power_limit_w for card in cards):
        yield "The driver reports no power limit."
    if any(card.util for card in cards) and summary["gpu_util_mean_pct"] is None:
        yield "Mean GPU use is unknown: there were too few readings."
    if summary["torch_peak_bytes"] is None:
        yield "torch held no CUDA memory, so it has no peak."
    if summary["children_ram_peak_bytes"] is None:
        yield "No child process's memory was seen."
    if summary["cpu_energy_j"]:
        yield "CPU energy is the whole sockets' and their memory's, other processes included."
    yield from token_unknowns(analysis)
    yield from memory_unknowns(analysis)


def _names(cards: list[CardReadings]) -> str:
    return "GPU " + listed([str(card.gpu.index) for card in cards])
