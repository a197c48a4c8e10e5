"""A dry run of `generate`: its first steps, and then its last ones after a longer prompt."""

import contextlib
import functools
from collections import Counter
from typing import Any, NamedTuple

import torch
import transformers

from llmprof_magic.collect.engines.transformers import caches
from llmprof_magic.collect.engines.transformers.architecture import USES_CACHE
from llmprof_magic.data.dry_runs import Batch, Outcome, Setup, Work
from llmprof_magic.dryrun import kernels
from llmprof_magic.dryrun.layers import Skipping, placed
from llmprof_magic.dryrun.ledger import Ledger, rounded
from llmprof_magic.dryrun.model import FakeModel, fake_model
from llmprof_magic.dryrun.tensors import FakeTensors

# A sliding window holds the whole prompt until the second step, so the third is a usual one.
_LAST_STEPS = 3
_TOKEN = 2  # The id that prompts are filled with.
_TRIAL = Batch(2, 16, 2)  # The small call that shows whether a model's layers may be skipped.
# Layers are skipped only with these settings. With others, `generate` uses every layer's cache.
_SAMPLING = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
_GREEDY = {"do_sample": False, "num_beams": 1}
_NEVER_ENDING = {"eos_token_id": None, "pad_token_id": 0}


class _Step(NamedTuple):
    peaks: tuple[int, ...]
    cache_bytes: int
    work: Work


class _Generation:
    """One call of `generate`, which is stopped after some steps."""

    def __init__(self, model: FakeModel, setup: Setup, batch: Batch, *, skips: bool) -> None:
        self._model = model.module
        self._setup = setup
        self._batch = batch
        self._ledger = Ledger(len(setup.room_bytes))
        self._skipping = Skipping(self._ledger)
        self._skips = skips
        self._cache_bytes = 0
        self.steps: list[_Step] = []
        self.attention = "eager"
        self.kept_bytes = 0
        """What each step adds to the scores and logits that are returned."""

    def run(self, steps: int, written: int = 0) -> "_Generation":
        """Take some steps, as if `written` new tokens were already there."""
        model, setup, ledger = self._model, self._setup, self._ledger
        with (
            kernels.imposed(setup.kernels, ledger) as attention,
            placed(model, setup.placement, ledger),
            self._skipping.applied_to(model) if self._skips else contextlib.nullcontext(),
            model.register_forward_hook(self._after_pass, with_kwargs=True),
            FakeTensors(ledger),
        ):
            arguments = self._arguments(written)
            ledger.work.clear()
            stop = functools.partial(self._after_step, steps)
            output = model.generate(**arguments, stopping_criteria=[stop])
        kept = (getattr(output, name, None) for name in ("scores", "logits"))
        self.kept_bytes = sum(rounded(each[0].nbytes) for each in kept if each)
        self.attention = "math" if "math" in attention.used else min(attention.used or ["eager"])
        return self

    def _arguments(self, written: int) -> dict[str, Any]:
        rows, width, new = self._batch
        arguments: dict[str, Any] = _GREEDY | _NEVER_ENDING | dict(self._setup.settings)
        arguments["max_new_tokens"] = new - written
        config = self._model.config
        arguments.setdefault("use_cache", getattr(config, USES_CACHE, True))
        if config.is_encoder_decoder:
            arguments["decoder_start_token_id"] = _TOKEN
            arguments["decoder_input_ids"] = torch.full((rows, written + 1), _TOKEN)
        else:
            width += written
        mask = torch.ones(rows, width, dtype=torch.long)
        if self._setup.is_padded and rows > 1 and width > 1:
            mask[0, 0] = 0
        if capacity := self._setup.static_tokens:
            arguments["past_key_values"] = transformers.StaticCache(config, max_cache_len=capacity)
        elif _overrides_windows(self._setup, config):
            arguments["past_key_values"] = transformers.DynamicCache()
        return arguments | {"input_ids": torch.full((rows, width), _TOKEN), "attention_mask": mask}

    def _after_pass(self, _: Any, __: Any, given: Any, output: Any) -> None:
        sizes = (caches.survey(caches.cache_in(each)).bytes_on() for each in (output, given))
        size = next(filter(None, sizes), 0)
        self._cache_bytes = size and size + self._skipping.cache_bytes
        self._skipping.begin_pass()

    def _after_step(self, steps: int, ids: Any, *_: Any, **__: Any) -> Any:
        ledger = self._ledger
        self.steps.append(_Step(tuple(ledger.peaks), self._cache_bytes, dict(ledger.work)))
        ledger.peaks, ledger.work = list(ledger.levels), Counter()
        return torch.full((len(ids),), len(self.steps) >= steps)


