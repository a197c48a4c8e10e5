"""Several results side by side."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.contrast import Contrast, checked_metric
from llmprof_magic.analysis.differences import comparison_notes
from llmprof_magic.errors import OptionError
from llmprof_magic.profile import Profile, recording_of
from llmprof_magic.recording import storage
from llmprof_magic.recording.lineup import Lineup, Row
from llmprof_magic.views import export
from llmprof_magic.views.comparison.table import text_of

if TYPE_CHECKING:
    import pandas as pd
    from bokeh.models import Column


class Comparison:
    """Rows of results, each set against the first. It holds plain data, and pickles."""

    def __init__(self, lineup: Lineup) -> None:
        self._lineup = lineup

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (storage.to_document(self._lineup),)

    @cached_property
    def _contrast(self) -> Contrast:
        return Contrast(self._lineup)

    @cached_property
    def _profiles(self) -> dict[str, Profile]:
        return {row.label: Profile(row.recording) for row in self._lineup.rows}

    @property
    def label(self) -> str:
        """The title of the card."""
        return self._lineup.label

    @property
    def profiles(self) -> dict[str, Profile]:
        """Each row's `Profile`, by its label."""
        return dict(self._profiles)

    @property
    def metric(self) -> str:
        """The summary key that the ratios and verdicts are about."""
        return self._contrast.metric

    @property
    def table(self) -> pd.DataFrame:
        """A row per label: its figures, its ratio to the baseline, and the verdict."""
        return tables.comparison(self._contrast)

    @property
    def notes(self) -> list[str]:
        """Sentences on failed rows, and on how the rows are not like for like."""
        return comparison_notes(self._contrast)

    def plot(self) -> Column:
        """Bars with intervals, the Pareto fronts and the timelines, as a Bokeh layout."""
        from llmprof_magic.views.comparison.charts import sheet_of
        from llmprof_magic.views.sketch.interactive import layout_of

        return layout_of(sheet_of(self._contrast, points=2000))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As `Profile.save`, except that .csv is the table."""
        return export.save(self._contrast, path)

    def __repr__(self) -> str:
        return text_of(self._contrast)

    def _repr_mimebundle_(self, **_: Any) -> Any:
        from llmprof_magic.views.output import shown_value

        return shown_value(self._contrast)


def compare(*profiles: Profile | Comparison, metric: str | None = None) -> Comparison:
    """Set results side by side; the first is the baseline. A `Comparison` adds all its rows.

    Args:
        metric: The summary key to judge by. The default is `output_tokens_per_s` where every row
            has tokens, else `run_wall_s`.
    """
    rows = [row for given in profiles for row in _rows_of(given)]
    if len(rows) < 2:
        raise OptionError("A comparison needs at least two results.")
    lineup = Lineup([], metric=checked_metric(metric))
    for row in rows:
        namesakes = [other for other in rows if other.label == row.label]
        lineup.add(_told_apart(row, namesakes), row.recording, row.variables)
    return Comparison(lineup)


def _rows_of(given: object) -> list[Row]:
    if isinstance(given, Profile):
        return [Row(given.label, recording_of(given))]
    if isinstance(given, Comparison):
        return given._lineup.rows
    hint = "; unpack it with *" if isinstance(given, list | tuple | Mapping) else ""
    raise OptionError(f"Only results can be compared, not a {type(given).__name__}{hint}.")


def _told_apart(row: Row, namesakes: Sequence[Row]) -> str:
    own = row.recording.environment
    differing = [
        str(own[key])
        for key in ("model", "dtype", "device", "host")
        if own.get(key) and any(n.recording.environment.get(key) != own[key] for n in namesakes)
    ]
    return f"{row.label} ({', '.join(differing)})" if differing else row.label


def contrast_of(comparison: Comparison) -> Contrast:
    return comparison._contrast


def _unpickle(document: dict[str, Any]) -> Comparison:
    return Comparison(cast(Lineup, storage.from_document(document)))
