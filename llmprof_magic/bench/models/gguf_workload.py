"""What one run of a GGUF file does, through llama-cpp-python. Only a worker imports this."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.quality import WINDOW
from llmprof_magic.bench.models.recipe import gguf_recipe
from llmprof_magic.bench.models.variants import HUB_ARGUMENTS
from llmprof_magic.bench.models.workload import MAX_TEXTS, Workload, default_threads
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.track import Floats
from llmprof_magic.errors import LLMProfError

_TRANSFORMERS_ONLY = ("trust_remote_code", *HUB_ARGUMENTS)


class GgufWorkload(Workload):
    def __init__(self, job: Job) -> None:
        on_gpu = job.options.device != "cpu" and llama_cpp.llama_supports_gpu_offload()
        if job.options.device not in ("auto", "cpu") and not on_gpu:
            raise LLMProfError("This build of llama-cpp-python cannot use a GPU.")
        if job.plan.threads > 1:
            raise LLMProfError("llama-cpp-python cannot be called from several threads at once.")
        self._model = llama_cpp.Llama(job.model, vocab_only=True, verbose=False)
        facts = self._model.metadata
        positions = int(facts.get(f"{facts.get('general.architecture')}.context_length", WINDOW))
        super().__init__(job, positions, shared_with_output=job.options.task == "generate")
        threads = job.variant.torch_threads or default_threads()
        needed = max(map(len, self._prompts)) + job.options.max_new_tokens
        self._settings = {
            "n_ctx": max(needed, WINDOW),
            "n_threads": threads,
            "n_threads_batch": threads,
            "n_gpu_layers": -1 if on_gpu else 0,
            **({"flash_attn": "flash" in job.variant.attention} if job.variant.attention else {}),
            "verbose": False,
        } | {k: v for k, v in job.model_kwargs.items() if k not in _TRANSFORMERS_ONLY}
        self.recipe = gguf_recipe(job, self._settings)
        self._written: list[list[int]] = []
        self._keeps_logits = False

    def load(self) -> None:
        self.recipe.run()
        self._model = self.recipe.names["model"]

    def _encode(self, text: str, *, special: bool) -> list[int]:
        return list(self._model.tokenize(text.encode(), add_bos=special, special=True))

    def _decode(self, ids: list[int], *, special: bool = False) -> str:
        return str(self._model.detokenize(ids, special=special).decode(errors="replace"))

    def _in_template(self, messages: list[dict[str, str]]) -> str:
        if not (template := self._model.metadata.get("tokenizer.chat_template")):
            raise LLMProfError(f"{self._job.model} has no chat template.")
        ends = (self._model.token_eos(), self._model.token_bos())
        eos, bos = (self._decode([token], special=True) if token >= 0 else "" for token in ends)
        return str(Jinja2ChatFormatter(template, eos, bos)(messages=messages).prompt)

    def batches(self, size: int) -> list[list[int]]:
        if size > 1:
            raise LLMProfError("llama-cpp-python supports only a batch size of 1.")
        return self._prompts

    def run(self, batches: list[list[int]]) -> None:
        job = self._job
        settings = {"temp": 0.0} | job.generate_kwargs
        end = self._model.token_eos() if settings.pop("min_new_tokens", None) == 0 else None
        self._written = []
        for prompt in batches:
            if job.options.task == "forward":
                self._model.reset()
                self._model.eval(prompt)
            else:
                self._written.append(self._write(prompt, job.options.max_new_tokens, end, settings))

    def _write(self, prompt: list[int], count: int, end: int | None, settings: Any) -> list[int]:
        self._model.reset()  # Otherwise it would reuse the cache of the last prompt.
        with contextlib.closing(self._model.generate(prompt, **settings)) as tokens:
            return list(itertools.takewhile(lambda t: t != end, itertools.islice(tokens, count)))

    def outputs(self, recording: Recording) -> list[str]:
        kept = self._written[:MAX_TEXTS] if self._job.sampling.keep_text else []
        return [self._decode(ids) for ids in kept]

    def sample(self) -> list[tuple[list[int], list[int]]]:
        prompts, length = self._to_sample()
        sampled = []
        for seed, prompt in enumerate(prompts):
            self._model.set_seed(seed)
            sampled.append((prompt, self._write(prompt, length, None, {"temp": 1.0})))
        return sampled

    def logits(self, prompt: list[int], tokens: list[int], *, stepwise: bool) -> Iterator[Floats]:
        """`stepwise` makes no difference, since every pass of llama.cpp uses its cache."""
        if not self._keeps_logits:  # Keeping them would have slowed the timed runs.
            self._model.close()
            settings = self._settings | {"logits_all": True, "n_ctx": WINDOW}
            self._model = llama_cpp.Llama(self._job.model, **settings)
            self._keeps_logits = True
        self._model.reset()
        self._model.eval(prompt + tokens[:-1])
        yield from self._model.scores[len(prompt) - 1 : len(prompt) + len(tokens) - 1]

    def _start_token(self) -> int:
        start = self._model.token_bos()
        return int(start if start >= 0 else self._model.token_eos())
