"""How large a measured cache is, for a batch of a given size."""

from llmprof_magic.data.dry_runs import Batch
from llmprof_magic.data.inference import Call
from llmprof_magic.data.model_info import Cache


def decoder_positions(cache: Cache, batch: Batch) -> int:
    """Return the length of the decoder's sequence, without the last token, which is not read."""
    # The decoder of an encoder-decoder begins with its start token alone.
    return (1 if cache.encoder_token_bytes else batch.prompt_tokens) + batch.new_tokens - 1


def cache_after(cache: Cache, batch: Batch, reserved_tokens: int | None = None) -> int:
    """Return a cache's size after generating."""
    rows, prompt, new = batch
    held = reserved_tokens or decoder_positions(cache, batch)
    # A sliding window is a view of the whole prompt's tensor, which stays until the next step.
    whole = new == 1 and not reserved_tokens
    windows = sum(size * (held if whole else min(held, window)) for window, size in cache.windows)
    fixed = cache.encoder_token_bytes * prompt + cache.state_bytes
    return rows * (cache.token_bytes * held + windows + fixed)


def cache_peak(cache: Cache, batch: Batch, reserved_tokens: int | None = None) -> int:
    moments = (batch, batch._replace(new_tokens=1))
    return max(cache_after(cache, moment, reserved_tokens) for moment in moments)


def follows_formula(call: Call) -> bool:
    """Return whether `cache_peak` gives exactly what was measured, and so can be relied on."""
    batch = call.batch
    cache = call.cache
    if batch is None or cache is None or cache.unexplained:
        return False
    return cache_peak(cache, batch, cache.reserved_tokens) == cache.peak_bytes
