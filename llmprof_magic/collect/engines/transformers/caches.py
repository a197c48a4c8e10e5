"""Measuring a KV cache. It reads shapes and sizes only, so it never waits for a device."""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from llmprof_magic.collect.engines.transformers.models import pieces_of
from llmprof_magic.data.model_info import Cache

_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
_KEYS_AND_VALUES = ("keys", "values", "key_cache", "value_cache")
_STATES = ("conv_states", "recurrent_states", "ssm_states", "conv_cache", "linear_cache")
_MAX_DEPTH = 12  # Of the containers inside a cache, which may refer to each other.


class _CacheTensor(NamedTuple):
    """One tensor of a cache, and the settings of the layer that holds it."""

    name: str
    shape: tuple[int, ...]
    element_bytes: int
    storages: dict[tuple[str, int], int]
    """The bytes that it keeps alive, by device and storage. A view keeps its whole base."""
    window: int
    capacity: int
    cross: bool
    has_gradients: bool


class Survey(NamedTuple):
    """A cache at one moment: its tensors by their paths, and the new tokens by then."""

    tensors: dict[tuple[object, ...], _CacheTensor]
    new_tokens: int

    def bytes_on(self, device: str = "") -> int:
        return sum(size for place, size in self._by_device().items() if place.startswith(device))

    def card_shares(self) -> tuple[tuple[str, float], ...]:
        sizes = self._by_device()
        cards = sorted(place for place in sizes if place.startswith("cuda"))
        return tuple((card, sizes[card] / sizes.total()) for card in cards if sizes[card])

    def _by_device(self) -> Counter[str]:
        storages = {
            key: size for each in self.tensors.values() for key, size in each.storages.items()
        }
        sizes: Counter[str] = Counter()
        for (place, _), size in storages.items():
            sizes[place] += size
        return sizes


def cache_in(holder: object) -> Any:
    """Return the cache among the arguments or the outputs of a model, if there is one."""
    found = (holder.get(name) for name in _NAMES) if isinstance(holder, Mapping) else ()
    return next((cache for cache in found if cache is not None), None)


def length_of(cache: Any) -> int:
    """Return the tokens that a cache holds. One of recurrent layers alone has no length."""
    with contextlib.suppress(AttributeError, ValueError, LookupError, TypeError, StopIteration):
        return int(cache.get_seq_length())
    return 0


def is_plain(cache: Any) -> bool:
    """Return whether a cache only ever appends keys and values, so one measurement is enough."""
    layers = getattr(cache, "layers", None)
    names = {type(each).__name__ for each in (cache, *(layers or ()))}
    return names == {"DynamicCache", "DynamicLayer"}


def one_token_later(plain: Cache) -> Cache:
    added = plain.rows * plain.token_bytes
    host_bytes = plain.host_bytes and plain.host_bytes + added
    return replace(plain, peak_bytes=plain.peak_bytes + added, host_bytes=host_bytes)


def survey(cache: Any, new_tokens: int = 0) -> Survey:
    return Survey(dict(_walk(cache, (), None, _MAX_DEPTH)), new_tokens)


def _walk(holder: Any, path: tuple[object, ...], layer: Any, depth: int) -> Iterator[Any]:
    torch = sys.modules["torch"]
    if isinstance(holder, torch.Tensor):
        if holder.ndim > 1 and holder.numel():  # Other tensors are counters, or unused.
            yield path, _describe_tensor(holder, path, layer)
    elif not depth or isinstance(holder, torch.nn.Module):
        return
    elif isinstance(holder, list | tuple | dict):
        for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            yield from _walk(item, (*path, key), layer, depth - 1)
    elif any(
        kind.__name__.endswith(("Cache", "Layer", "LayerMixin")) for kind in type(holder).__mro__
    ):
        yield from _walk(vars(holder), path, holder, depth - 1)


def _describe_tensor(tensor: Any, path: tuple[object, ...], layer: Any) -> _CacheTensor:
    storages = (piece.untyped_storage() for piece in pieces_of(tensor))
    capacity = vars(layer).get("max_cache_len") or 0 if layer is not None else 0
    sliding = getattr(layer, "is_sliding", False) is True
    return _CacheTensor(
        name=next((key for key in reversed(path) if isinstance(key, str)), ""),
        shape=tuple(tensor.shape),
        element_bytes=tensor.element_size(),
        storages={(str(each.device), each._cdata): each.nbytes() for each in storages},
        window=(getattr(layer, "sliding_window", None) or capacity) if sliding else 0,
        capacity=capacity,
        cross="cross_attention_cache" in path,
        has_gradients=tensor.requires_grad,
    )


