"""Earlier results: this process's history, saved files, and the journals of dead processes."""

from __future__ import annotations

import os
from collections import deque
from datetime import datetime
from typing import TYPE_CHECKING, Any

from llmprof_magic.api.comparison import Comparison
from llmprof_magic.api.holders import Holders
from llmprof_magic.api.profile import Profile, recording_of
from llmprof_magic.api.result import Displayed, Result
from llmprof_magic.api.trace import TraceProfile
from llmprof_magic.core.shell import current_shell
from llmprof_magic.data import archive, recovery, storage
from llmprof_magic.data.comparison import ComparisonData
from llmprof_magic.data.files import users_path
from llmprof_magic.data.holders import Holdings
from llmprof_magic.data.traces import TraceTotals
from llmprof_magic.data.units import printable
from llmprof_magic.display.card import Bundle, bundle_of, html_of_cards
from llmprof_magic.errors import OptionError
from llmprof_magic.render.backends import html
from llmprof_magic.render.reports.history import HistoryReport
from llmprof_magic.render.reports.run import RunReport, started
from llmprof_magic.render.text import text_of

if TYPE_CHECKING:
    import pandas as pd

_MAX_CARDS = 3
_MAX_LINES = 100

# Each result, with the name of its file in the archive if it has one.
_history: deque[tuple[Profile | Comparison, str | None]] = deque(maxlen=100)


def remember(result: Profile | Comparison) -> None:
    """Add a result to the history. Under IPython, it is also kept on disk."""
    _history.append((result, archive.keep(result._data) if current_shell() else None))


class History(list[Any], Displayed):
    """A list of results, which a notebook shows as one chart and table."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _report(self) -> HistoryReport:
        return HistoryReport([each for result in self for each in result._report().runs().values()])

    @property
    def table(self) -> pd.DataFrame:
        """A row per run, or per row of a comparison: its time, energy and the memory it left."""
        return self._report().table()

    def __repr__(self) -> str:
        return text_of(self._report().card())

    def _bundle(self) -> Bundle:
        return bundle_of(self._report())


def history(*, days: float | None = None) -> list[Any]:
    """Return this process's last 100 results, each a `Profile` or a `Comparison`, oldest first.

    Args:
        days: Also return those that any of your kernels has kept in so many days, up to 7.
    """
    own = list(_history)
    if days is None:
        return [result for result, _ in own]
    if isinstance(days, bool) or not isinstance(days, int | float) or not days > 0:
        raise OptionError(f"days must be a positive number, not {days!r}.")
    saved = map(_result_of, archive.results(days, skipped={name for _, name in own}))
    return History(sorted([*saved, *(result for result, _ in own)], key=_start_of))


def _start_of(result: Result) -> str:
    runs = result._report().runs().values()
    return min((each.recording.started_at for each in runs), default="")


def _result_of(saved: storage.Result) -> Result:
    if isinstance(saved, TraceTotals):
        return TraceProfile(saved)
    if isinstance(saved, Holdings):
        return Holders(saved)
    return Comparison(saved) if isinstance(saved, ComparisonData) else Profile(saved)


def load(path: str | os.PathLike[str]) -> Any:
    """Open a result that was saved as JSON. Any other file is a `FileError`."""
    return _result_of(storage.read(users_path(path)))


def _end_of(profile: Profile) -> float:
    recording = recording_of(profile)
    start = datetime.fromisoformat(recording.started_at).timestamp() if recording.started_at else 0
    return start + recording.wall_s


class Recovered(list[Profile], Displayed):
    """A list of profiles, oldest first. It is shown newest first, as an index and dated cards."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _newest_first(self) -> list[tuple[int, Profile]]:
        """Go by their ends, since a long run may outlast one that another kernel began later."""
        return sorted(enumerate(self), key=lambda pair: _end_of(pair[1]))[::-1]

    def _reports(self) -> list[RunReport]:
        profiles = (profile for _, profile in self._newest_first())
        kept = [each for each in profiles if recovery.has_readings(recording_of(each))]
        return [RunReport(profile._analysis, dated=True) for profile in kept[:_MAX_CARDS]]

    def _lines(self) -> list[str]:
        if not self:
            return ["There is nothing to recover: no journal of a run that died was found."]
        lines = []
        listed = self._newest_first()[:_MAX_LINES]
        for number, profile in listed:
            recording = recording_of(profile)
            line = f"[{number}] {started(recording)}  {printable(profile.label, 120)}: "
            line += profile.status
            if not recovery.has_readings(recording):
                line += ". Nothing was kept of it, as it ended before any reading was saved."
            lines.append(line)
        _, newest = listed[0]
        if self._reports() and not recovery.has_readings(recording_of(newest)):
            lines.append("What follows was measured in earlier runs.")
        return lines

    def __repr__(self) -> str:
        cards = [text_of(report.card()) for report in self._reports()]
        return "\n\n".join(["\n".join(self._lines()), *cards])

    def _bundle(self) -> Bundle:
        reports = self._reports()
        is_one_card = len(self) == len(reports) == 1
        index = "" if is_one_card else str(html.render("index", lines=self._lines()))
        return {"text/html": index + (html_of_cards(reports) if reports else "")}, {}


def recover() -> list[Profile]:
    """Return the profiles of runs whose process died in the last week.

    The one that ended last is shown first. The list itself is in the order in which they began.
    """
    return Recovered(Profile(each) for path in recovery.orphans() for each in recovery.read(path))
