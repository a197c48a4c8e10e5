"""Ruling a remedy out by a dry run, before any time is spent on loading it."""

from llmprof_magic import dryrun
from llmprof_magic.analysis.estimate import recorded
from llmprof_magic.bench.models.variants import Variant
from llmprof_magic.data.dry_runs import Batch
from llmprof_magic.data.recording import Recording
from llmprof_magic.errors import LLMProfError


def tensor_bytes(baseline: Recording, variant: Variant) -> int | None:
    """Return the peak of a variant's tensors on the baseline's largest call, if that is known."""
    calls = [(call, batch) for call in baseline.calls if (batch := recorded.prompts_of(call))]
    if not calls or variant.draft or variant.compile:
        return None
    call, batch = max(calls, key=lambda pair: _tokens_of(pair[1]))
    try:
        setup = recorded.setup_of(baseline, call)
        dtype = variant.dtype or "auto"
        # Which attention kernel ran was seen only for the baseline's dtype.
        if dtype not in ("auto", baseline.models[call.model].dtype):
            setup = setup._replace(kernels=setup.kernels._replace(math_attention=None))
        setup = setup._replace(dtype=dtype, quantize=variant.quantize, attention=variant.attention)
        return sum(dryrun.dry_run(setup, batch).peak_bytes)
    except LLMProfError:
        return None


def _tokens_of(batch: Batch) -> int:
    return batch.rows * (batch.prompt_tokens + batch.new_tokens)
