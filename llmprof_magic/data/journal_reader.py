"""Rebuilding recordings from the lines of a journal, which may still be growing."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import msgspec

from llmprof_magic.data import limits, open_calls, storage
from llmprof_magic.data.inference import highest
from llmprof_magic.data.late_samples import LateSample
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.track import Track
from llmprof_magic.errors import FileError

_DAMAGE = (
    *(OSError, ValueError, LookupError, TypeError, OverflowError, AttributeError),
    *(MemoryError, FileError, msgspec.MsgspecError),
)


class GrowingFile:
    """A file of JSON lines that another process appends to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def new_entries(self) -> Iterator[Any]:
        """Yield the whole lines that are new, up to a damaged one. The file need not exist."""
        with contextlib.suppress(ValueError, *limits.READ_ERRORS), self.path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline(limits.MAX_TEXT_BYTES)).endswith(b"\n"):
                entry = json.loads(limits.checked_json(line.decode(errors="surrogatepass")))
                self._offset += len(line)
                yield entry


@dataclass
class Part:
    """One measured window."""

    recording: Recording
    result: int
    is_warmup: bool
    finished: dict[str, int] = field(default_factory=dict)
    """How many items of each timeline had ended. Those after them were still under way."""
    last_calls: list[Any] = field(default_factory=list)


class JournalReader:
    def __init__(self) -> None:
        self.parts: dict[int, Part] = {}
        self.endings: dict[int, str] = {}
        """How each result ended, by its number."""

    def read_on(self, file: GrowingFile) -> None:
        """Add the file's new lines, up to any that is damaged."""
        with contextlib.suppress(*_DAMAGE):
            for entry in file.new_entries():
                if "ended" in entry:
                    self.endings[entry["result"]] = entry["ended"]
                elif "outline" in entry:
                    outline = cast(Recording, storage.from_document(entry["outline"]))
                    self.parts.setdefault(entry["part"], _part_of(outline, entry))
                elif "late" in entry:
                    sample = msgspec.convert(entry["late"], LateSample)
                    _add_late_sample(self.parts[entry["part"]].recording, sample)
                else:
                    self._add_line(entry)

    def _add_line(self, entry: dict[str, Any]) -> None:
        earlier = self.parts.get(entry["part"])
        calls = entry["gained"]["recording"]["calls"]
        open_calls.restore(calls, earlier.last_calls if earlier else [], entry.get("links", ()))
        gained = cast(Recording, storage.unchecked(entry["gained"]))
        gained.functions[:0] = earlier.recording.functions if earlier else []
        gained.check()
        part = _part_of(_joined(earlier.recording, gained, entry) if earlier else gained, entry)
        part.last_calls, part.finished = calls, entry.get("finished", {})
        self.parts[entry["part"]] = part


def _part_of(recording: Recording, entry: dict[str, Any]) -> Part:
    return Part(recording, entry.get("result", 0), bool(entry.get("warm")))


def _add_late_sample(recording: Recording, sample: LateSample) -> None:
    # With no reading from the start, a high-water mark may be that of earlier work.
    columns = {name: () for name in sample.values if recording.kind_of(name) != "mark"}
    if not len(recording.tracks.get(sample.track, ())):
        recording.tracks[sample.track] = Track(sample.interval_s, (), columns)
    track = recording.tracks[sample.track]
    if sample.add_to(track) and sample.t_s > recording.wall_s:
        recording.wall_s = sample.t_s
        recording.counters = replace(recording.counters, cpu_s=None)  # It covers less time.
    if level := sample.values.get("ram_bytes"):
        peak = highest([recording.counters.ram_peak_bytes, round(level)])
        recording.counters = replace(recording.counters, ram_peak_bytes=peak)


def _joined(earlier: Recording, gained: Recording, starts: dict[str, Any]) -> Recording:
    """Add a journal line to those before it. `gained` repeats what `earlier` left unfinished."""
    timelines = earlier.timelines()
    for name, items in gained.timelines().items():
        kept = timelines.setdefault(name, [])
        kept[starts.get(name, len(kept)) :] = items
    gained.source = earlier.source + gained.source
    for name, track in earlier.tracks.items():
        if name in gained.tracks:
            track.extend(gained.tracks[name])
        gained.tracks[name] = track
    for before, after in zip(earlier.passes, gained.passes, strict=False):
        for column in ("start_s", "duration_s", "tokens"):
            getattr(before, column).extend(getattr(after, column))
            setattr(after, column, getattr(before, column))
    return gained.with_timelines(timelines)
