"""A run as plain text, for terminals and for front ends that show no HTML."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.memory import breakdown
from llmprof_magic.analysis.notes import caveats, missing_lines
from llmprof_magic.analysis.series import Series
from llmprof_magic.recording.units import show
from llmprof_magic.views import headline, memory


def text_of(analysis: Analysis) -> str:
    recording = analysis.recording
    tiles = headline.tiles(analysis)
    width = max(len(tile.title) for tile in tiles)
    heading = [headline.title(recording), headline.outcome(recording), headline.setting(recording)]
    lines = [" | ".join(part for part in heading if part)]
    lines += [f"  {t.title:<{width}}  {t.value:>9}  {t.detail}".rstrip() for t in tiles]
    lines += [f"  {line}" for line in (*_cards(analysis), *_cores(analysis))]
    table = headline.phase_table(analysis)
    lines += [f"  {name:<8}" + "".join(f"{c:>15}" for c in cells) for name, *cells in table]
    return "\n".join(lines + [f"  {headline.printable(s, 400)}" for s in sentences(analysis)])


def sentences(analysis: Analysis) -> list[str]:
    recording = analysis.recording
    parts = memory.lines_of(breakdown(analysis)) if recording.out_of_memory else []
    return [*headline.hints(analysis), *parts, *missing_lines(recording), *caveats(analysis)]


def _cards(analysis: Analysis) -> Iterator[str]:
    for row in (card.row() for card in analysis.cards):
        parts = [
            f"{title} {show(peak, row[peak])}"
            + (f" of {show(limit, row[limit])} ({show(share, row[share])})" if row[limit] else "")
            for title, peak, limit, share in (
                ("peak VRAM", "vram_peak_bytes", "vram_total_bytes", "vram_peak_pct"),
                ("peak power", "power_peak_w", "power_limit_w", "power_peak_pct"),
            )
            if row[peak] is not None
        ]
        yield ", ".join([f"GPU {row['index']}: {headline.printable(row['name'], 80)}", *parts])


def _cores(analysis: Analysis) -> list[str]:
    recording = analysis.recording
    track = recording.tracks.get("system")
    means = [
        f"{name.removesuffix('_pct')} {mean:.0f}%"
        for name in (track.names if track else [])
        if name.startswith("core")
        and (mean := Series.of(recording, name).mean(0.0, recording.wall_s)) is not None
    ]
    line = headline.printable(f"Load by core: {', '.join(means)}", 10_000)
    return textwrap.wrap(line, 96, subsequent_indent="  ") if means else []
