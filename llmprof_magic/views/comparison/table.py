"""The columns of a comparison that people read first."""

from __future__ import annotations

from typing import NamedTuple

from llmprof_magic.analysis.contrast import Contrast, Entry
from llmprof_magic.analysis.differences import comparison_notes
from llmprof_magic.analysis.findings import MOST_SHOWN, findings
from llmprof_magic.recording.metrics import METRICS
from llmprof_magic.recording.units import show
from llmprof_magic.views.headline import printable

BEST = "★"
_SHORT_TITLES = {
    "ttft_s": "TTFT",
    "tpot_s": "TPOT",
    "gpu_energy_per_token_j": "Per token",
    "load_s": "Load",
    "load_ram_peak_bytes": "Load RAM",
}


class Cell(NamedTuple):
    text: str
    best: bool = False

    def __str__(self) -> str:
        return f"{BEST} {self.text}" if self.best else self.text


def cells_of(contrast: Contrast) -> list[list[Cell]]:
    """A header, and a line per row. Its number names a row in the charts."""
    pace = ["ttft_s", "tpot_s"] if contrast.has_tokens else ["forward_latency_s", "cpu_s"]
    energy = "gpu_energy_per_token_j" if contrast.has_tokens else "gpu_energy_j"
    if contrast.has_tokens and not contrast.all_have("ttft_s"):
        pace.append("latency_s")
    wanted = [contrast.metric, *pace, contrast.memory_key, energy, "load_s", "load_ram_peak_bytes"]
    entries = contrast.entries
    keys = [k for k in dict.fromkeys(wanted) if any(e.figures[k] is not None for e in entries)]
    # Totals grow with the number of runs, so they have a best only where those are equal.
    alike = len({entry.figures["runs"] for entry in contrast.counted}) == 1
    totals = ("wall_s", "cpu_s", "gpu_energy_j")
    best = {key: contrast.best(key) if alike or key not in totals else None for key in keys}
    titles = [_SHORT_TITLES.get(key) or METRICS[key].title for key in keys]
    lines = [[Cell(title) for title in ("", *titles, "Ratio", "Verdict")]]
    for number, entry in enumerate(entries, 1):
        figures = [
            Cell(show(key, value), entry.counts and value is not None and value == best[key])
            for key in keys
            for value in [entry.figures[key]]
        ]
        label = Cell(f"{number}  {printable(entry.label, 70)}")
        lines.append([label, *figures, Cell(_ratio(contrast, entry)), _verdict(contrast, entry)])
    return lines


def _ratio(contrast: Contrast, entry: Entry) -> str:
    value, low, high = contrast.ratio(entry) or (None, None, None)
    if value is None or entry is contrast.baseline:
        return ""
    interval = "" if low is None or high is None else f" ({_times(low)} to {_times(high)})"
    return _times(value) + interval


def _times(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 else f"{ratio:.3g}"


def _verdict(contrast: Contrast, entry: Entry) -> Cell:
    status = entry.recording.status
    if not entry.counts:
        return Cell("failed" if status == "error" else status)
    return Cell(contrast.verdict(entry) + ("" if status == "ok" else f", {status}"))


def caption(contrast: Contrast) -> str:
    paired = any(contrast.paired(e) for e in contrast.counted if e is not contrast.baseline)
    return (
        f"Ratio: {METRICS[contrast.metric].title} over the baseline's, with its "
        f"{'paired ' if paired else ''}95% interval. {BEST} marks the best value."
    )


def hints(contrast: Contrast) -> list[str]:
    """Each kind of finding once, from the first row that has it."""
    found: dict[str, str] = {}
    for entry in contrast.entries:
        for code, message in findings(entry.analysis):
            found.setdefault(code, f"{printable(entry.label, 70)}: {message}")
    return list(found.values())[:MOST_SHOWN]


def text_of(contrast: Contrast) -> str:
    rows = [[str(cell) for cell in line] for line in cells_of(contrast)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in rows
    ]
    said = (caption(contrast), *hints(contrast), *comparison_notes(contrast))
    notes = [printable(note, 600) for note in said]
    title = printable(contrast.lineup.label, 120)
    return "\n".join([title, *(f"  {line}" for line in lines + notes)])
