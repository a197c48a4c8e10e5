"""Profiling a block of Python, with or without a notebook."""

from __future__ import annotations

import sys
from typing import Any

from llmprof_magic.api.comparison import report_of
from llmprof_magic.api.history import remember
from llmprof_magic.api.profile import Profile, recording_of, with_typed_source
from llmprof_magic.collect.program import Program
from llmprof_magic.collect.restarts import close_journal
from llmprof_magic.collect.session import Session
from llmprof_magic.core import faults
from llmprof_magic.core.interrupts import watched_exit
from llmprof_magic.data.journal import Journal
from llmprof_magic.data.recording import Recording, Snapshot
from llmprof_magic.display.output import FIRST_REDRAW_S, Output, current_output
from llmprof_magic.errors import LLMProfError
from llmprof_magic.options import SamplingOptions, takes


class Profiler:
    """Profile a `with` block, or what runs between `start()` and `stop()`."""

    _program: Program | None = None
    _live = False
    _is_in_marimo = False
    _session: Session | None = None
    _result: Profile | None = None

    @takes(SamplingOptions)
    def __init__(self, *, live: bool = False, **options: Any) -> None:
        """With `live`, show the live chart and the card; in marimo the card, and elsewhere text."""
        self._settings = SamplingOptions(**options)  # Pickles have it under this name.
        self._live = live

    @property
    def result(self) -> Profile:
        """The profile of the last finished run."""
        self._await_abandoned_run()
        if self._result is None:
            raise LLMProfError("There is no result until the profiler has been stopped.")
        return self._result

    def start(self) -> Profiler:
        """Open the measured window. A stopped profiler may be started again."""
        __tracebackhide__ = True
        self._new_session().start()
        return self

    def _await_abandoned_run(self) -> None:
        if (session := self._session) and session.was_abandoned:
            session.stop()

    def _new_session(self) -> Session:
        self._await_abandoned_run()
        if self._session and self._session.is_running:
            raise LLMProfError("This profiler is already running; make another to nest them.")
        self._is_in_marimo = _is_marimo_cell()
        journal = Journal()
        output: Output | None = None

        def show(session: Session) -> None:
            nonlocal output
            with session.guard("Preparing the display"):
                output = self._new_output()
            if (live := output) and live.live:
                with session.guard("The live chart"):
                    live.open(session.snapshot())
                    session.run_periodically(
                        "live", FIRST_REDRAW_S, lambda: live.redraw(self._to_show(session))
                    )

        def finish(recording: Recording) -> None:
            self._complete(recording)
            profile = self._result = Profile(recording)
            self._session = None
            remember(profile)
            try:
                close_journal(journal, interrupted=recording.status == "interrupted")
                self._keep(profile)
            finally:
                if output:
                    with faults.guard("Drawing the card", recording.note):
                        output.close(report_of(profile))

        def cancel() -> None:
            self._session = None
            journal.close()
            if output:
                output.abandon()

        self._session = Session(
            self._settings,
            journal,
            program=self._program,
            on_open=show,
            on_stop=finish,
            on_cancel=cancel,
        )
        return self._session

    def _to_show(self, session: Session) -> Snapshot:
        recording, unfinished = session.snapshot()
        source = self._program.typed_listing if self._program else ()
        return Snapshot(with_typed_source(recording, source), unfinished)

    def _new_output(self) -> Output | None:
        return current_output(live=True) if self._live and not self._is_in_marimo else None

    def _complete(self, recording: Recording) -> None:
        """Add what the session could not know, before the recording becomes a result."""

    def _keep(self, profile: Profile) -> None:
        """Store the result. This comes before the card is drawn."""

    def stop(self) -> Profile:
        """Close the measured window, and return the result."""
        __tracebackhide__ = True
        if (session := self._session) is None:
            raise LLMProfError("This profiler is not running; call start() first.")
        if session.is_inherited:
            self._session = None
            self._result = Profile(session.inherited_recording())
        session.stop()
        self._show_in_marimo()
        return self.result

    def _show_in_marimo(self) -> None:
        """Add the card to the cell's output, which marimo allows only on the cell's own thread."""
        if self._live and self._is_in_marimo and (result := self._result):
            with faults.guard("Drawing the card", recording_of(result).note):
                sys.modules["marimo"].output.append(result)

    def __enter__(self) -> Profiler:
        __tracebackhide__ = True
        session = self._new_session()
        session.end_with_block(self)
        session.start()
        return self

    @watched_exit
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        if session := self._session:  # The block may have called `stop`.
            session.stop(error)
            self._show_in_marimo()


def _is_marimo_cell() -> bool:
    is_running = getattr(sys.modules.get("marimo"), "running_in_notebook", None)
    return bool(is_running and is_running())


class ProgramProfiler(Profiler):
    """A profiler of code whose statements have markers, which therefore gets `lines`."""

    def __init__(self, program: Program | None, options: SamplingOptions) -> None:
        self._settings = options
        self._program = program
