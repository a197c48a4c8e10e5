"""The report of who holds the memory."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.holders import DeviceMemory, Holder, Holdings
from llmprof_magic.data.metrics import title_of
from llmprof_magic.data.units import MIB, printable, show
from llmprof_magic.errors import FileError
from llmprof_magic.render.backends import html
from llmprof_magic.render.spec.memory import CACHED, Bar, MemoryChart, known_parts
from llmprof_magic.render.spec.plots import BLUE, GREEN, GREY, ORANGE, RED, PlotGrid
from llmprof_magic.render.spec.report import Card, Cell, Table

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS = 12
_SMALLEST_SHOWN_BYTES = MIB
_COLUMNS = ["holder", "kind", "device", "size_bytes", "frees_bytes", "how"]


class HoldersReport:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._rows = [
            {"holder": holder.names} | {key: getattr(holder, key) for key in _COLUMNS[1:]}
            for holder in holdings.holders
        ]

    def card(self) -> Card:
        holders = self._holdings.holders
        shown = [each for each in holders if each.size_bytes >= _SMALLEST_SHOWN_BYTES] or holders
        shown = shown[:_MAX_ROWS]
        notes = list(self._holdings.notes)
        if len(shown) < len(holders):
            notes.append(
                f"The {len(shown)} largest of {len(holders)} holders; `.table` has them all."
            )
        if not holders:
            notes.append("No name holds a large object.")
        *header, how = map(title_of, _COLUMNS)
        return Card(
            title="What holds the memory",
            kind="holders",
            memory=MemoryChart("", [_bar(device) for device in self._holdings.devices]),
            table_below=Table.of([*header, Cell(how, is_code=True)], map(_cells, shown), words=3),
            notes_below=notes,
        )

    def plots(self, points: int) -> PlotGrid:
        return PlotGrid([])

    def sections(self) -> dict[str, Markup]:
        return {"Holders": html.records(self._rows, words=3)}

    def table(self) -> pd.DataFrame:
        return tables.of_rows(self._rows, _COLUMNS)

    def devices(self) -> pd.DataFrame:
        rows = [asdict(device) for device in self._holdings.devices]
        return tables.of_rows(rows, list(DeviceMemory.__annotations__))

    def runs(self) -> dict[str, Analysis]:
        raise FileError("A list of the memory's holders has no requests and no timeline.")

    def saved(self) -> tuple[Holdings, str, Any]:
        return self._holdings, "table", self._rows


def _cells(holder: Holder) -> list[str | Cell]:
    return [
        printable(holder.names, 80),
        printable(holder.kind, 80),
        holder.device,
        show("_bytes", holder.size_bytes),
        show("_bytes", holder.frees_bytes),
        Cell(printable(holder.how, 10_000), is_code=True),
    ]


def _bar(memory: DeviceMemory) -> Bar:
    is_ram = memory.device == "cpu"
    parts = known_parts(
        ("named holders", memory.named_bytes, BLUE),
        ("tensors with no name", memory.unnamed_bytes, ORANGE),
        ("garbage", memory.garbage_bytes, RED),
        ("torch's cache", memory.cached_bytes, CACHED),
        ("Python and libraries" if is_ram else "CUDA context", memory.context_bytes, GREEN),
        ("other processes", memory.other_processes_bytes, GREY),
        ("CUDA context and other processes", memory.unattributed_bytes, GREY),
        ("the driver", memory.driver_bytes, f"{GREY}80"),
    )
    used = sum(part.size for part in parts)
    caption = memory.name
    if memory.device != memory.name and memory.device.startswith("cuda"):
        caption += f", {memory.device}"
    if memory.free_bytes is not None:
        free, limit = show("_bytes", memory.free_bytes), show("_bytes", memory.limit_bytes)
        caption += f" · {free} free of {limit}"
    return Bar(caption, parts, max(memory.limit_bytes or 0, used, 1), has_legend=True)
