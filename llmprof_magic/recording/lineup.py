"""The runs that a comparison sets side by side. These fields are part of the saved format."""

from __future__ import annotations

from dataclasses import dataclass, field

from llmprof_magic.recording.metrics import METRICS
from llmprof_magic.recording.model import Recording

Value = bool | int | float | str | None


@dataclass
class Row:
    label: str
    recording: Recording
    variables: dict[str, Value] = field(default_factory=dict)
    """What was set for this row: the swept variables, or the model, dtype and batch size."""


@dataclass
class Lineup:
    """The first row is the baseline."""

    rows: list[Row]
    label: str = "Comparison"
    metric: str | None = None
    notes: list[str] = field(default_factory=list)

    def add(self, label: str, recording: Recording, variables: dict[str, Value]) -> None:
        """A label that is taken gets a number."""
        taken, unique, number = {row.label for row in self.rows}, label, 1
        while unique in taken:
            number += 1
            unique = f"{label} ({number})"
        self.rows.append(Row(unique, recording, variables))

    def check(self) -> None:
        if len({row.label for row in self.rows}) < len(self.rows):
            raise ValueError("two rows have one label")
        if self.metric is not None and self.metric not in METRICS:
            raise ValueError("its metric is unknown")
        for row in self.rows:
            row.recording.check()
