"""Several results side by side."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.compare import regression
from llmprof_magic.analysis.compare.capacities import capacities_by_value
from llmprof_magic.analysis.compare.comparison import ComparisonAnalysis, checked_metric
from llmprof_magic.analysis.compare.labels import distinct_labels
from llmprof_magic.analysis.compare.notes import comparison_notes
from llmprof_magic.api.profile import Profile, recording_of
from llmprof_magic.api.result import Result
from llmprof_magic.data.comparison import ComparisonData, Row
from llmprof_magic.errors import OptionError, RegressionError
from llmprof_magic.options import as_list, checked_amount
from llmprof_magic.render.backends import drawing
from llmprof_magic.render.reports.capacity import CapacityReport
from llmprof_magic.render.reports.comparison import ComparisonReport
from llmprof_magic.render.spec.report import Report

if TYPE_CHECKING:
    import pandas as pd
    from bokeh.models import Column


_PLOT_POINTS = 2000
# The labels of results that were given none, and ran no model.
_DEFAULT_LABEL = re.compile(r"run|cell|In \[\d+\]")


class Comparison(Result):
    """Rows of results, each compared with the first. It holds plain data, and pickles."""

    _data: ComparisonData

    def __init__(self, data: ComparisonData) -> None:
        self._data = data

    @cached_property
    def _analysis(self) -> ComparisonAnalysis:
        return ComparisonAnalysis(self._data)

    def _report(self) -> ComparisonReport:
        loads = self._analysis.loads
        return CapacityReport(self._analysis, loads) if loads else ComparisonReport(self._analysis)

    @cached_property
    def _profiles(self) -> dict[str, Profile]:
        return {row.label: Profile(row.recording) for row in self._data.rows}

    @property
    def label(self) -> str:
        """The title of the card."""
        return self._data.label

    @property
    def profiles(self) -> dict[str, Profile]:
        """Each row's `Profile`, by its label."""
        return dict(self._profiles)

    @property
    def metric(self) -> str:
        """The summary key that the ratios and verdicts are about."""
        return self._analysis.metric

    @property
    def table(self) -> pd.DataFrame:
        """A row per label: its figures, its ratio to the baseline, and the verdict."""
        return tables.comparison(self._analysis)

    @property
    def best(self) -> str | None:
        """The label of the row to pick: the baseline, unless another is better or it is unfit."""
        entry = self._analysis.decision.best
        return entry.label if entry else None

    @property
    def code(self) -> str | None:
        """Python that sets up the model of `best`, after `tune` or `compare_models`."""
        entry = self._analysis.decision.best
        return entry.row.code if entry else None

    @property
    def capacity(self) -> float | None:
        """After a load test, the highest request rate at which 95% of requests met the limits."""
        loads = self._analysis.loads
        return loads.capacity if loads else None

    @property
    def capacity_range(self) -> tuple[float, float] | None:
        """The rates between which the capacity lies. The upper is `inf` if no load shows it."""
        loads = self._analysis.loads
        return loads.capacity_range if loads else None

    @property
    def capacities(self) -> dict[object, float | None]:
        """After a sweep of loads, the capacity for each value of the other swept variables."""
        return capacities_by_value(self._analysis.entries)

    @property
    def requests(self) -> pd.DataFrame:
        """The requests of all rows, each with its row's `label`."""
        return tables.labelled_requests(self._report().runs())

    @property
    def layers(self) -> pd.DataFrame:
        """The seconds of each layer in a step, with a column for each row. It needs `--deep`."""
        return tables.compared_layers({row.label: row.recording for row in self._data.rows})

    @property
    def notes(self) -> list[str]:
        """Sentences that name failed rows, and anything that makes the comparison unfair."""
        return [note.message for note in comparison_notes(self._analysis)]

    @property
    def note_codes(self) -> list[str]:
        """The code of each of `notes`."""
        return [note.code for note in comparison_notes(self._analysis)]

    def check(self, tolerance_pct: float = 5, metrics: str | Iterable[str] | None = None) -> None:
        """Raise `RegressionError` if a row is worse than the first by more than the tolerance.

        It warns if the rows' hardware or work differs, or if the runs are too noisy to tell.

        Args:
            metrics: The keys to check, in place of `metric`, the run time and the memory.
        """
        __tracebackhide__ = True
        analysis = self._analysis
        tolerance_pct = checked_amount("The tolerance", tolerance_pct, or_zero=True)
        given = [] if metrics is None else as_list(metrics)
        keys = [key for each in given if (key := checked_metric(each, analysis.metrics))]
        if len(analysis.entries) < 2 or (metrics is not None and not keys):
            raise OptionError("A check needs a baseline, another row and at least one metric.")
        regressions, doubts = regression.check(analysis, tolerance_pct, keys)
        if regressions:
            raise RegressionError(" ".join([*regressions, *doubts]))
        if doubts:
            warnings.warn(" ".join(doubts), stacklevel=2)

    def plot(self) -> Column:
        """Return bars with intervals, the Pareto fronts and the timelines, as a Bokeh layout."""
        return drawing.bokeh_layout(self._report().plots(_PLOT_POINTS))


def compare(*profiles: Profile | Comparison, metric: str | None = None) -> Comparison:
    """Compare results; the first is the baseline. A `Comparison` adds all its rows.

    Args:
        metric: The summary key to judge by. The default is `output_tokens_per_s` where every row
            has tokens, else `run_wall_s`.
    """
    return _compared(profiles, [row for given in profiles for row in _rows_of(given)], metric)


def compare_named(
    named: Sequence[tuple[str, Profile | Comparison]], metric: str | None, variables: Container[str]
) -> Comparison:
    """Compare results under the names given, except where a row has a telling label of its own.

    `variables` are the names of all results. A label that is one of them only says where the
    result was first stored.
    """
    counts = Counter(row.label for _, given in named for row in _rows_of(given))
    rows = []
    for name, given in named:
        for row in _rows_of(given):
            label, is_shared = row.label, counts[row.label] > 1
            if isinstance(given, Comparison):
                label = f"{name}: {label}" if is_shared else label
            elif is_shared or label in variables or _DEFAULT_LABEL.fullmatch(label):
                label = name
            rows.append(replace(row, label=label))
    return _compared([given for _, given in named], rows, metric)


def _compared(
    profiles: Sequence[Profile | Comparison], rows: Sequence[Row], metric: str | None
) -> Comparison:
    if len(rows) < 2:
        raise OptionError("A comparison needs at least two results.")
    data = ComparisonData([])
    for row, label in zip(rows, distinct_labels(rows), strict=True):
        data.add(replace(row, label=label))
    bounds = [given._data.max_kl for given in profiles if isinstance(given, Comparison)]
    data.max_kl = min(bounds, default=data.max_kl)
    data.metric = checked_metric(metric, data.metrics)
    return Comparison(data)


def _rows_of(given: object) -> list[Row]:
    if isinstance(given, Profile):
        return [Row(given.label, recording_of(given))]
    if isinstance(given, Comparison):
        return given._data.rows
    hint = "; unpack it with *" if isinstance(given, list | tuple) else ""
    if isinstance(given, Mapping):
        hint = "; unpack its values, as in compare(*results.values())"
    raise OptionError(f"Only results can be compared, not a {type(given).__name__}{hint}.")


def report_of(result: Result) -> Report:
    """Return the report that is shown when a run ends."""
    return result._shown_report()
