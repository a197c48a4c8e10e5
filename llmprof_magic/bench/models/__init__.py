"""Comparing models, each in a fresh process."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

from llmprof_magic.api.comparison import Comparison
from llmprof_magic.bench.driver import SweepDriver
from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.models.job import GridOptions, ModelOptions
from llmprof_magic.errors import OptionError
from llmprof_magic.options import RepeatOptions, SamplingOptions, refuse_unknown, takes

_Model = str | os.PathLike[str]


@takes(ModelOptions, GridOptions, RepeatOptions, SamplingOptions)
def compare_models(
    models: _Model | Iterable[_Model],
    *,
    executor: Executor | None = None,
    metric: str | None = None,
    progress: bool = True,
    live: bool = False,
    **options: Any,
) -> Comparison:
    """Measure each model, variant, dtype and batch size as a row. A crash is a failed row.

    Args:
        models: Hub ids or folders, of causal or encoder-decoder models; or GGUF files.
        executor: Where to start the processes. The default is here, one after another.

    `metric`, `progress` and `live` are those of `benchmark_each`.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise OptionError(
            f"The executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For a Dask client, pass what its `.get_executor(pure=False)` returns."
        )
    refuse_unknown(options, ModelOptions, GridOptions, RepeatOptions, SamplingOptions)
    grid = Grid(models, options, metric)
    experiment = functools.partial(grid.run_on, executor) if executor else grid.run
    return SweepDriver(progress=progress, card=live).compare(experiment, grid.data)
