"""Estimating a model's memory and speed from its config alone."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from llmprof_magic.api.estimate import Estimate, Estimates
from llmprof_magic.api.profile import Profile
from llmprof_magic.bench.estimate.estimator import Estimator
from llmprof_magic.bench.estimate.options import EstimateOptions
from llmprof_magic.core.threads import uninterrupted, with_cleanup
from llmprof_magic.display.progress import Progress, current_progress
from llmprof_magic.options import refuse_unknown, takes

T = TypeVar("T")


@takes(EstimateOptions)
def estimate(
    model: Any, *, like: Profile | None = None, progress: bool = True, **options: Any
) -> Estimate | Estimates:
    """Say whether a model will fit and how fast it will be, without its weights or a GPU.

    The model's real code runs in another process, on tensors that have no data. The result is a
    card and a mapping. With a list for `gpu`, `dtype` or `quantize`, it has a row for each.

    Args:
        model: A name on the hub, a folder with a config.json, a config, or a loaded model.
        like: A profile of any model that generated on your machine. It makes the estimate of
            speed more exact.
    """
    refuse_unknown(options, EstimateOptions)
    checked = EstimateOptions(**options)

    def work(shown: Progress) -> list[Estimate]:
        return [Estimate(each) for each in Estimator(model, like, shown).answers(checked)]

    rows = with_progress(work, wanted=progress)
    has_list = any(type(value) in (list, tuple) for value in options.values())
    return Estimates(rows) if has_list else rows[0]


def estimate_from_flags(model: Any, like: Any, given: Mapping[str, Any]) -> Estimate | Estimates:
    """Call `estimate` with parsed flags. A flag that was given once is a value, and not a list."""
    names = (each.name for each in fields(EstimateOptions) if each.name in given)
    options = {name: given[name] for name in names}
    for name, value in options.items():
        options[name] = value[0] if isinstance(value, list) and len(value) == 1 else value
    return estimate(model, like=like, **options)


def with_progress(work: Callable[[Progress], T], *, wanted: bool = True) -> T:
    """Call `work` with a progress display, which is taken away however the work ends."""
    shown: list[Progress] = []

    def show_and_work() -> T:
        uninterrupted(lambda: shown.append(current_progress(wanted)))
        return work(shown[0])

    def close() -> None:
        for progress in shown:
            progress.close(None)

    return with_cleanup(show_and_work, close)
