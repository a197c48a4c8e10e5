"""A model with its prompts, whichever engine runs it."""

import abc
import itertools
from typing import Any

from llmprof_magic.bench.models import quality
from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.recipe import Recipe
from llmprof_magic.bench.prompts.records import Prompt
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import counted
from llmprof_magic.errors import LLMProfError

MOST_TEXTS = 5


class Workload(quality.Scorer, abc.ABC):
    """What the runs of a job do. The prompts are tokenised once, before the model is loaded."""

    recipe: Recipe

    def __init__(self, job: Job, positions: int, *, shared_with_output: bool) -> None:
        self._job, self.positions = job, positions
        self._room = positions - job.options.max_new_tokens * shared_with_output
        if self._room < 1:
            raise LLMProfError(
                f"{job.model} holds {positions:,} tokens, which leaves no room for a prompt "
                f"beside {job.options.max_new_tokens:,} new ones."
            )
        self._cut = 0
        self._prompts = [self._tokens_of(prompt) for prompt in job.options.prompts]
        cut = (
            f"{counted(self._cut, 'prompt')} truncated to {self._room:,} tokens, to fit the model."
        )
        self.notes = [Note("prompts_truncated", cut)] if self._cut else []

    @abc.abstractmethod
    def load(self) -> None:
        """Run the recipe."""

    @abc.abstractmethod
    def batches(self, size: int) -> list[Any]:
        """Return every prompt once. Only to fill a single batch are they repeated."""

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

    def gain_of_compiling(self) -> float | None:
        """Return how many times as fast a compiled run is, from turns that share any drift."""
        return None

    def _tokens_of(self, prompt: Prompt) -> list[int]:
        """Tokenise a prompt. Its text is cut, not its tokens, so that a template's end stays."""
        text = prompt[: 100 * self._room]
        ids = self._encoded(text, prompt.system)
        while len(ids) > self._room:
            own = self._encode(text, special=False)
            shorter = self._decode(own[: max(len(own) + self._room - len(ids), 0)])
            if not text:
                raise LLMProfError(f"The chat template alone does not fit {self._job.model}.")
            text = shorter if len(shorter) < len(text) else text[: len(text) * 9 // 10]
            ids = self._encoded(text, prompt.system)
        self._cut += text != prompt
        return ids or [0]

    def _encoded(self, text: str, system: str) -> list[int]:
        if not self._job.options.chat:
            return self._encode(text, special=True)
        turns = {"system": system} if system else {}
        messages = [{"role": k, "content": v} for k, v in (turns | {"user": text}).items()]
        return self._encode(self._in_template(messages), special=False)

    def _to_sample(self) -> tuple[list[list[int]], int]:
        """Return the prompts on which quality is measured, and how far each is continued.

        They have the shapes of the timed runs where they can, so that nothing is compiled again.
        """
        length = min(self._job.options.max_new_tokens, quality.LONGEST_CONTINUATION)
        prompts = itertools.islice(itertools.cycle(self._prompts), quality.SEQUENCES)
        return [ids[length - quality.WINDOW :] for ids in prompts], length
