"""What one run of a model does. Only a worker process imports this."""

import itertools
from typing import Any

import torch

from llmprof_magic.bench.models.job import Job
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import counted
from llmprof_magic.errors import LLMProfError

_NO_LIMIT = 10**8  # Tokenizers that know of none give an enormous number.


class Workload:
    """A model with its prompts, which are tokenised once, outside the timed runs."""

    def __init__(self, job: Job, model: Any, tokenizer: Any) -> None:
        self._job, self._model, self._tokenizer = job, model, tokenizer
        self._decoder_only = job.options.task == "generate" and not model.config.is_encoder_decoder
        if job.options.chat and not tokenizer.chat_template:
            raise LLMProfError(f"{job.model} has no chat template.")
        # GPT-2 and others have no padding token. The mask hides whichever stands in for it.
        self._pad = next(
            token
            for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
            if token is not None
        )
        self._room = self._room_for_a_prompt()
        self._cut = 0
        self._prompts = [self._tokens_of(prompt) for prompt in job.options.prompts]
        cut = (
            f"{counted(self._cut, 'prompt')} truncated to {self._room:,} tokens, to fit the model."
        )
        self.notes = [Note("prompts_truncated", cut)] if self._cut else []

    def _room_for_a_prompt(self) -> int:
        config = self._model.config.get_text_config()
        limits = [getattr(config, "max_position_embeddings", None)]
        if not (self._decoder_only and limits[0]):
            limits.append(self._tokenizer.model_max_length)
        limit: int = min([_NO_LIMIT, *filter(None, limits)])
        room = limit - self._job.options.max_new_tokens if self._decoder_only else limit
        if room < 1:
            raise LLMProfError(
                f"{self._job.model} holds {limit:,} tokens, which leaves no room for a prompt "
                f"beside {self._job.options.max_new_tokens:,} new ones."
            )
        return room

    def _tokens_of(self, prompt: str) -> list[int]:
        """Tokenise a prompt. Its text is cut, not its tokens, so that a template's end stays."""
        text = prompt[: 100 * self._room]
        ids = self._encoded(text)
        while len(ids) > self._room:
            own = self._tokenizer(text, add_special_tokens=False).input_ids
            shorter = self._tokenizer.decode(own[: max(len(own) + self._room - len(ids), 0)])
            if not text:
                raise LLMProfError(f"The chat template alone does not fit {self._job.model}.")
            text = shorter if len(shorter) < len(text) else text[: len(text) * 9 // 10]
            ids = self._encoded(text)
        self._cut += text != prompt
        return ids or [self._pad]

    def _encoded(self, text: str) -> list[int]:
        if self._job.options.chat:
            chat = [{"role": "user", "content": text}]
            text = self._tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=False
            )
        return list(self._tokenizer(text, add_special_tokens=not self._job.options.chat).input_ids)

    def batches(self, size: int) -> list[dict[str, Any]]:
        """Return every prompt once. Only to fill a single batch are they repeated."""
        count = max(size, len(self._prompts))
        prompts = list(itertools.islice(itertools.cycle(self._prompts), count))
        return [self._batch(prompts[first : first + size]) for first in range(0, count, size)]

    def _batch(self, prompts: list[list[int]]) -> dict[str, Any]:
        width = max(map(len, prompts))

        def padded(row: list[int], filler: int) -> list[int]:
            padding = [filler] * (width - len(row))
            return padding + row if self._decoder_only else row + padding

        columns = {
            "input_ids": [padded(ids, self._pad) for ids in prompts],
            "attention_mask": [padded([1] * len(ids), 0) for ids in prompts],
        }
        config = self._model.config
        if self._job.options.task == "forward" and config.is_encoder_decoder:
            start = getattr(config, "decoder_start_token_id", None) or 0
            columns["decoder_input_ids"] = [[start]] * len(prompts)
        return {key: torch.tensor(rows, device=self._model.device) for key, rows in columns.items()}

    def run(self, batches: list[dict[str, Any]]) -> None:
        job = self._job
        options = {
            "min_new_tokens": job.options.max_new_tokens,
            "max_new_tokens": job.options.max_new_tokens,
            "do_sample": False,
            "pad_token_id": self._pad,
            **job.options.generate_kwargs,
        }
        with torch.no_grad():
            for batch in batches:
                if job.options.task == "forward":
                    self._model(**batch)
                else:
                    self._model.generate(**batch, **options)

    def text_of(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))