def describe_cache(
    cache: Any, rows: int, new_tokens: int = 0, earlier: Survey | None = None, longest: int = 0
) -> Cache | None:
    """Measure a cache, or return None if no tensor is found in it.

    `earlier` is the same cache at a shorter length, and shows which tensors grow. `longest` is the
    length that `generate` was allowed to reach.
    """
    now = survey(cache, new_tokens)
    if not now.tensors:
        return None
    by_window: Counter[int] = Counter()
    encoder_bytes = state_bytes = 0
    unexplained, counted = None, set[tuple[str, int]]()
    length = length_of(cache) if is_plain(cache) else 0
    for path, held in now.tensors.items():
        if counted >= held.storages.keys() and held.name not in _KEYS_AND_VALUES:
            continue  # Another name for the same tensor.
        counted |= held.storages.keys()
        before = earlier.tensors.get(path) if earlier else None
        grown = new_tokens - earlier.new_tokens if earlier else 0
        size = held.element_bytes * math.prod(held.shape) // max(rows, 1)
        axis = _token_axis(held, before, grown)
        if _has_own_length(held, length):
            unexplained = unexplained or "keys and values of another length than the text's"
        if axis is not None and held.cross:
            encoder_bytes += size // held.shape[axis]
        elif axis is not None:
            by_window[held.window] += size // held.shape[axis]
        elif _is_state(held, before, grown):
            state_bytes += sum(held.storages.values()) // max(rows, 1)
        else:
            unexplained = unexplained or held.name or "tensors"
    reserved = (
        max(held.capacity for held in now.tensors.values() if not held.cross) if by_window else 0
    )
    quantised = _quantised_token_bytes(cache, now, rows)
    return Cache(
        peak_bytes=max(now.bytes_on(), earlier.bytes_on() if earlier else 0),
        rows=rows,
        token_bytes=by_window.pop(0, 0),
        windows=tuple(sorted(by_window.items())),
        encoder_token_bytes=encoder_bytes,
        state_bytes=state_bytes,
        reserved_tokens=reserved or None,
        spare_tokens=int(reserved == longest > 0),
        host_bytes=now.bytes_on("cpu"),
        unexplained="quantised keys and values" if quantised else unexplained,
        quantised_token_bytes=quantised,
        card_shares=now.card_shares(),
        has_gradients=any(held.has_gradients for held in now.tensors.values()),
    )


def _has_own_length(held: _CacheTensor, length: int) -> bool:
    """A plain cache's layer may hold a picture's keys and values, which do not grow."""
    return bool(length) and held.name in _KEYS_AND_VALUES and held.shape[-2] != length


def _token_axis(held: _CacheTensor, before: _CacheTensor | None, grown: int) -> int | None:
    """Return the tensor's sequence axis, if it has one."""
    if held.name in _KEYS_AND_VALUES and len(held.shape) == 4:
        return 2
    if held.name in _STATES:
        return None
    if held.capacity and held.shape[1:].count(held.capacity) == 1:
        return held.shape.index(held.capacity, 1)
    if before and grown and len(before.shape) == len(held.shape):
        changes = [new - old for old, new in zip(before.shape, held.shape, strict=True)]
        if sorted(changes) == [0] * (len(changes) - 1) + [grown]:
            return changes.index(grown)
    return None


def _is_state(held: _CacheTensor, before: _CacheTensor | None, grown: int) -> bool:
    """Return whether it is a fixed-size state. An unknown tensor may only grow now and then."""
    steady = bool(before and grown and before.shape == held.shape)
    return held.name in _STATES or (steady and not held.name)


def _quantised_token_bytes(cache: Any, now: Survey, rows: int) -> int | None:
    """Return the bytes of a quantised token. The most recent tokens are not quantised."""
    packed = {
        p: h for p, h in now.tensors.items() if any(str(k).startswith("_quantized") for k in p)
    }
    if not packed:
        return None
    recent = max((h.shape[2] for h in now.tensors.values() if h.name == "keys"), default=0)
    return round(Survey(packed, 0).bytes_on() / (rows * (int(cache.get_seq_length()) - recent)))
