"""The options of `tune`, and the job that measures the unchanged model."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmprof_magic.analysis.compare.comparison import checked_metric
from llmprof_magic.bench.models.job import Job, ModelOptions
from llmprof_magic.bench.models.names import UNCHANGED, checked_model, is_gguf
from llmprof_magic.bench.models.variants import Variant
from llmprof_magic.collect.sensors import all_metrics
from llmprof_magic.data.notes import Note
from llmprof_magic.errors import OptionError
from llmprof_magic.options import Options, RepeatOptions, SamplingOptions, checked_amount, option

_MAX_BATCHES = 3
# By default each row is measured briefly, so that there is time for more remedies.
_BRIEF_RUNS = {"repeat": 2, "duration": 2.0}


def _limit(limit: object) -> int | None:
    return None if limit is None else max(int(checked_amount("memory_limit_bytes", limit)), 1)


@dataclass(frozen=True, kw_only=True)
class TuneOptions(Options):
    """The goal of a search, and its limits."""

    goal: str = option(
        "output_tokens_per_s",
        lambda goal: checked_metric(goal, all_metrics()) or "output_tokens_per_s",
        "The summary key to improve. Default: output_tokens_per_s.",
        "--goal KEY",
    )
    memory_limit_bytes: int | None = option(
        None,
        _limit,
        "The most memory that a run may take at its peak, on the model's device.",
        "--memory-limit-bytes N",
        float,
    )
    budget_s: float = option(
        180,
        functools.partial(checked_amount, "budget_s"),
        "The seconds that the search may take, within 5%. Default: 180.",
        "--budget-s --budget S",
        float,
    )


def baseline_job(model: object, given: Mapping[str, Any]) -> tuple[Job, list[Note]]:
    """Check the options of a search. Return its first job, and a note if prompts were left out."""
    name = checked_model(model)
    options = ModelOptions.pick(given)
    sampling = SamplingOptions.pick(given)
    if len(options.dtypes) > 1 or len(options.batch_sizes) > 1:
        raise OptionError("Tuning takes one dtype and one batch size.")
    if TuneOptions.pick(given).goal == "cost_per_million_tokens" and not sampling.price_per_hour:
        raise OptionError("The goal cost_per_million_tokens needs price_per_hour.")
    notes = []
    if len(options.prompts) > (most := _MAX_BATCHES * options.batch_sizes[0]):
        message = f"To save time, only the first {most} of {len(options.prompts):,} prompts ran."
        notes.append(Note("prompts_limited", message))
        options = options.replace(prompts=options.prompts[:most])
    plan = RepeatOptions.pick(given)
    if not (plan.repeat or plan.duration):
        plan = plan.replace(**_BRIEF_RUNS)
    variant = Variant(dtype=None if is_gguf(name) else options.dtypes[0])
    job = Job(name, variant, options, plan, sampling, options.batch_sizes, UNCHANGED, scored=True)
    return job, notes
