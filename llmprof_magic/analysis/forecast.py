"""The memory that another batch would need."""

from typing import Any

from llmprof_magic.analysis import sizes
from llmprof_magic.analysis.memory import breakdown
from llmprof_magic.analysis.run import Analysis
from llmprof_magic.analysis.sizes import Batch
from llmprof_magic.data.model_info import Architecture, Cache
from llmprof_magic.errors import LLMProfError


def forecast(
    analysis: Analysis, batch_size: int, prompt_tokens: int, new_tokens: int
) -> dict[str, Any]:
    """Forecast for the model and the way of decoding of the call that had the largest cache."""
    recording = analysis.recording
    calls = [call for call in recording.calls if call.cache and call.status == "ok"]
    call = max(calls, key=lambda call: call.cache.peak_bytes if call.cache else 0, default=None)
    if call is None or call.cache is None or not call.cache.peak_bytes:
        raise LLMProfError(
            "A forecast needs a profile of a generate call that finished, with a cache."
        )
    cache, shape, measured = call.cache, recording.models[call.model].shape, Batch.of(call)
    if measured is None or not sizes.follows_formula(call):
        raise LLMProfError(
            "This cache cannot be forecast: its size does not follow from the token counts, as "
            "with a draft model, a quantised cache, or input that is not text."
        )
    wanted = Batch(batch_size * call.rows_per_prompt, prompt_tokens, new_tokens)
    reserved = None
    if cache.reserved_tokens:
        reserved = (1 if cache.encoder_token_bytes else prompt_tokens) + new_tokens - 1
        reserved += cache.spare_tokens
    memory = breakdown(analysis)
    peak_bytes = fits = None
    # A run that ran out of memory has the peak of a call that never finished.
    if shape and memory.peak_bytes and not recording.out_of_memory:
        before = _working_bytes(shape, cache, measured, cache.reserved_tokens)
        base = max(memory.peak_bytes - before, memory.resident_weights_bytes)
        peak_bytes = base + _working_bytes(shape, cache, wanted, reserved)
    others = memory.other_processes_bytes or memory.unattributed_bytes or 0
    room = memory.limit_bytes and memory.limit_bytes - others
    if peak_bytes and room:
        fits = peak_bytes <= room
    return {
        "kv_cache_bytes": sizes.cache_peak(cache, wanted, reserved),
        "peak_bytes": peak_bytes,
        "available_bytes": room,
        "fits": fits,
    }


def _working_bytes(shape: Architecture, cache: Cache, batch: Batch, reserved: int | None) -> int:
    """Return what a call needs beyond the weights: the more of its first step and its last."""
    first = sizes.cache_after(cache, batch._replace(new_tokens=1), reserved)
    last = sizes.cache_after(cache, batch, reserved)
    # An encoder has finished before the decoder's cache exists.
    reading = sizes.prefill_bytes(shape, batch) + (0 if cache.encoder_token_bytes else first)
    return max(reading, last + sizes.decode_bytes(shape, batch, last))
