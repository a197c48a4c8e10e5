"""The runs of one candidate.

They go back to back in blocks, each a session of its own, so that a GPU does not idle between
them. What happens between blocks (a redraw, another candidate) is in no recording.
"""

from __future__ import annotations

from collections.abc import Callable

from llmprof_magic.bench.crew import Crew
from llmprof_magic.bench.plan import MOST_RUNS, Plan
from llmprof_magic.capture import interrupts, overhead
from llmprof_magic.capture.session import Session
from llmprof_magic.capture.settings import Settings
from llmprof_magic.recording.journal import Journal
from llmprof_magic.recording.model import Recording, Run
from llmprof_magic.recording.stitch import with_warmups


class Trial:
    def __init__(
        self,
        work: Callable[[], object],
        settings: Settings,
        plan: Plan,
        journal: Journal | None = None,
    ) -> None:
        """A `journal` that is given outlasts this trial, and its owner removes it."""
        self.settings = settings
        self.plan = plan
        self.runs = self.warmups = 0
        self.measured_s = 0.0
        self.last_run_s: float | None = None
        self.interrupted = False
        """Set it if an interrupt comes between blocks."""
        self._crew = Crew(work, plan.threads) if plan.threads > 1 else None
        self._work = self._crew.run if self._crew else work
        self._journal, self._owns_journal = journal or Journal(), journal is None
        self._blocks: list[Recording] = []
        self._warm_blocks: list[Recording] = []

    @property
    def started(self) -> bool:
        return bool(self._blocks or self._warm_blocks)

    def block(self, more: Callable[[], bool], *, warm: bool = False) -> None:
        """Run once, and again while `more()`. An error is recorded, and then raised."""
        __tracebackhide__ = True
        session = Session(self.settings, self._journal)
        runs: list[Run] = []
        session.recording.runs = runs
        before_s, begun, failure = self.measured_s, False, None
        try:
            with interrupts.deferred():
                with overhead.charged():
                    if self._crew:
                        self._crew.open()
                    session.open()
                session.begin(warm=warm)
                (self._warm_blocks if warm else self._blocks).append(session.recording)
                begun = True
            while not runs or more():
                runs.append(session.time_run(self._work))
                self.last_run_s = runs[-1].duration_s
                if warm:
                    self.warmups += 1
                else:
                    self.runs, self.measured_s = self.runs + 1, before_s + runs[-1].end_s
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                self._end(session, begun, failure)
            except KeyboardInterrupt:
                session.release()  # It came before it could be deferred.
                raise
            finally:
                del failure  # Or this frame and the error's traceback would hold each other.

    def _end(self, session: Session, begun: bool, failure: BaseException | None) -> None:
        with interrupts.deferred():
            if failure:
                self.close()
            if begun:
                session.end(failure)
            else:
                session.release()

    def close(self) -> None:
        if self._crew:
            self._crew.close()
        if self._owns_journal:
            self._journal.close()

    def recording(self) -> Recording:
        """All that has been measured. Call it only once `started`."""
        recording = with_warmups(self._blocks, self._warm_blocks)
        if self.interrupted and recording.status == "ok":
            recording.status = "interrupted"
        if self.plan.threads > 1:
            recording.note(f"Each run is {self.plan.threads} threads at once.")
        if self.runs >= MOST_RUNS and self.measured_s < self.plan.duration_s:
            recording.note(f"It stopped at {MOST_RUNS:,} runs, before the duration had passed.")
        return recording
