"""Notes: sentences on what could not be measured, each with a code that programs can test."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Note(NamedTuple):
    code: str
    message: str


@dataclass(kw_only=True)
class Noted:
    """A base for saved data that has notes."""

    notes: list[str] = field(default_factory=list)
    note_codes: dict[str, str] = field(default_factory=dict)
    """The code of each note, by its text. Older files have none."""

    def note(self, code: str, message: str) -> None:
        if message not in self.note_codes:
            self.note_codes[message] = code
            self.notes.append(message)

    def add_notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self.note(*note)

    @property
    def coded_notes(self) -> list[Note]:
        return [Note(self.note_codes.get(message, "other"), message) for message in self.notes]
