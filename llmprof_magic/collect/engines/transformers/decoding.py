"""Counting the steps and the tokens of each kind of decoding loop. A step may add several."""

import bisect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llmprof_magic.collect.engines.clock import LiveStepClock
from llmprof_magic.collect.engines.transformers import caches
from llmprof_magic.collect.engines.transformers.inputs import prompts_of
from llmprof_magic.collect.prompts import Prompt
from llmprof_magic.data.dry_runs import Setting
from llmprof_magic.data.inference import Call, Method, Request
from llmprof_magic.data.model_info import Cache
from llmprof_magic.data.track import IntArray

_OPTIONAL_OUTPUTS = ("scores", "logits", "attentions", "hidden_states")
# The settings of `generate` that a call keeps, each with the value at which it has no effect.
_SETTINGS = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1,
    "guidance_scale": 1,
}
_SAMPLING = {"do_sample": False, "temperature": None, "top_k": None, "top_p": 1, "min_p": None}
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values")


def _settings_of(config: Any) -> dict[str, Setting]:
    defaults = _SETTINGS | (_SAMPLING if config.do_sample else {}) | {"cache_implementation": None}
    values: dict[str, Any] = {name: getattr(config, name, None) for name in defaults}
    return {
        name: value
        for name, value in values.items()
        if type(value) in (bool, int, float, str) and value != defaults[name]
    }


class Prompts:
    """A call's prompts. Shapes are read as its loop starts, and the mask only at the end."""

    def __init__(self, model: Any, input_ids: Any, arguments: Mapping[str, Any]) -> None:
        rows, width = input_ids.shape
        self._mask: Any = arguments.get("attention_mask")
        self._cached = self._extra = 0
        self._ids: Any = None
        self.width: int | None = None
        if model.config.is_encoder_decoder:
            if model.main_input_name == "input_ids":
                self.width = arguments["encoder_outputs"][0].shape[1]
                self._extra = width - 1  # The decoder's prompt, after its start token.
        else:
            embeddings = arguments.get("inputs_embeds")
            # transformers 5 drops a mask of all ones, and keeps its length.
            masked = getattr(arguments["generation_config"], "_mask_length", None) or 0
            self.width = max(masked, width if embeddings is None else embeddings.shape[1])
            self._cached = caches.length_of(caches.cache_in(arguments))
            # The placeholders of two different pictures or sounds have the same ids.
            has_media = any(arguments.get(name) is not None for name in _MEDIA)
            self._ids = input_ids if embeddings is None and not has_media else None
        if self._mask is None or getattr(self._mask, "ndim", 0) != 2 or len(self._mask) != rows:
            self._mask = None

    def fill(self, requests: Sequence[Request], rows: Sequence[int]) -> None:
        if self.width is None:  # Audio or image input.
            return
        mask = None if self._mask is None else self._mask.bool().cpu().numpy()
        for request, row in zip(requests, rows, strict=True):
            if mask is None:
                total, cached = self.width, min(self._cached, self.width)
            else:
                total, cached = int(mask[row].sum()), int(mask[row, : self._cached].sum())
            request.prompt_tokens = total + self._extra
            request.cached_tokens = cached

    def tokens(self, requests: Sequence[Request], rows: Sequence[int]) -> list[Prompt]:
        if self._ids is None:
            return []
        return prompts_of(self._ids, self._mask, requests, rows)


