"""Recognising a hand-written decoding loop among forward passes.

Shapes are not enough: scoring a known text token by token has the same ones. In a loop, each pass
reads a token that was chosen from the scores of the one before. So either that token had the top
score, or torch drew a random number in between.
"""

import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llmprof_magic.collect.engines.clock import StepClock
from llmprof_magic.collect.engines.requests import suppress_outer_stream
from llmprof_magic.collect.engines.transformers import caches
from llmprof_magic.collect.engines.transformers.inputs import Inputs, prompts_of
from llmprof_magic.collect.engines.transformers.models import code_of
from llmprof_magic.collect.events.recorder import Place, running
from llmprof_magic.collect.gauges.window import Window
from llmprof_magic.collect.prompts import Prompt
from llmprof_magic.core.weak import WeakMap
from llmprof_magic.data.inference import LOOP, Call, CallStatus, Counters, Method, Request
from llmprof_magic.data.model_info import Cache, Model
from llmprof_magic.data.track import FloatArray, IntArray

_MIN_PASSES = 3  # Fewer are never taken for a loop.
# A penalty or a mask may sometimes overrule the top token. A known text matches it far less often.
_MIN_TOP_SHARE = 0.8
_LONGEST_WAIT_S = 1.0  # For a GPU to finish the steps, at the end of a profile.
_STILL_QUEUED = (
    "A decoding loop's tokens are not counted, since the GPU had not finished its steps."
)

# For each model and thread, the latest passes that may turn out to be a decoding loop.
latest: WeakMap[dict[int, "Loop"]] = WeakMap()


def loop_for(model: Any, described: Model, inputs: Inputs) -> "Loop | None":
    """Return the loop that a pass which is about to run continues, or may begin."""
    loops, thread = latest.setdefault(model, {}), threading.get_ident()
    if (loop := loops.get(thread)) and loop.continues_with(inputs):
        return loop
    if ended := loops.pop(thread, None):
        ended.end("ok")
    if inputs.decoded is not None and getattr(model, "can_generate", lambda: True)():
        loops[thread] = Loop(model, described, inputs)
    return loops.get(thread)


def _random_state(device: Any) -> Any:
    torch = sys.modules["torch"]
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def _last_scores(result: Any) -> Any:
    if isinstance(result, Mapping):
        result = result.get("logits")
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    if not isinstance(result, sys.modules["torch"].Tensor) or result.ndim not in (2, 3):
        return None
    return result.detach()[:, -1] if result.ndim == 3 else result.detach()


