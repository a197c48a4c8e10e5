"""A model with its prompts, whichever engine runs it."""

import abc
import itertools
import math
from typing import Any

import psutil

from llmprof_magic.bench.models import quality
from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.recipe import Recipe
from llmprof_magic.bench.prompts.records import Prompt
from llmprof_magic.collect.system.limits import find_limits
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import counted
from llmprof_magic.errors import LLMProfError

MAX_TEXTS = 5  # The most outputs that a row keeps.
_MAX_CHARACTERS_PER_TOKEN = 100  # So that a huge prompt is cut before it is tokenised.


def default_threads() -> int:
    """Return as many threads as torch would use, so that other engines are comparable with it."""
    return min(psutil.cpu_count(logical=False) or 1, math.ceil(find_limits().cpu_cores or 1))


class Workload(quality.Scorer, abc.ABC):
    """What the runs of a job do. The prompts are tokenised once, before the model is loaded."""

    recipe: Recipe
    dtype_bits = 32
    is_converted = False
    """Whether it was loaded in another dtype than the checkpoint's."""

    def __init__(self, job: Job, positions: int, *, shared_with_output: bool) -> None:
        self._job = job
        self.positions = positions
        self._max_prompt = positions - (job.options.max_new_tokens if shared_with_output else 0)
        if self._max_prompt < 1:
            raise LLMProfError(
                f"{job.model} has a context of {positions:,} tokens, which leaves no room for a "
                f"prompt beside {job.options.max_new_tokens:,} new ones."
            )
        self._truncated = 0
        self._prompts = [self._tokens_of(prompt) for prompt in job.options.prompts]
        self.notes = []
        if self._truncated:
            cut = f"{counted(self._truncated, 'prompt')} truncated to {self._max_prompt:,} tokens"
            self.notes.append(Note("prompts_truncated", f"{cut}, to fit the model."))

    @abc.abstractmethod
    def load(self) -> None:
        """Run the recipe."""

    @abc.abstractmethod
    def batches(self, size: int) -> list[Any]:
        """Return the prompts in batches. They are repeated only to fill a single batch."""

    @abc.abstractmethod
    def run(self, batches: list[Any]) -> None: ...

    @abc.abstractmethod
    def outputs(self, recording: Recording) -> list[str]:
        """Return the texts that the runs wrote for the first prompts."""

    @abc.abstractmethod
    def _encode(self, text: str, *, special: bool) -> list[int]:
        """Tokenise text, and with `special` add the tokens that open a sequence."""

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abc.abstractmethod
    def _in_template(self, messages: list[dict[str, str]]) -> str: ...

    @abc.abstractmethod
    def _start_token(self) -> int:
        """Return the token to open a text with, if the tokenizer adds none."""

    def check_finite(self) -> None:
        """Raise `FloatingPointError` if a cheap look finds that the probabilities are NaN."""

    def _opening(self) -> list[int]:
        """Return the tokens that the tokenizer puts before a text."""
        first, ids = self._encode("a", special=False)[0], self._encode("a", special=True)
        return (ids[: ids.index(first)] if first in ids else []) or [self._start_token()]

    def document(self, text: str) -> tuple[list[int], list[int]]:
        return self._opening(), self._encode(text, special=False)

    def gain_of_compiling(self) -> float | None:
        """Return the speed-up of a compiled run over an uncompiled one, timed in turns."""
        return None

    def _tokens_of(self, prompt: Prompt) -> list[int]:
        """Tokenise a prompt. Truncate its text, not its tokens, to keep the chat template whole."""
        text = prompt[: _MAX_CHARACTERS_PER_TOKEN * self._max_prompt]
        ids = self._encoded(text, prompt.system)
        while len(ids) > self._max_prompt:
            own = self._encode(text, special=False)
            shorter = self._decode(own[: max(len(own) + self._max_prompt - len(ids), 0)])
            if not text:
                raise LLMProfError(f"The chat template alone does not fit {self._job.model}.")
            text = shorter if len(shorter) < len(text) else text[: len(text) * 9 // 10]
            ids = self._encoded(text, prompt.system)
        self._truncated += text != prompt
        return ids or [0]

    def _encoded(self, text: str, system: str) -> list[int]:
        if not self._job.options.chat:
            return self._encode(text, special=True)
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": text})
        return self._encode(self._in_template(messages), special=False)

    def _to_sample(self) -> tuple[list[list[int]], int]:
        """Return the prompts on which quality is measured, and how far each is continued.

        Where possible they have the shapes of the timed runs, so that nothing is compiled again.
        """
        length = min(self._job.options.max_new_tokens, quality.LONGEST_CONTINUATION)
        prompts = itertools.islice(itertools.cycle(self._prompts), quality.SEQUENCES)
        return [self._ending_of(ids, quality.WINDOW - length) for ids in prompts], length

    def _ending_of(self, ids: list[int], count: int) -> list[int]:
        """Cut a prompt down to `count` tokens. It keeps its end, and the tokens that open it."""
        if len(ids) <= count:
            return ids
        opening = self._opening()
        kept = opening if ids[: len(opening)] == opening else []
        return kept + ids[len(kept) - count :]
