"""The runs that a comparison sets side by side. Part of the saved format."""

from dataclasses import dataclass, field

from llmprof_magic.data.metrics import METRICS, Metric
from llmprof_magic.data.notes import Noted
from llmprof_magic.data.recording import Recording, Value


@dataclass
class Row:
    label: str
    recording: Recording
    variables: dict[str, Value] = field(default_factory=dict)
    """What was set for this row: the swept variables, or the model, dtype and batch size."""


@dataclass
class ComparisonData(Noted):
    """The rows of a comparison. The first is the baseline."""

    rows: list[Row]
    label: str = "Comparison"
    metric: str | None = None

    def add(self, label: str, recording: Recording, variables: dict[str, Value]) -> None:
        """Add a row. A label that is taken gets a number."""
        taken, unique, number = {row.label for row in self.rows}, label, 1
        while unique in taken:
            number += 1
            unique = f"{label} ({number})"
        self.rows.append(Row(unique, recording, variables))

    @property
    def metrics(self) -> dict[str, Metric]:
        """The built-in metrics, and those that any row's sensors declared."""
        declared = (row.recording.declared_metrics for row in self.rows)
        return METRICS | {key: metric for each in declared for key, metric in each.items()}

    def check(self) -> None:
        if len({row.label for row in self.rows}) < len(self.rows):
            raise ValueError("two rows have one label")
        if self.metric is not None and self.metric not in self.metrics:
            raise ValueError("its metric is unknown")
        for row in self.rows:
            row.recording.check()