class Loop:
    """Passes that may be one generation. On a GPU, no token is read before they have ended."""

    is_abandoned = False
    prompts: Sequence[Prompt] = ()

    def __init__(self, model: Any, described: Model, inputs: Inputs) -> None:
        self.model = described
        self._first = inputs._replace(cache=None, decoded=None)
        self._recorders = running()
        self._place = Place.here(code_of(type(model), "forward"))
        self._device = inputs.decoded.device
        self._ids = inputs.decoded.clone()
        self._prompt_ids = None if _has_encoder(model) else self._ids
        self._is_plain_module = not hasattr(model, "main_input_name")
        settings = getattr(model, "generation_config", None)
        ends = getattr(settings, "eos_token_id", None)
        self._end_tokens = set(ends if isinstance(ends, list) else [ends])
        self._padding = getattr(settings, "pad_token_id", None)
        self._has_prompt = inputs.reads_prompt or not _has_encoder(model)
        self._held = (
            0 if inputs.cache is None or _has_encoder(model) else caches.length_of(inputs.cache)
        )
        self._clock = StepClock(self._device)
        self._fed: list[Any] = []
        self._top: list[Any] = []
        self._same_prefix: list[Any] = []
        self._draws = self._traced_steps = 0
        self._random: Any = None
        self._cached: bool | None = None
        self._cache_id = 0
        self._cache: Cache | None = None
        self._after_prefill: caches.Survey | None = None
        self._all_logits = False
        self._line: int | None = None
        self._status: CallStatus | None = None
        self._prefill = self._decode = Counters()
        self.start = 0.0
        """When its first pass began."""

    def begin_pass(self) -> None:
        if not self.start:
            self._window = Window(self._recorders[0].context.gauges)
            self.start = self._window.start

    def continues_with(self, inputs: Inputs) -> bool:
        """Record a pass's new token and return True, if its input continues the previous one."""
        ids, before = inputs.decoded, self._ids
        if ids is None or self._status or self._random is None or len(ids) != len(before):
            return False
        if ids.device != self._device or self._recorders != running():
            return False
        width = ids.shape[1]
        cached = width == 1 and (self._is_plain_module or id(inputs.cache) == self._cache_id)
        # Without a cache, a step reads the whole sequence again, up to the context length.
        regrown = width > 1 and width - before.shape[1] in (0, 1)
        if not (cached or regrown) or self._cached not in (None, cached):
            return False
        if regrown:
            same = (ids[:, :-1] == before[:, 1 - width :]).all()
            if self._device.type == "cpu" and not same:
                return False
            self._same_prefix.append(same)
            self._ids = ids.clone()
        self._cached = cached
        self._fed.append(ids[:, -1].clone())
        self._draws += not self._random.equal(_random_state(self._device))
        return True

    def passed(self, result: Any, cache: Any, *, traced: bool) -> Cache | None:
        """End a pass, and return the size of its cache."""
        scores, self._random = _last_scores(result), None
        if scores is None or len(scores) != len(self._ids) or not scores.is_floating_point():
            return caches.describe_cache(cache, len(self._ids))
        self._top.append(scores.argmax(-1).to(self._device))
        self._clock.mark()
        steps = len(self._top)
        if traced:  # Reading the trace falls into the next step.
            self._traced_steps = steps + 1
        if steps > 1:
            self._decode = self._window.so_far()[1]
        if steps == 1:
            self._prefill, self._window = self._window.split()
            self._all_logits = scores.untyped_storage().nbytes() > 1.5 * scores.nbytes
            self._after_prefill = None if caches.is_plain(cache) else caches.survey(cache, 1)
        elif steps == _MIN_PASSES:
            suppress_outer_stream()
            for recorder in self._recorders:
                recorder.open_call(self, self._place)
        self._cache_id = 0 if cache is None else id(cache)
        if (known := self._cache) and self._cached and caches.is_plain(cache):
            self._cache = caches.one_token_later(known)  # Measuring it would slow every step.
        else:
            self._cache = caches.describe_cache(cache, len(scores), steps, self._after_prefill)
        self._line = next((recorder.current_line() for recorder in self._recorders), None)
        self._random = _random_state(self._device)
        return self._cache

    def end(self, status: CallStatus) -> None:
        """Close its call. If the GPU is still busy, the end of the profile does that instead."""
        self._status = self._status or status
        if len(self._top) >= _MIN_PASSES and self._clock.has_arrived():
            call = self.so_far(final=True)
            for recorder in self._recorders:
                recorder.close_call(self, call)

    def so_far(self, *, final: bool) -> Call | None:
        if not final and self._device.type != "cpu":
            return None
        # After an interrupt the GPU may be far behind, and reading a token would wait for it.
        if final and not self._clock.arrives_within(_LONGEST_WAIT_S):
            for recorder in self._recorders:
                recorder.note("not_counted", _STILL_QUEUED)
            return None
        ends = self._clock.reached() if final else list(self._clock.asked)
        stack, steps = sys.modules["torch"].stack, len(ends)
        fed, top = stack(self._fed[: steps - 1], 1).tolist(), stack(self._top[:steps], 1).tolist()
        counts = [self._length_of_row(row, len(fed)) for row in fed]
        method = self._method(fed, top, counts)
        if method is None or not all(self._same_prefix):
            return None
        requests = [
            Request(prompt, count, min(self._held, prompt or 0))
            for prompt, count in zip(self._prompts(), counts, strict=True)
        ]
        for request, row, best in zip(requests, fed, top, strict=True):
            count = request.output_tokens
            if count < steps or row == best[:-1]:  # Otherwise the last token is not known.
                request.token_ids = IntArray([*row, best[-1]][:count])
        if final and self._prompt_ids is not None:
            mask = self._first.mask
            mask = None if mask is None else mask[:, : self._held + self._prompt_ids.shape[1]]
            self.prompts = prompts_of(self._prompt_ids, mask, requests, range(len(requests)))
        ends_s = FloatArray(round(end - self.start, 7) for end in ends)
        shape, cached = self._first.shape, bool(self._cached)
        return Call(
            self.start,
            ends_s[-1],
            self._status or ("ok" if final else "running"),
            requests,
            ends_s,
            IntArray(range(1, steps + 1)),
            method,
            self._clock.timing,
            self._prefill,
            self._decode,
            rows=len(fed),
            width=self._held + shape[1] if shape and self._has_prompt else None,
            cached=cached,
            cache=replace(self._cache, given=True) if cached and self._cache else None,
            engine=LOOP,
            line=self._line,
            traced_steps=min(self._traced_steps, steps),
            all_logits=self._all_logits,
        )

    def _length_of_row(self, fed: list[int], rows: int) -> int:
        """Return a row's tokens. In a batch, it ends at an end token with only padding after."""
        filler = {*self._end_tokens, self._padding}
        for place, token in enumerate(fed if rows > 1 else ()):
            if token in self._end_tokens and filler.issuperset(fed[place:]):
                return place + 1
        return len(fed) + 1

    def _method(
        self, fed: list[list[int]], top: list[list[int]], counts: list[int]
    ) -> Method | None:
        if self._draws >= len(fed[0]):
            return "sampled"
        matches = [
            token == best
            for tokens, bests, count in zip(fed, top, counts, strict=True)
            for token, best in zip(tokens[:count], bests, strict=False)
        ]
        return "greedy" if sum(matches) >= _MIN_TOP_SHARE * len(matches) else None

    def _prompts(self) -> list[int | None]:
        shape, mask = self._first.shape, self._first.mask
        if shape is None or not self._has_prompt:
            return [None] * len(self._ids)
        if mask is None:
            return [self._held + shape[1]] * shape[0]
        counts: list[int | None] = mask[:, : self._held + shape[1]].count_nonzero(1).tolist()
        return counts


def _has_encoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
