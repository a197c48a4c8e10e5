"""Descriptions of a model, of its cache, and of a device's speed. Part of the saved format."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal


@dataclass(frozen=True)
class Architecture:
    """The sizes that decide what a token costs a decoder."""

    layers: int
    hidden: int
    feed_forward: int
    heads: int
    head_size: int
    vocabulary: int
    element_bytes: int
    multiplied: int
    """The number of weights that multiply each token, apart from the output layer's."""
    read_bytes: int
    """The weights that a step reads: all but the embedding tables."""
    experts: bool = False
    encoder: bool = False
    positions: int | None = None
    """The longest sequence that it takes."""
    recurrent: bool = False
    # Only older files have these three, which stay so that such a file is saved again whole.
    eager_attention: bool = False
    unusual: str | None = None
    key_value_heads: int | None = None
    math_attention: Literal["never", "unpadded", "always"] = "never"
    """For which batches torch has no fused attention kernel on its card, and holds every score."""


@dataclass(frozen=True)
class Model:
    name: str
    """Its id on the hub or its folder, else the name of its class."""
    dtype: str | None = None
    device: str | None = None
    shape: Architecture | None = None
    weights_bytes: int | None = None
    library: str | None = None
    """What runs its forward passes."""
    config: str | None = None
    """Its transformers config as JSON, if it generates. A dry run builds the model from this."""
    placement: tuple[tuple[str, str], ...] = ()
    """The device of each module, if it is split."""

    @property
    def is_split(self) -> bool:
        """Whether it is spread over several devices."""
        return "," in (self.device or "")

    @property
    def has_checkpoint(self) -> bool:
        """Whether it generates, and loading the hub id or folder of its name would give it again.

        A quantised one may have been made from a checkpoint that is several times as large.
        """
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            config = json.loads(self.config or "{}")
            is_quantised = bool(config.get("quantization_config"))
            return bool(config.get("_name_or_path") == self.name) and not is_quantised
        return False

    @property
    def cuda_devices(self) -> list[str]:
        return [place for place in (self.device or "").split(", ") if place.startswith("cuda:")]

    @property
    def short_name(self) -> str:
        """A hub id as it is, or the last folder of a path."""
        if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name):
            return self.name
        return PureWindowsPath(self.name).name or self.name  # It splits at either slash.


@dataclass(frozen=True)
class Cache:
    """The measured sizes of a KV cache. All but the peak are for one row of the batch."""

    peak_bytes: int
    rows: int
    token_bytes: int = 0
    """What a token adds to the layers that keep every token."""
    windows: tuple[tuple[int, int], ...] = ()
    """For sliding-window layers: the tokens that they keep, and their bytes per token."""
    encoder_token_bytes: int = 0
    state_bytes: int = 0
    """The state of recurrent layers, which does not grow."""
    reserved_tokens: int | None = None
    """The capacity of a static cache."""
    spare_tokens: int = 0
    """The part of that capacity that even the longest output would not have used."""
    given: bool = False
    """Whether the user passed it in. Such a static cache keeps its capacity."""
    host_bytes: int = 0
    """How much of it was in RAM at the end."""
    unexplained: str | None = None
    """A description of any part whose growth is not modelled. Sizes per token are then invalid."""
    quantised_token_bytes: int | None = None
    card_shares: tuple[tuple[str, float], ...] = ()
    """The share of it that is on each CUDA device."""
    has_gradients: bool = False
    """Whether it is part of an autograd graph, which then keeps every step's activations."""


@dataclass(frozen=True)
class Calibration:
    """A device's measured memory bandwidth and arithmetic throughput."""

    device: str
    dtype: str
    bytes_per_s: float
    flops_per_s: float
    fast_cache_bytes: int | None = None
    """The size of the processor's last level of cache."""
