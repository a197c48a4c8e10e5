"""Profiling a block of Python, with or without a notebook."""

from __future__ import annotations

import os
from collections.abc import Iterable
from types import TracebackType

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.capture import interrupts, overhead, settings
from llmprof_magic.capture.session import Session
from llmprof_magic.errors import LLMProfError
from llmprof_magic.profile import Profile
from llmprof_magic.results import remember
from llmprof_magic.views.output import FIRST_REDRAW_S, TextOutput, output_here


class Profiler:
    """Profile a `with` block, or what runs between `start()` and `stop()`.

    Args:
        label: The run's name in charts and tables. The default is the model's.
        interval: Seconds between samples, from 0.005 to 60. GPUs are read at most every 0.05.
        gpus: Indexes as nvidia-smi shows them. The default is those that the process can see.
        pids: Other processes to watch with their children, such as a model server.
        cpu_watts: The CPU's power at full load, for an estimate where there is no sensor.
        keep_text: False keeps the generated tokens out of the result. Prompts are never kept.
        reset_peaks: False leaves torch's and the system's peak counters alone; the peaks may
            then be lower bounds.
        live: Show the live chart and then the card in a notebook, or text at the end elsewhere.
    """

    def __init__(
        self,
        *,
        label: str | None = None,
        interval: float = settings.DEFAULT_INTERVAL_S,
        gpus: int | Iterable[int] | None = None,
        pids: int | Iterable[int] | None = None,
        cpu_watts: float | None = None,
        keep_text: bool = True,
        reset_peaks: bool = True,
        live: bool = False,
    ) -> None:
        self._settings = settings.checked(
            label=label,
            interval=interval,
            gpus=gpus,
            pids=pids,
            cpu_watts=cpu_watts,
            keep_text=keep_text,
            reset_peaks=reset_peaks,
        )
        self._live = live
        self._session: Session | None = None
        self._output: TextOutput | None = None
        self._result: Profile | None = None

    @property
    def result(self) -> Profile:
        """The profile of the last finished run."""
        if self._result is None:
            raise LLMProfError("There is no result until the profiler has been stopped.")
        return self._result

    def start(self) -> Profiler:
        """Open the measured window. A stopped profiler may be started again."""
        if self._session is not None:
            raise LLMProfError("This profiler is already running; make another to nest them.")
        self._pid, self._output = os.getpid(), None
        session = Session(self._settings)
        try:
            with interrupts.deferred():
                with overhead.charged():
                    self._prepare(session)
                session.begin()
                self._session = session
        except BaseException:
            self._session = None
            session.release()
            if self._output:
                self._output.abandon()
            raise
        return self

    def _prepare(self, session: Session) -> None:
        output = None
        with session.faults_noted("Preparing the display"):
            output = self._new_output()
        session.open()
        if output is None:
            return
        self._output = output
        with session.faults_noted("The live chart"):
            output.open(session.recording)
            if output.live:
                session.watch(FIRST_REDRAW_S, lambda: output.redraw(session.so_far()))

    def _new_output(self) -> TextOutput | None:
        return output_here(live=True) if self._live else None

    def stop(self) -> Profile:
        """Close the measured window, and return the result."""
        return self._finish(None)

    def __enter__(self) -> Profiler:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # The block may have called `stop`, or be ending in a forked child.
        if self._session is not None and os.getpid() == self._pid:
            self._finish(error)

    def _finish(self, error: BaseException | None) -> Profile:
        __tracebackhide__ = True
        try:
            with interrupts.deferred():
                return self._close(error)
        except KeyboardInterrupt:
            if self._session is not None:  # It came before it could be deferred.
                self._close(error)
            raise

    def _close(self, error: BaseException | None) -> Profile:
        session, self._session = self._session, None
        if session is None:
            raise LLMProfError("This profiler is not running; call start() first.")
        try:
            session.end(error)
        finally:
            profile = self._result = Profile(session.recording)
            remember(profile)
            with overhead.charged():
                self._keep(profile)
                if self._output:
                    with session.faults_noted("Drawing the card"):
                        self._output.close(Analysis(session.recording))
            self._output = None
        return profile

    def _keep(self, profile: Profile) -> None:
        """Called before the card is drawn, so that an interrupt there loses nothing."""
