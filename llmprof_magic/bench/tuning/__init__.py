"""Searching for the best way to run a model on this machine."""

from typing import Any

from llmprof_magic.api.comparison import Comparison
from llmprof_magic.bench.driver import SweepDriver
from llmprof_magic.bench.models.job import ModelOptions
from llmprof_magic.bench.tuning.options import TuneOptions
from llmprof_magic.bench.tuning.search import Search
from llmprof_magic.options import RepeatOptions, SamplingOptions, refuse_unknown, takes


@takes(TuneOptions, ModelOptions, RepeatOptions, SamplingOptions)
def tune(
    model: Any,
    *,
    dtype: Any = None,
    batch_size: int | None = None,
    progress: bool = True,
    live: bool = False,
    **options: Any,
) -> Comparison:
    """Try the remedies that suit this machine, and find the best that keeps the model's quality.

    The result's `best` is the winner's label, and its `code` sets the winner up. After an
    interrupt, `history()[-1]` has the best so far.

    Args:
        model: A hub id, a folder or a GGUF file. Of a loaded model, its name and dtype are used.
        dtype: The dtype of the unchanged model. The default is the checkpoint's own.
        batch_size: The batch size to tune for. The default is 1.
    """
    refuse_unknown(options, TuneOptions, ModelOptions, RepeatOptions, SamplingOptions)
    if name := getattr(model, "name_or_path", None):
        dtype = dtype or (None if "dtypes" in options else model.dtype)
        model = name
    single = {"dtypes": dtype, "batch_sizes": batch_size}
    search = Search(model, options | {k: v for k, v in single.items() if v is not None})
    return SweepDriver(progress=progress, card=live).compare(search.run, search.data)