class Decoding:
    """One decoding loop. A step costs a timestamp only; tokens are counted at the end."""

    method: Method

    def __init__(self, model: Any, input_ids: Any, arguments: Mapping[str, Any]) -> None:
        self.clock = LiveStepClock(input_ids.device)
        self.lengths: list[int] = []
        self.prompts: list[Prompt] = []
        self.stop_flags: list[Any] | None = None
        """For each step, which rows the stopping criteria ended. None where it is not needed."""
        self._rows, self._width = input_ids.shape
        self._prompts = Prompts(model, input_ids, arguments)
        self._latest: Any = None
        self._config = arguments["generation_config"]
        self._all_logits = not (arguments.get("logits_to_keep") or model.config.is_encoder_decoder)
        self.cache = caches.cache_in(arguments)
        """The latest cache that the model returned, which may not be the one it was given."""
        processors = arguments.get("logits_processor") or ()
        self._guide = next((p for p in processors if hasattr(p, "unconditional_context")), None)
        self._after_prefill: caches.Survey | None = None
        self._prepare(self._config, arguments["stopping_criteria"])

    def prefilled(self) -> None:
        """Measure the cache now, to see later which tensors grew. A sliding window peaks now."""
        if not caches.is_plain(self.cache):
            self._after_prefill = caches.survey(self.cache, self.lengths[-1])

    def add_sizes(self, call: Call, *, with_cache: bool = True) -> None:
        config = self._config
        call.rows = self._rows
        call.width = self._prompts.width
        call.rows_per_prompt = max(config.num_beams or 1, config.num_return_sequences or 1)
        call.cached = config.use_cache is not False
        call.prefill_chunk = getattr(config, "prefill_chunk_size", None)
        call.all_logits = self._all_logits
        call.settings = _settings_of(config)
        if config.return_dict_in_generate:
            call.keeps = [
                name for name in _OPTIONAL_OUTPUTS if getattr(config, f"output_{name}", False)
            ]
        new, longest = (self.lengths or [0])[-1], config.max_length or 0
        call.most_new_tokens = max(longest - self._width, 0) or None
        if not with_cache:
            return
        cache = caches.describe_cache(self.cache, self._rows, new, self._after_prefill, longest)
        if cache and self._guide:
            second = caches.survey(caches.cache_in(self._guide.unconditional_context))
            peak_bytes = cache.peak_bytes + second.bytes_on()
            cache = replace(cache, peak_bytes=peak_bytes, unexplained="a second cache for guidance")
        if cache:
            call.cache = replace(cache, given=not config.cache_implementation)
        elif not call.cached:
            call.cache = Cache(0, self._rows)

    def _prepare(self, config: Any, criteria: Any) -> None:
        """Read the settings that this kind needs."""

    def step(self, input_ids: Any) -> None:
        self.clock.mark()
        self._latest = input_ids
        self.lengths.append(input_ids.shape[1] - self._width)

    def helper_returned(self, result: Any) -> None:
        """Receive the result of the helper method that this kind of decoding is hooked to."""

    def outcome(self, result: Any, *, final: bool) -> tuple[list[float], list[int], list[Request]]:
        """Return when each step ended, the length that it reached, and the sequences.

        `result` is what the loop returned, or None if it has not returned.
        """
        lengths = list(self.lengths)
        returned = getattr(result, "sequences", result)
        if returned is not None:
            lengths = self._kept_steps(lengths, returned.shape[1] - self._width)
        ends = self._ends(self.clock.reached() if final else self.clock.so_far())
        lengths = lengths[: len(ends)]
        counts = self._counts(lengths, returned, final=final)
        requests = [Request(output_tokens=count) for count in counts]
        if final:
            self._prompts.fill(requests, self._prompt_rows())
            self.prompts = self._prompts.tokens(requests, self._prompt_rows())
            if (sequences := self._latest if returned is None else returned) is not None:
                rows = sequences[:, self._width :].tolist()
                for request, ids in zip(requests, rows, strict=True):
                    request.token_ids = IntArray(ids[: request.output_tokens])
        return ends[: len(lengths)], lengths, requests

    def _kept_steps(self, lengths: list[int], longest: int) -> list[int]:
        # On MPS and compiled CUDA, transformers runs one step too many and drops its token.
        steps = bisect.bisect_left(lengths, longest)
        if steps == len(lengths):
            raise ValueError("more tokens were returned than steps were seen")
        return [*lengths[:steps], longest]

    def _ends(self, marks: list[float]) -> list[float]:
        return marks

    def _counts(self, lengths: list[int], returned: Any, *, final: bool) -> list[int]:
        return [lengths[-1] if lengths else 0] * len(self._prompt_rows())

    def _prompt_rows(self) -> list[int]:
        """Return each returned sequence's row in the loop's input."""
        return list(range(self._rows))


class Sampling(Decoding):
    """Greedy or sampled decoding. A finished row is padded, perhaps with the end token."""

    def _prepare(self, config: Any, criteria: Any) -> None:
        self.method = "sampled" if config.do_sample else "greedy"
        # With no end token there is no padding: a row goes on until all have been stopped.
        if self._rows > 1 and any(hasattr(one, "eos_token_id") for one in criteria):
            self.stop_flags = []

    def _counts(self, lengths: list[int], returned: Any, *, final: bool) -> list[int]:
        stop_flags = (self.stop_flags or [])[: len(lengths)]
        if not stop_flags or not (final or self.clock.timing == "host"):
            return super()._counts(lengths, returned, final=final)
        done = sys.modules["torch"].stack(stop_flags).reshape(len(stop_flags), -1).cpu().numpy()
        steps = zip(done.any(axis=0), done.argmax(axis=0), strict=True)
        return [lengths[first if ended else -1] for ended, first in steps]


class BeamSearch(Decoding):
    """Beam search. The stopping criteria see candidates, not the sequences that are returned."""

    method = "beam"

    def _prepare(self, config: Any, criteria: Any) -> None:
        self._beams = config.num_beams
        self._returned = config.num_return_sequences
        self._origins: Any = None

    def step(self, input_ids: Any) -> None:
        super().step(input_ids)
        self._latest = None

    def helper_returned(self, result: Any) -> None:
        # For each finished beam, where each of its tokens came from; -1 after its end.
        self._origins = result[2]

    def _kept_steps(self, lengths: list[int], longest: int) -> list[int]:
        return lengths  # The search may rightly go on after the winner has ended.

    def _counts(self, lengths: list[int], returned: Any, *, final: bool) -> list[int]:
        if returned is None:
            return super()._counts(lengths, returned, final=final)
        counts: list[int] = (self._origins[:, : self._returned] >= 0).sum(-1).flatten().tolist()
        if max(counts) != returned.shape[1] - self._width:
            raise ValueError("the beams' lengths do not match what was returned")
        return counts

    def _prompt_rows(self) -> list[int]:
        return [row for row in range(0, self._rows, self._beams) for _ in range(self._returned)]


class Speculation(Decoding):
    """Speculative decoding, in which a step may add several tokens.

    Some releases also pass the unverified draft to the stopping criteria, so only their last call
    in each step counts.
    """

    method = "speculative"

    def _prepare(self, config: Any, criteria: Any) -> None:
        self._proposed: Any = None
        self._marks: list[int] = []

    def step(self, input_ids: Any) -> None:
        self.clock.mark()
        self._proposed = input_ids

    def helper_returned(self, result: Any) -> None:
        if self._proposed is not None:
            self._latest, self._proposed = self._proposed, None
            self._marks.append(len(self.clock.asked) - 1)
            self.lengths.append(self._latest.shape[1] - self._width)

    def _ends(self, marks: list[float]) -> list[float]:
        return [marks[mark] for mark in self._marks if mark < len(marks)]
