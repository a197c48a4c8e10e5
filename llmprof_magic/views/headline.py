"""The few figures that lead a card, a picture or the text."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.recording.metrics import METRICS
from llmprof_magic.recording.model import Recording
from llmprof_magic.recording.units import show

_LONGEST_LABEL = 120

# Each headline figure, and the smaller one under it as (key, wording).
_FIGURES = {
    "wall_s": None,
    "vram_peak_bytes": ("vram_peak_pct", "{} of capacity"),
    "torch_peak_bytes": None,
    "gpu_power_peak_w": ("gpu_power_peak_pct", "{} of limit"),
    "gpu_energy_j": ("gpu_power_mean_w", "mean {}"),
    "gpu_util_mean_pct": None,
    "cpu_s": ("cpu_mean_pct", "{} of one core"),
    "ram_peak_bytes": ("ram_increase_bytes", "+{} in this run"),
    "children_ram_peak_bytes": None,
}


class Tile(NamedTuple):
    title: str
    value: str
    detail: str = ""


def tiles(analysis: Analysis) -> list[Tile]:
    """The measured headline figures of a finished run."""
    summary, found = analysis.summary, []
    for key, detail in _FIGURES.items():
        if summary[key] is not None:
            under = ""
            if detail and summary[detail[0]] is not None:
                under = detail[1].format(show(detail[0], summary[detail[0]]))
            found.append(Tile(METRICS[key].title, show(key, summary[key]), under))
    return found


def live_tiles(recording: Recording, elapsed_s: float) -> Iterator[Tile]:
    """The latest readings of a run in progress."""
    yield Tile("Elapsed", f"{elapsed_s:.1f} s")
    prefixes = [gpu.prefix for gpu in recording.gpus]
    for title, name, owners in (
        ("VRAM", "vram_bytes", prefixes),
        ("GPU power", "power_w", prefixes),
        ("GPU use", "util_pct", prefixes),
        ("CPU", "cpu_pct", [""]),
        ("RAM", "ram_bytes", [""]),
    ):
        values = [v for owner in owners if (v := latest(recording, owner + name)) is not None]
        if values:
            total = sum(values) / (len(values) if name == "util_pct" else 1)
            yield Tile(title, show(name, total))


def latest(recording: Recording, column: str) -> float | None:
    track = recording.track_of(column)
    values = track.series(column, max(len(track) - 3, 0))[1].tolist() if track else []
    return next((value for value in reversed(values) if math.isfinite(value)), None)


def title(recording: Recording) -> str:
    return printable(recording.label, _LONGEST_LABEL)


def outcome(recording: Recording) -> str:
    """Empty for a run that ended well."""
    if recording.status == "error" and recording.error:
        return printable(f"stopped by {recording.error}", _LONGEST_LABEL)
    return "" if recording.status == "ok" else recording.status


def hardware(recording: Recording) -> str:
    names = [gpu.name for gpu in recording.gpus]
    parts = [
        f"{names.count(name)} \N{MULTIPLICATION SIGN} {name}" if names.count(name) > 1 else name
        for name in dict.fromkeys(names)
    ]
    if cores := recording.cpu_limit_cores:
        parts.append(f"{cores:g} CPU core{'' if cores == 1 else 's'}")
    return printable(", ".join(parts), 2 * _LONGEST_LABEL)


def printable(text: str, longest: int) -> str:
    """One line with no control characters, which a terminal would obey and XML refuses."""
    if len(text) > longest:
        text = text[: longest - 1] + "…"
    return "".join(letter if letter.isprintable() else " " for letter in text)
