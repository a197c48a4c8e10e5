"""Running trials one after another or interleaved, and reporting their progress."""

import functools
import gc
import math
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from llmprof_magic.bench import scheduler
from llmprof_magic.bench.repeat.trial import Trial
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.interrupts import call_deferring
from llmprof_magic.core.threads import uninterrupted, with_cleanup
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.errors import OptionError, describe

_UPDATE_EVERY_S = 0.5
_SHORTEST_BLOCK_S = 2.0
# A block lasts this share of the time measured so far, so that redraws become rarer.
_BLOCK_SHARE = 0.2


@dataclass
class TrialRunner:
    """Runs `length` trials one after another, and estimates the time left for all of them."""

    progress: Progress
    length: int = 1
    _index: int = -1
    _durations_s: list[float] = field(default_factory=list)
    _reported_at: float = -math.inf

    def run(self, trial: Trial) -> None:
        """Warm a trial up, measure it and close it. An error of the user's code is raised."""
        __tracebackhide__ = True
        self._index += 1
        self._reported_at = -math.inf
        with_cleanup(functools.partial(self._run_blocks, trial), trial.close)

    def _run_blocks(self, trial: Trial) -> None:
        __tracebackhide__ = True
        plan = trial.plan
        start = Clock.now()

        def warming() -> bool:
            self._report_if_due(trial, start)
            return trial.warmups < plan.warmup

        def measuring() -> bool:
            self._report_if_due(trial, start)
            return trial.measured_s < pause_at_s and not plan.is_met(trial.runs, trial.measured_s)

        if warming():
            trial.run_block(warming, warmup=True)
        while not plan.is_met(trial.runs, trial.measured_s):
            if trial.runs:
                uninterrupted(lambda: self.progress.draw(trial.recording()))
            block_s = max(_SHORTEST_BLOCK_S, _BLOCK_SHARE * trial.measured_s)
            pause_at_s = trial.measured_s + block_s if self.progress.draws else math.inf
            trial.run_block(measuring)
        self._durations_s.append(Clock.now() - start)

    def _report_if_due(self, trial: Trial, start: float) -> None:
        if (now := Clock.now()) - self._reported_at >= _UPDATE_EVERY_S:
            self._reported_at = now
            uninterrupted(lambda: self._report(trial, now - start))

    def _report(self, trial: Trial, elapsed_s: float) -> None:
        with overhead.charged():
            share, left_s = _share_and_time_left([trial], trial.measured_s)
            if left_s is not None:
                durations_s = self._durations_s or [elapsed_s + left_s]
                left_s += (self.length - self._index - 1) * sum(durations_s) / len(durations_s)
            name = trial.sampling.label or ""
            if self.length > 1:
                name += f" ({self._index + 1} of {self.length})"
            text = ": ".join(filter(None, [name, _stage(trial)]))
            self.progress.update(Update(text, (self._index + share) / self.length, left_s))


def interleave(trials: Sequence[Trial], progress: Progress) -> None:
    """Let trials with the same plan take turns, one run each. A trial that fails drops out."""
    key = uuid.uuid4().hex
    for trial in trials:
        trial.interleaving = key
    alive = list(trials)
    plan = trials[0].plan
    spent_each_s = 0.0
    reported_at = -math.inf
    for number, order in scheduler.rounds(alive, plan.warmup):
        if plan.is_met(number, spent_each_s):
            return
        start = Clock.now()
        if start - reported_at >= _UPDATE_EVERY_S:
            reported_at = start
            update = Update(_stage(alive[0]), *_share_and_time_left(alive, spent_each_s))
            uninterrupted(functools.partial(progress.update, update))
        for trial in order:
            if not survives(trial, functools.partial(trial.run_block, warmup=number < 0)):
                alive.remove(trial)
        # This includes the gaps between runs, or a quick function would need a great many sessions.
        if number >= 0:
            spent_each_s += (Clock.now() - start) / len(order)


def survives(trial: Trial, run: Callable[[], None]) -> bool:
    """Call `run`. If the user's code fails, say so, free the memory it held and return False."""
    try:
        run()
    except Exception as error:
        if isinstance(error, OptionError) and not trial.started:
            raise
        print(f"{trial.sampling.label} failed: {describe(error)}", file=sys.stderr)
    else:
        return True
    free_memory()
    return False


def free_memory() -> None:
    call_deferring(gc.collect)
    if cuda := torch_cuda.running():
        cuda.empty_cache()


def _stage(trial: Trial) -> str:
    plan = trial.plan
    if trial.warmups < plan.warmup:
        return f"warm-up {trial.warmups + 1} of {plan.warmup}"
    if plan.duration:
        return f"run {trial.runs + 1:,}"
    return f"run {min(trial.runs + 1, plan.min_runs):,} of {plan.min_runs:,}"


def _share_and_time_left(trials: Sequence[Trial], spent_s: float) -> tuple[float, float | None]:
    """Return the share that is done, and the seconds left (None until a run has been timed)."""
    first = trials[0]
    plan = first.plan
    share = (first.warmups + first.runs) / (plan.warmup + plan.min_runs)
    if plan.duration:
        share = min(share, spent_s / plan.duration)
    runs_s = [each.measured_s / each.runs if each.runs else each.last_run_s for each in trials]
    if None in runs_s:
        return share, None
    round_s = sum(filter(None, runs_s))
    measuring_s = max(
        (plan.min_runs - first.runs) * round_s, ((plan.duration or 0) - spent_s) * len(trials)
    )
    return min(share, 1.0), (plan.warmup - first.warmups) * round_s + max(measuring_s, 0.0)
