"""The memory breakdown, as stacked bars in plain HTML, which needs no script and no picture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llmprof_magic.analysis.memory import Breakdown
from llmprof_magic.recording.units import show
from llmprof_magic.views import chart, markup

_COLOURS = {
    "weights": chart.BLUE,
    "KV cache": chart.ORANGE,
    "activations and the rest": chart.GREEN,
    "this process": chart.GREEN,
    "allocator slack": chart.PURPLE,
}


class Memory(dict[str, Any]):
    """Sizes by name. A notebook shows them as a stacked chart against the limit."""

    def __init__(self, memory: Breakdown) -> None:
        super().__init__(memory._asdict())
        self._memory = memory

    def _repr_html_(self) -> str:
        return f'<div style="{markup.FRAME_STYLE}">{html_of(self._memory)}</div>'


def html_of(memory: Breakdown) -> str:
    parts, limit = memory.parts, memory.limit_bytes
    if not parts:
        return markup.lines(["The peak memory is unknown."])
    used = sum(parts.values())
    key = "".join(
        f'<span style="display:inline-block;margin-right:16px">{_block(name, "10px", 10)} '
        f"{name} <b>{show('_bytes', size)}</b></span>"
        for name, size in parts.items()
    )
    # Against a distant limit the parts are slivers, so they also get a bar of their own.
    ours = {name: size for name, size in parts.items() if not name.startswith("other")}
    bars = [("Ours", ours, sum(ours.values()))] if ours and used < 0.5 * (limit or used * 9) else []
    bars += [("Limit", parts, max(limit, used))] if limit else []
    return (
        f'<div class="llmprof-memory" style="margin:8px 0"><b>{memory.device} at the peak</b>'
        + "".join(_bar(*bar) for bar in bars)
        + f'<div style="font-size:12px;margin-top:4px">{key}</div>'
        + f"{markup.lines(_asides(memory))}</div>"
    )


def _block(name: str, width: str, height_px: int) -> str:
    colour = _COLOURS.get(name, chart.GREY)
    return (
        f'<span title="{name}" style="display:inline-block;width:{width};height:{height_px}px;'
        f'background-color:{colour}"></span>'
    )


def _bar(title: str, parts: Mapping[str, int], whole: int) -> str:
    blocks = "".join(
        _block(name, f"{99.9 * size / whole:.2f}%", 22) for name, size in parts.items()
    )
    used = show("_bytes", sum(parts.values()))
    words = f"This process: {used}"
    if title == "Limit":
        words = f"In use: {used} of {show('_bytes', whole)}"
    return (
        f'<div style="font-size:12px;margin-top:4px">{words}</div><div style="height:22px;'
        f'line-height:0;white-space:nowrap;background-color:rgba(128,128,128,0.18)">{blocks}</div>'
    )


def _asides(memory: Breakdown) -> list[str]:
    asides = []
    if memory.kv_bytes_per_token:
        asides.append(f"The cache takes {memory.kv_bytes_per_token:,} bytes a token.")
    if memory.offloaded_bytes:
        asides.append(f"{show('_bytes', memory.offloaded_bytes)} of weights are held elsewhere.")
    if memory.weights_bytes and memory.other_bytes is None:
        asides.append("Some weights are mapped from their file, and have not been read yet.")
    return asides


def lines_of(memory: Breakdown) -> list[str]:
    parts = ", ".join(f"{name} {show('_bytes', size)}" for name, size in memory.parts.items())
    return [f"{memory.device} at the peak: {parts}; limit {show('_bytes', memory.limit_bytes)}."]
