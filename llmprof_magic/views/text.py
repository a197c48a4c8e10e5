"""A run as plain text, for terminals and for front ends that show no HTML."""

from __future__ import annotations

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.notes import caveats, missing_lines
from llmprof_magic.views import headline


def text_of(analysis: Analysis) -> str:
    recording = analysis.recording
    tiles = headline.tiles(analysis)
    width = max(len(tile.title) for tile in tiles)
    heading = [headline.title(recording), headline.outcome(recording), headline.setting(recording)]
    lines = [" | ".join(part for part in heading if part)]
    lines += [f"  {t.title:<{width}}  {t.value:>9}  {t.detail}".rstrip() for t in tiles]
    table = headline.phase_table(analysis)
    lines += [f"  {name:<8}" + "".join(f"{c:>15}" for c in cells) for name, *cells in table]
    notes = missing_lines(recording) + caveats(analysis)
    return "\n".join(lines + [f"  {headline.printable(note, 400)}" for note in notes])
