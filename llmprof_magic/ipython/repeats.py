"""Running a cell more than once: repeats, threads and sweeps."""

import functools
from typing import Any

from llmprof_magic.api.comparison import Comparison
from llmprof_magic.api.profile import Profile
from llmprof_magic.bench.repeat.runner import TrialRunner, survives
from llmprof_magic.bench.repeat.trial import Trial
from llmprof_magic.core.threads import uninterrupted
from llmprof_magic.data.recording import Recording
from llmprof_magic.display.progress import Progress
from llmprof_magic.ipython import sweep
from llmprof_magic.ipython.execute import Code, as_usage_errors
from llmprof_magic.ipython.options import MagicOptions
from llmprof_magic.options import RepeatOptions


class Repeats:
    """The runs of one cell. After `run`, `value` is the last run's last expression."""

    def __init__(
        self, shell: Any, options: MagicOptions, code: Code, local_ns: dict[str, Any] | None = None
    ) -> None:
        self._shell = shell
        self._options = options
        self._code = code
        self._driver = sweep.driver_of(shell, options, "Sweep", code.program)
        self._journal = self._driver.new_journal()
        self._namespace: dict[str, Any] = shell.user_ns if local_ns is None else local_ns
        self.value: Any = None
        given = {"repeat": 1, "warmup": 0} | options.repeat
        with as_usage_errors():
            self._points = sweep.points_of(options.cell.sweep, self._copy_of_variables())
            self._plans = [RepeatOptions.pick(point.filled_in(given)) for point in self._points]

    def run(self) -> Profile | Comparison:
        __tracebackhide__ = True
        with as_usage_errors(unless=lambda: bool(self._driver.data.rows)):
            if self._options.cell.sweep:
                return self._driver.compare(self._run_sweep)
            return self._driver.profile(self._run_once)

    def _run_once(self, progress: Progress) -> None:
        __tracebackhide__ = True
        TrialRunner(progress).run(self._begin(self._points[0], self._plans[0]))

    def _run_sweep(self, progress: Progress) -> None:
        __tracebackhide__ = True
        runner = TrialRunner(progress, len(self._points))
        rows = self._driver.data.rows
        for point, plan in zip(self._points, self._plans, strict=True):
            if rows:
                uninterrupted(lambda: progress.draw(rows[-1].recording))
            trial = self._begin(point, plan)
            survives(trial, functools.partial(runner.run, trial))
            self.value = None
            self._driver.end_row()

    def _begin(self, point: sweep.Point, plan: RepeatOptions) -> Trial:
        """Bind the point's variables until its row ends, and return its trial."""
        sampling = self._options.sampling.replace(label=point.label or self._options.sampling.label)
        if plan.threads > 1:  # Lines are not timed, as the threads share the CPU and the memory.
            trial = Trial(self._execute_on_a_copy, sampling, plan, self._journal)
        else:
            trial = Trial(self._execute, sampling, plan, self._journal, self._code.program)
        shadowed = {name: self._namespace[name] for name in point.values if name in self._namespace}

        def finish() -> Recording | None:
            for name in point.values.keys() - shadowed.keys():
                self._namespace.pop(name, None)
            self._namespace.update(shadowed)
            return trial.finish()

        self._driver.begin_row(finish, point.saved)
        self._namespace.update(point.values)
        return trial

    def _execute(self) -> None:
        __tracebackhide__ = True
        self.value = None  # Otherwise the last run's output would count in this run's memory.
        self.value = self._code.run(self._namespace)

    def _execute_on_a_copy(self) -> None:
        __tracebackhide__ = True
        self._code.run_in(self._copy_of_variables())

    def _copy_of_variables(self) -> dict[str, Any]:
        return {**self._shell.user_global_ns, **self._namespace}
