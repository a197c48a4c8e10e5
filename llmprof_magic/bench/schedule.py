"""The order of runs, and telling the user how far they have come."""

from __future__ import annotations

import functools
import gc
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from llmprof_magic.bench.trial import Trial
from llmprof_magic.capture import overhead, torch_cuda
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.recording.lineup import Lineup
from llmprof_magic.views.progress import Progress, Update

_UPDATE_S = 0.5
_SHORTEST_BLOCK_S = 2.0


@dataclass
class Series:
    """Trials that follow one another, as the points of a sweep do."""

    progress: Progress
    length: int = 1
    done: int = 0
    _finished_s: list[float] = field(default_factory=list)
    _told_at: float = 0.0

    def run(self, trial: Trial) -> None:
        """Warm it up and measure it. Its error is raised."""
        __tracebackhide__ = True
        plan, start = trial.plan, time.perf_counter()

        def warming() -> bool:
            self._tell(trial, start)
            return trial.warmups < plan.warmup

        def measuring() -> bool:
            self._tell(trial, start)
            return trial.measured_s < pause_at_s and not plan.is_met(trial.runs, trial.measured_s)

        try:
            self._told_at = 0.0
            if warming():
                trial.block(warming, warm=True)
            while not plan.is_met(trial.runs, trial.measured_s):
                if trial.runs:
                    self.progress.draw(trial.recording())
                # Blocks grow with the trial, so that redraws stay a small part of it.
                block_s = max(_SHORTEST_BLOCK_S, 0.2 * trial.measured_s)
                pause_at_s = trial.measured_s + block_s if self.progress.draws else float("inf")
                trial.block(measuring)
            self._finished_s.append(time.perf_counter() - start)
        except KeyboardInterrupt:
            trial.interrupted = True
            raise
        finally:
            self.done += 1
            trial.close()

    def _tell(self, trial: Trial, start: float) -> None:
        if (now := time.perf_counter()) - self._told_at < _UPDATE_S:
            return
        self._told_at = now
        with overhead.charged():
            share, left_s = _standing([trial], trial.measured_s)
            if left_s is not None:
                lengths_s = self._finished_s or [now - start + left_s]
                left_s += (self.length - self.done - 1) * sum(lengths_s) / len(lengths_s)
            name = trial.settings.label or ""
            if self.length > 1:
                name += f" ({self.done + 1} of {self.length})"
            text = ": ".join(filter(None, [name, _stage(trial)]))
            self.progress.say(Update(text, (self.done + share) / self.length, left_s))


def interleave(trials: Mapping[str, Trial], progress: Progress, lineup: Lineup) -> None:
    """A run of each in turn, forwards and then backwards (ABBA), so that drift hits all alike.

    One that fails drops out. The rows go into `lineup`, even after an interrupt.
    """
    alive, rounds = list(trials.values()), 0
    plan, spent_s, told_at = alive[0].plan, 0.0, 0.0
    try:
        while alive and not plan.is_met(rounds - plan.warmup, spent_s):
            start, size, warm = time.perf_counter(), len(alive), rounds < plan.warmup
            if start - told_at >= _UPDATE_S:
                told_at = start
                progress.say(Update(_stage(alive[0]), *_standing(alive, spent_s)))
            for trial in alive[:: -1 if (rounds - plan.warmup) % 2 else 1]:
                if not survives(trial, functools.partial(trial.block, lambda: False, warm=warm)):
                    alive.remove(trial)
            spent_s += 0.0 if warm else (time.perf_counter() - start) / size
            rounds += 1
    except KeyboardInterrupt:
        for trial in alive:
            trial.interrupted = True
        raise
    finally:
        key = uuid.uuid4().hex
        for label, trial in trials.items():
            trial.close()
            if trial.started:
                lineup.add(label, trial.recording(), {})
                lineup.rows[-1].recording.interleaving = key


def survives(trial: Trial, run: Callable[[], None]) -> bool:
    """False if the user's code failed; what it held is then freed for the next trial."""
    try:
        run()
    except Exception as error:
        if isinstance(error, OptionError) and not trial.started:
            raise
        print(f"{trial.settings.label} failed: {describe(error)}", file=sys.stderr)
    else:
        return True
    free_memory()
    return False


def free_memory() -> None:
    gc.collect()
    if cuda := torch_cuda.running():
        cuda.empty_cache()


def _stage(trial: Trial) -> str:
    plan = trial.plan
    if trial.warmups < plan.warmup:
        return f"warm-up {trial.warmups + 1} of {plan.warmup}"
    if plan.duration_s:
        return f"run {trial.runs + 1:,}"
    return f"run {min(trial.runs + 1, plan.repeat):,} of {plan.repeat:,}"


def _standing(trials: Sequence[Trial], spent_s: float) -> tuple[float, float | None]:
    """The share that is done, and the seconds left once a run has shown how long one takes."""
    first, plan = trials[0], trials[0].plan
    share = (first.warmups + first.runs) / (plan.warmup + plan.repeat)
    if plan.duration_s:
        share = min(share, spent_s / plan.duration_s)
    lengths_s = [t.measured_s / t.runs if t.runs else t.last_run_s for t in trials]
    if None in lengths_s:
        return share, None
    round_s = sum(filter(None, lengths_s))
    measuring_s = max(
        (plan.repeat - first.runs) * round_s, (plan.duration_s - spent_s) * len(trials)
    )
    return min(share, 1.0), (plan.warmup - first.warmups) * round_s + max(measuring_s, 0.0)
