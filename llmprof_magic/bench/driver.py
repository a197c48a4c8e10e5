"""The sweep driver, which runs every experiment: repeats, sweeps, loads, models and tuning."""

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from llmprof_magic.api.comparison import Comparison, report_of
from llmprof_magic.api.history import remember
from llmprof_magic.api.profile import Profile
from llmprof_magic.collect.restarts import close_journal
from llmprof_magic.core.threads import uninterrupted, with_cleanup
from llmprof_magic.data.comparison import ComparisonData, Row
from llmprof_magic.data.journal import Journal
from llmprof_magic.data.recording import Recording, Value
from llmprof_magic.display.progress import Progress, current_progress

ResultT = TypeVar("ResultT", Profile, Comparison)
# Releases what a row used, and returns its recording, or None if it never started.
Finish = Callable[[], Recording | None]


class SweepDriver:
    """Owns an experiment's journals, progress display and result, and ends them however it ends.

    The experiment is a function that takes the `Progress`. It calls `begin_row` before it measures
    each row, and `end_row` before it goes on to another.
    """

    def __init__(
        self,
        label: str = "Comparison",
        metric: str | None = None,
        *,
        progress: bool,
        live: bool = False,
        card: bool = False,
        store: Callable[[Profile | Comparison], None] | None = None,
    ) -> None:
        """`store` receives the result before its card is drawn, even after an error."""
        self.data = ComparisonData([], label, metric)
        self._new_progress = functools.partial(current_progress, progress, live=live, card=card)
        self._store = store
        self._progress: Progress | None = None
        self._journals: list[Journal] = []
        self._open_rows: list[tuple[Finish, Mapping[str, Value]]] = []
        self._ending_rows = threading.Lock()  # Never taken on the user's thread.
        self._interrupted = False
        self._result: Any = None

    def new_journal(self) -> Journal:
        """Return a journal for rows that follow each other. Interleaved rows need one each."""
        self._journals.append(Journal())
        return self._journals[-1]

    def begin_row(self, finish: Finish, variables: Mapping[str, Value] | None = None) -> None:
        """Register a row. `finish` is called exactly once, on a thread of ours."""
        self._open_rows.append((finish, variables or {}))

    def end_row(self) -> None:
        """Add the row that was begun to `data`, and mark it as complete in the journal."""

        def end() -> None:
            self._finish_rows()
            for journal in self._journals:
                journal.end_result()

        uninterrupted(end)

    def _finish_rows(self) -> None:
        with self._ending_rows:
            while self._open_rows:
                finish, variables = self._open_rows.pop(0)
                if recording := finish():
                    # An interrupt between two sessions is in neither's recording.
                    if self._interrupted and recording.status == "ok":
                        recording.status = "interrupted"
                    self.data.add(Row(recording.label, recording, dict(variables)))

    def profile(self, experiment: Callable[[Progress], object]) -> Profile:
        """Run an experiment that has one row."""
        __tracebackhide__ = True
        return self._run(
            experiment, lambda: self.data, lambda data: Profile(data.rows[0].recording)
        )

    def compare(
        self,
        experiment: Callable[[Progress], object],
        data_of: Callable[[], ComparisonData] | None = None,
    ) -> Comparison:
        """Run an experiment that has several rows. `data_of` returns them, if not `data`."""
        __tracebackhide__ = True
        return self._run(experiment, data_of or (lambda: self.data), Comparison)

    def _run(
        self,
        experiment: Callable[[Progress], object],
        data_of: Callable[[], ComparisonData],
        result_of: Callable[[ComparisonData], ResultT],
    ) -> ResultT:
        __tracebackhide__ = True

        def show_progress() -> Progress:
            self._progress = self._new_progress()
            return self._progress

        def work() -> None:
            __tracebackhide__ = True
            try:
                experiment(uninterrupted(show_progress))
            except KeyboardInterrupt:
                self._interrupted = True
                raise

        def keep_result() -> None:
            self._finish_rows()
            if (data := data_of()).rows:
                self._result = result_of(data)
                remember(self._result)
                if self._store:
                    self._store(self._result)

        def cleanup() -> None:
            try:
                keep_result()
            finally:
                for journal in self._journals:
                    close_journal(journal, interrupted=self._interrupted)
                if self._progress:
                    self._progress.close(report_of(self._result) if self._result else None)

        try:
            with_cleanup(work, cleanup)
        except KeyboardInterrupt:
            if self._result and not self._store:
                message = "The results so far are in `llmprof_magic.history()[-1]`."
                print(message, file=sys.stderr)
            raise
        result: ResultT = self._result
        return result
