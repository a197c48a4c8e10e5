"""Comparing transformers models, each in a fresh process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from llmprof_magic.bench.functions import collecting, interrupt_explained
from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.models.job import USUAL_NEW_TOKENS
from llmprof_magic.bench.plan import Plan
from llmprof_magic.comparison import Comparison
from llmprof_magic.errors import OptionError
from llmprof_magic.views.progress import progress_here

_Model = str | os.PathLike[str]


def compare_models(
    models: _Model | Iterable[_Model],
    *,
    prompts: str | Iterable[str] | None = None,
    batch_sizes: int | Iterable[int] = 1,
    dtypes: Any = "auto",
    max_new_tokens: int = USUAL_NEW_TOKENS,
    device: Any = "auto",
    task: str = "generate",
    chat: bool = False,
    model_kwargs: Mapping[str, Any] | None = None,
    generate_kwargs: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    repeat: int | None = None,
    warmup: int = 1,
    duration: float | None = None,
    threads: int = 1,
    metric: str | None = None,
    progress: bool = True,
    live: bool = False,
    **sampling: Any,
) -> Comparison:
    """A row for each model, dtype and batch size. One that fails or crashes is a failed row.

    Args:
        models: Hub ids or folders, of causal or encoder-decoder models.
        prompts: A run reads each once. They are repeated only to fill one batch.
        dtypes: Names or torch dtypes; "auto" is the checkpoint's own.
        max_new_tokens: Every sequence gets exactly this many, greedily.
        device: "auto", "cpu", "gpu", "cuda:N" or "mps".
        task: "generate", or "forward" for bare forward passes.
        chat: Put each prompt into the model's chat template.
        model_kwargs: For `from_pretrained`. Remote code runs only with `trust_remote_code`.
        generate_kwargs: For `generate`. {"min_new_tokens": 0} lets sequences end early.
        executor: Where to start the processes. The default is here, one after another.

    The other options are those of `benchmark_each`.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise OptionError(
            f"The executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor(pure=False)."
        )
    grid = Grid(
        models,
        plan=Plan.checked(repeat, warmup, duration, threads),
        prompts=prompts,
        batch_sizes=batch_sizes,
        dtypes=dtypes,
        max_new_tokens=max_new_tokens,
        device=device,
        task=task,
        chat=chat,
        model_kwargs=model_kwargs,
        generate_kwargs=generate_kwargs,
        metric=metric,
        **sampling,
    )
    shown, results = progress_here(progress, card=live), list[Comparison]()
    with interrupt_explained(), collecting(grid.lineup, shown, results.append):
        if executor:
            grid.run_on(executor, shown)
        else:
            grid.run(shown)
    return results[0]
