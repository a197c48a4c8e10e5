"""Running a cell more than once: repeats, threads and sweeps."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import Any

from llmprof_magic.analysis.contrast import checked_metric
from llmprof_magic.bench.functions import collecting, measure
from llmprof_magic.bench.plan import Plan
from llmprof_magic.bench.schedule import Series, survives
from llmprof_magic.bench.trial import Trial
from llmprof_magic.capture import settings
from llmprof_magic.comparison import Comparison
from llmprof_magic.errors import OptionError
from llmprof_magic.notebook import sweep
from llmprof_magic.notebook.options import Options
from llmprof_magic.notebook.run import refusals, store
from llmprof_magic.notebook.statement import Code
from llmprof_magic.profile import Profile
from llmprof_magic.recording.journal import Journal
from llmprof_magic.recording.lineup import Lineup
from llmprof_magic.views.progress import progress_here


class Repeats:
    """Making one checks the options. After `run`, `value` is the last run's last expression."""

    def __init__(
        self, shell: Any, options: Options, code: Code, local_ns: dict[str, Any] | None = None
    ) -> None:
        self._shell, self._options, self._code = shell, options, code
        self._namespace: dict[str, Any] = shell.user_ns if local_ns is None else local_ns
        self.value: Any = None
        with refusals():
            self._settings = settings.checked(**options.sampling)
            self._metric = checked_metric(options.metric)
            self._points = sweep.points_of(options.sweep, self._everything())
            self._plans = [self._plan(point) for point in self._points]

    def _everything(self) -> dict[str, Any]:
        return {**self._shell.user_global_ns, **self._namespace}

    def _plan(self, point: sweep.Point) -> Plan:
        options = self._options
        threads: object = 1 if options.threads is None else options.threads
        if isinstance(threads, str):
            swept = {setting.name: setting.value for setting in point}
            if threads not in swept:
                raise OptionError(f"--threads takes a number or a swept variable, not {threads!r}.")
            threads = swept[threads]
        return Plan.checked(options.repeat, options.warmup or 0, options.duration, threads, usual=1)

    def run(self) -> Profile | Comparison:
        __tracebackhide__ = True
        options = self._options
        shown = not options.quiet and not options.no_live
        progress = progress_here(shown, live=shown, card=not options.quiet)
        if not options.sweep:
            trial = Trial(self._work(self._plans[0]), self._settings, self._plans[0])
            with refusals(unless=lambda: trial.started):
                measure(trial, progress, self._keep)
            return self._result
        lineup = Lineup([], self._settings.label or "Sweep", self._metric)
        series = Series(progress, len(self._points))
        with (
            refusals(unless=lambda: bool(lineup.rows)),
            contextlib.closing(Journal()) as journal,
            collecting(lambda: lineup, progress, self._keep),
        ):
            for point, plan in zip(self._points, self._plans, strict=True):
                if lineup.rows:
                    progress.draw(lineup.rows[-1].recording)
                own = replace(self._settings, label=sweep.label_of(point))
                self._run_point(point, Trial(self._work(plan), own, plan, journal), series, lineup)
                journal.next_result()
        return self._result

    def _run_point(self, point: sweep.Point, trial: Trial, series: Series, lineup: Lineup) -> None:
        __tracebackhide__ = True
        try:
            with sweep.bound(point, self._namespace):
                survives(trial, functools.partial(series.run, trial))
        finally:
            self.value = None
            if trial.started:
                variables = {setting.name: setting.plain for setting in point}
                lineup.add(sweep.label_of(point), trial.recording(), variables)

    def _work(self, plan: Plan) -> Any:
        def alone() -> None:
            __tracebackhide__ = True
            self.value = None  # Or the last run's output would count in this one's memory.
            self.value = self._code.run(self._namespace)

        def on_a_copy() -> None:
            __tracebackhide__ = True
            self._code.run_in(self._everything())

        return on_a_copy if plan.threads > 1 else alone

    def _keep(self, result: Profile | Comparison) -> None:
        self._result = result
        store(self._shell, self._options, result)
