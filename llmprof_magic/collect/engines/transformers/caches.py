"""Measuring a KV cache. It reads shapes and sizes only, so it never waits for a device."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from llmprof_magic.collect.engines.transformers.models import pieces_of
from llmprof_magic.data.model_info import Cache

_NAMES = ("cache", "past_key_values", "cache_params")


def cache_in(holder: object) -> Any:
    """Return the cache among the arguments or the outputs of a model, if there is one."""
    found = (holder.get(name) for name in _NAMES) if isinstance(holder, Mapping) else ()
    return next((cache for cache in found if cache is not None), None)


def _tensors(holder: Any, depth: int = 10) -> Iterator[Any]:
    if isinstance(holder, sys.modules["torch"].Tensor):
        if holder.ndim > 1:  # The others are counters.
            yield from pieces_of(holder)
    elif depth and isinstance(holder, list | tuple | dict):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(item, depth - 1)
    elif depth and type(holder).__name__.endswith(("Cache", "Layer")):
        yield from _tensors(vars(holder), depth - 1)


def held_bytes(cache: Any) -> int:
    """Return the size of a cache's storages. A view of a longer tensor keeps all of it alive."""
    storages = (tensor.untyped_storage() for tensor in _tensors(cache))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def describe_cache(cache: Any, rows: int, earlier_bytes: int = 0, longest: int = 0) -> Cache:
    """Measure a cache. `longest` is the length that `generate` was allowed to reach."""
    by_window: Counter[int] = Counter()
    reserved = state_bytes = 0
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        size = getattr(layer, "max_cache_len", None) or 0
        sliding = getattr(layer, "is_sliding", False)
        by_window[(getattr(layer, "sliding_window", None) or size) if sliding else 0] += (
            _token_bytes(layer)
        )
        reserved = max(reserved, size)
        state_bytes += held_bytes([v for k, v in vars(layer).items() if k.endswith("_states")])
    cross = getattr(getattr(cache, "cross_attention_cache", None), "layers", ())
    return Cache(
        peak_bytes=max(held_bytes(cache), earlier_bytes),
        rows=rows,
        token_bytes=by_window.pop(0, 0),
        windows=tuple(sorted(by_window.items())),
        encoder_token_bytes=sum(map(_token_bytes, cross)),
        state_bytes=state_bytes // max(rows, 1),
        reserved_tokens=reserved or None,
        spare_tokens=int(reserved == longest > 0),
    )


def _token_bytes(layer: Any) -> int:
    pair: list[Any] = [getattr(layer, name, None) for name in ("keys", "values")]
    return sum(
        t.shape[1] * t.shape[3] * t.element_size() for t in pair if getattr(t, "ndim", 0) == 4
    )
