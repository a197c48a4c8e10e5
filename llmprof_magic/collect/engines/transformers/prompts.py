"""How long each prompt is. Only counts are kept."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from llmprof_magic.collect.engines.transformers.caches import cache_in
from llmprof_magic.data.inference import Request


class Prompts:
    """A call's prompts. Shapes are read as its loop starts, and the mask only at the end."""

    def __init__(self, model: Any, input_ids: Any, arguments: Mapping[str, Any]) -> None:
        rows, width = input_ids.shape
        self._mask: Any = arguments.get("attention_mask")
        self._cached = self._extra = 0
        self.width: int | None = None
        if model.config.is_encoder_decoder:
            if model.main_input_name == "input_ids":
                self.width = arguments["encoder_outputs"][0].shape[1]
                self._extra = width - 1  # What the user put after the decoder's start token.
        else:
            embeddings = arguments.get("inputs_embeds")
            # transformers 5 drops a mask of all ones, and keeps its length.
            masked = getattr(arguments["generation_config"], "_mask_length", None) or 0
            self.width = max(masked, width if embeddings is None else embeddings.shape[1])
            cache = cache_in(arguments)
            # A cache of recurrent layers alone has no length.
            with contextlib.suppress(AttributeError, ValueError):
                self._cached = int(cache.get_seq_length())
        if self._mask is None or getattr(self._mask, "ndim", 0) != 2 or len(self._mask) != rows:
            self._mask = None

    def fill(self, requests: Sequence[Request], rows: Sequence[int]) -> None:
        if self.width is None:  # Sound or pictures.
            return
        mask = None if self._mask is None else self._mask.bool().cpu().numpy()
        for request, row in zip(requests, rows, strict=True):
            if mask is None:
                total, cached = self.width, min(self._cached, self.width)
            else:
                total, cached = int(mask[row].sum()), int(mask[row, : self._cached].sum())
            request.prompt_tokens, request.cached_tokens = total + self._extra, cached