def _overrides_windows(setup: Setup, config: Any) -> bool:
    """Return whether the call keeps every token in layers that have a sliding window."""
    return setup.keeps_every_token and any(transformers.DynamicCache(config=config).is_sliding)


def _rereading_step(model: FakeModel, setup: Setup, batch: Batch, *, skips: bool) -> _Step | None:
    """Return the highest step around the length at which Phi-3 reads its whole text again."""
    length = getattr(model.module.config, "original_max_position_embeddings", None) or 0
    if not batch.prompt_tokens <= length < batch.prompt_tokens + batch.new_tokens - 1:
        return None
    written = length - batch.prompt_tokens
    steps = _Generation(model, setup, batch, skips=skips).run(_LAST_STEPS, written).steps
    return max(steps[1:], key=lambda step: sum(step.peaks))


@functools.lru_cache(maxsize=16)
def _may_skip_layers(config: str) -> bool:
    """Return whether skipping repeated layers changes no figure of a small call of this model."""
    setup = Setup(config, attention="eager")
    with contextlib.suppress(Exception):
        whole, skipped = (
            _Generation(fake_model(setup), setup, _TRIAL, skips=skips).run(_TRIAL.new_tokens).steps
            for skips in (False, True)
        )
        return whole == skipped
    return False


def dry_run(setup: Setup, batch: Batch) -> Outcome:
    model = fake_model(setup)
    cards = len(setup.room_bytes)
    if cards > 1 and not setup.placement:
        setup = setup._replace(placement=model.split(setup.room_bytes))
    is_plain = dict(setup.settings).keys() <= {*_SAMPLING, "use_cache"} and not setup.static_tokens
    is_plain = is_plain and not _overrides_windows(setup, model.module.config)
    skips = is_plain and _may_skip_layers(setup.config)
    # The middle steps are left out: the last ones run as if this many tokens had been written.
    written = max(batch.new_tokens - _LAST_STEPS, 0)
    first = _Generation(model, setup, batch, skips=skips).run(2 if written else _LAST_STEPS)
    steps = first.steps
    if written:
        late = _Generation(model, setup, batch, skips=skips).run(_LAST_STEPS, written)
        # The scores that the steps left out would have returned stay on the first card.
        first_card, *others = late.steps[-1].peaks
        first_card += written * late.kept_bytes
        steps.append(late.steps[-1]._replace(peaks=(first_card, *others)))
    peaks = [step.peaks for step in steps]
    if rereading := _rereading_step(model, setup, batch, skips=skips):
        growth = max(steps[-1].cache_bytes - rereading.cache_bytes, 0) // cards
        peaks.append(tuple(peak + growth for peak in rereading.peaks))
    loaded = model.loaded_bytes(setup.placement, cards)
    return Outcome(
        weights_bytes=model.weights_bytes,
        cache_bytes=max(steps[0].cache_bytes, steps[-1].cache_bytes),
        loaded_bytes=loaded,
        peak_bytes=tuple(
            size + max(each[card] for each in peaks) for card, size in enumerate(loaded)
        ),
        prefill=steps[0].work,
        first_step=steps[1].work if steps[1:] else {},
        last_step=steps[-1].work if steps[1:] else {},
        attention=first.attention,
        notes=tuple(model.notes),
        offset_bytes=model.offset_bytes,
    )
