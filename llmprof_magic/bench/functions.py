"""Benchmarks of Python functions."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from llmprof_magic.analysis.contrast import checked_metric
from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.bench.plan import Plan
from llmprof_magic.bench.schedule import Series, interleave
from llmprof_magic.bench.trial import Trial
from llmprof_magic.capture import settings
from llmprof_magic.comparison import Comparison, contrast_of
from llmprof_magic.errors import OptionError
from llmprof_magic.profile import Profile, recording_of
from llmprof_magic.recording.lineup import Lineup
from llmprof_magic.results import history, remember
from llmprof_magic.views.progress import Progress, progress_here


def benchmark(
    fn: Callable[[], object],
    *,
    repeat: int | None = None,
    warmup: int = 1,
    duration: float | None = None,
    threads: int = 1,
    progress: bool = True,
    live: bool = False,
    **sampling: Any,
) -> Profile:
    """Profile repeated calls of `fn`. If one raises, so does this; `history()` has the profile.

    Args:
        repeat: Measured runs. The default is 5, or as many as `duration` takes.
        warmup: Runs before them, which stay out of the figures.
        duration: Go on until the measured runs have taken this many seconds.
        threads: Call `fn` on this many threads at once; a run ends when all have returned.
        progress: Show the progress and the time left, in a notebook or on a terminal.
        live: Also show the chart between runs, and the card at the end.
        sampling: As for `Profiler`: `label`, `interval`, `gpus` and so on.
    """
    __tracebackhide__ = True
    plan = Plan.checked(repeat, warmup, duration, threads)
    trial = Trial(_checked_function(fn), settings.checked(**sampling), plan)
    results: list[Profile] = []
    with interrupt_explained():
        measure(trial, progress_here(progress, live=live, card=live), results.append)
    return results[0]


def benchmark_each(
    candidates: Mapping[str, Callable[[], object]],
    *,
    repeat: int | None = None,
    warmup: int = 1,
    duration: float | None = None,
    threads: int = 1,
    metric: str | None = None,
    progress: bool = True,
    live: bool = False,
    **sampling: Any,
) -> Comparison:
    """Compare functions, by label. Their runs take turns (ABBA), and the intervals are paired.

    The options are those of `benchmark`, for each function, and `metric` is that of `compare`.
    A function that raises becomes a failed row.
    """
    if not isinstance(candidates, Mapping) or not candidates:
        raise OptionError("benchmark_each needs a mapping from labels to functions.")
    plan, shared = Plan.checked(repeat, warmup, duration, threads), settings.checked(**sampling)
    lineup = Lineup([], shared.label or "Comparison", checked_metric(metric))
    trials = {}
    for key, fn in candidates.items():
        if (label := str(key)) in trials:
            raise OptionError(f"Two functions have the label {label!r}.")
        own = replace(shared, label=settings.checked_label(label))
        trials[label] = Trial(_checked_function(fn), own, plan)
    shown, results = progress_here(progress, card=live), list[Comparison]()
    with interrupt_explained(), collecting(lambda: lineup, shown, results.append):
        interleave(trials, shown, lineup)
    return results[0]


def _checked_function(fn: object) -> Callable[[], object]:
    if not callable(fn):
        raise OptionError(
            f"A benchmark needs a function, not a {type(fn).__name__}. Write lambda: ... around it."
        )
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(fn) for test in lazy):
        raise OptionError(
            "Calling an async or generator function runs nothing; wrap it in one that does."
        )
    return fn


def measure(trial: Trial, progress: Progress, keep: Callable[[Profile], None]) -> None:
    """Run one trial. However it ends, its profile is kept before the card is drawn."""
    __tracebackhide__ = True
    profile = None
    try:
        Series(progress).run(trial)
    finally:
        try:
            if trial.started:
                profile = Profile(trial.recording())
                remember(profile)
                keep(profile)
        finally:
            progress.close(Analysis(recording_of(profile)) if profile else None)


@contextlib.contextmanager
def collecting(
    lineup_of: Callable[[], Lineup], progress: Progress, keep: Callable[[Comparison], None]
) -> Iterator[None]:
    """However the block ends, the rows that have finished are kept."""
    __tracebackhide__ = True
    comparison = None
    try:
        yield
    finally:
        try:
            if (lineup := lineup_of()).rows:
                comparison = Comparison(lineup)
                remember(comparison)
                keep(comparison)
        finally:
            progress.close(contrast_of(comparison) if comparison else None)


@contextlib.contextmanager
def interrupt_explained() -> Iterator[None]:
    """A call that is interrupted returns nothing, so say where its result went."""
    before = history()[-1:]
    try:
        yield
    except KeyboardInterrupt:
        if history()[-1:] != before:
            print("What had finished is in llmprof_magic.history()[-1].", file=sys.stderr)
        raise
