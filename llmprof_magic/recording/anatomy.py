"""The sizes of a model and of its cache, and a device's speed. Part of the saved format."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """What a token costs a decoder."""

    layers: int
    hidden: int
    feed_forward: int
    heads: int
    head_size: int
    vocabulary: int
    element_bytes: int
    multiplied: int
    """The weights that multiply each token, apart from the output layer's."""
    read_bytes: int
    """The weights that a step reads: all but the tables that it only looks a row up in."""
    experts: bool = False
    encoder: bool = False
    eager_attention: bool = False
    """The scores of every pair of tokens are held at once."""


@dataclass(frozen=True)
class Cache:
    """A KV cache as it was found. Sizes other than the peak are for one row."""

    peak_bytes: int
    rows: int
    token_bytes: int = 0
    """Of the layers that keep every token."""
    windows: tuple[tuple[int, int], ...] = ()
    """For sliding-window layers: the tokens that they keep, and their bytes a token."""
    encoder_token_bytes: int = 0
    state_bytes: int = 0
    """Of recurrent layers, which does not grow."""
    reserved_tokens: int | None = None
    """Of a static cache, from the start."""
    spare_tokens: int = 0
    """Those of them that even the longest output would not have used."""


@dataclass(frozen=True)
class Calibration:
    device: str
    dtype: str
    bytes_per_s: float
    flops_per_s: float
    fast_cache_bytes: int | None = None
    """The processor's last level of cache."""
