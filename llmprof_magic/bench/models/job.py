"""The options of a model comparison, and the job that one fresh process is given."""

import functools
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmprof_magic.bench.models.names import checked_model, is_gguf
from llmprof_magic.bench.models.quality import Reference
from llmprof_magic.bench.models.variants import (
    DTYPES,
    Variant,
    checked_dtype,
    checked_kwargs,
    checked_variants,
)
from llmprof_magic.bench.prompts import read_prompts
from llmprof_magic.bench.prompts.records import Prompt
from llmprof_magic.data.comparison import MAX_KL
from llmprof_magic.data.recording import Value
from llmprof_magic.data.units import listed
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.options import (
    Options,
    RepeatOptions,
    SamplingOptions,
    as_list,
    checked_amount,
    checked_count,
    option,
)

DEFAULT_PROMPT = "Once upon a time, in a small village by the sea, there lived"


def _not_empty(name: str, given: object) -> list[Any]:
    if not (values := as_list(given)):
        raise OptionError(f"{name} is empty.")
    return values


def checked_models(models: object) -> list[str]:
    return [checked_model(model) for model in _not_empty("models", models)]


def _dtypes(dtypes: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(checked_dtype(d) or "auto" for d in _not_empty("dtypes", dtypes)))


def _device(device: object) -> str:
    if not re.fullmatch(r"auto|cpu|gpu|mps|cuda(:\d+)?", name := str(device).lower()):
        raise OptionError(f"The device must be auto, cpu, gpu, cuda:N or mps, not {device!r}.")
    return name


def _task(task: object) -> object:
    if task not in ("generate", "forward"):
        raise OptionError(f"The task must be generate or forward, not {task!r}.")
    return task


def _encodable(text: str) -> str:
    """Replace lone surrogates, which badly encoded arguments have and tokenizers refuse."""
    return text.encode(errors="replace").decode()


def _prompts(prompts: object) -> tuple[Prompt, ...]:
    if isinstance(prompts, os.PathLike):
        prompts = read_prompts(prompts)
    texts = _not_empty("prompts", DEFAULT_PROMPT if prompts is None else prompts)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or not text.strip():
            raise OptionError(f"Prompt {number} must be text that is not empty.")
    return tuple(
        Prompt(_encodable(text), _encodable(getattr(text, "system", ""))) for text in texts
    )


def _quality_text(text: object) -> str | None:
    if text is not None and (not isinstance(text, str) or not text.strip()):
        raise OptionError(f"quality_text must be text that is not empty, not {text!r:.40}.")
    return text and _encodable(text)


def _batch_sizes(sizes: object) -> tuple[int, ...]:
    given = _not_empty("batch_sizes", sizes)
    return tuple(dict.fromkeys(checked_count("A batch size", size, 1, 2**20) for size in given))


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """How models are loaded, and what each run does with them."""

    prompts: tuple[Prompt, ...] = option(
        None,
        _prompts,
        "A prompt, or several. A run reads each once; they are repeated only to fill one batch.",
        "--prompt --input_text TEXT",
        many=True,
    )
    batch_sizes: tuple[int, ...] = option(
        1, _batch_sizes, "A batch size, or several.", "--batch-size --batch_size N", int, many=True
    )
    dtypes: tuple[str, ...] = option(
        "auto",
        _dtypes,
        f"One of {listed(DTYPES, 'or')}, or several. The default, auto, is the checkpoint's own.",
        "--dtype NAME",
        many=True,
    )
    max_new_tokens: int = option(
        32,
        functools.partial(checked_count, "max_new_tokens"),
        "Generate exactly this many tokens for each prompt, greedily. Default: 32.",
        "--max-new-tokens N",
        int,
    )
    device: str = option(
        "auto",
        _device,
        "Where to run: auto, cpu, gpu, cuda:N or mps. Default: auto.",
        "--device NAME",
    )
    task: str = option(
        "generate",
        _task,
        "What to time: generate (the default), or forward for bare forward passes.",
        "--task NAME",
    )
    chat: bool = option(False, bool, "Put each prompt into the model's chat template.", "--chat")
    model_kwargs: Mapping[str, Any] = option(
        None,
        functools.partial(checked_kwargs, "model_kwargs"),
        "For `from_pretrained`. Remote code runs only with `trust_remote_code`.",
    )
    generate_kwargs: Mapping[str, Any] = option(
        None,
        functools.partial(checked_kwargs, "generate_kwargs"),
        'For `generate`. {"min_new_tokens": 0} lets sequences end early.',
    )
    max_kl: float = option(
        MAX_KL,
        functools.partial(checked_amount, "max_kl", or_zero=True),
        f"The highest KL divergence at which a row may be recommended. Default: {MAX_KL}.",
        "--max-kl KL",
        float,
    )
    quality_text: str | None = option(
        None, _quality_text, "The text for bits per byte, in place of a built-in English one."
    )


@dataclass(frozen=True, kw_only=True)
class GridOptions(Options):
    """What a comparison of models varies and measures, beyond dtypes and batch sizes."""

    variants: Mapping[str, Variant] = option(
        None,
        checked_variants,
        "A row for each label: a dict of dtype, quantize, attention, cache, compile, "
        "torch_threads, draft, model_kwargs and generate_kwargs.",
    )
    quality: bool = option(
        False,
        bool,
        "Also measure KL divergence, top-1 agreement and bits per byte, outside the timed runs.",
        "--quality",
    )
    processes: int = option(
        1,
        lambda count: checked_count("processes", count, 1, 100),
        "Measure each row in this many processes. 3 or more measure the noise between them.",
        "--processes N",
        int,
    )


@dataclass(frozen=True)
class Job:
    """One variant of one model, at each batch size. A job with no batch size is only scored."""

    model: str
    variant: Variant
    options: ModelOptions
    plan: RepeatOptions
    sampling: SamplingOptions
    batch_sizes: tuple[int, ...]
    name: str = ""
    """The variant's label, if it has one."""
    scored: bool = False
    """Whether its quality is measured, after its runs."""
    reference: Reference | None = None
    """What to score it against. Without one, it becomes the reference if it is sound."""
    times_compiling: bool = False
    """Whether to time compiled and uncompiled runs in turns, after the other runs."""

    def __post_init__(self) -> None:
        if self.scored and self.options.task != "generate":
            raise OptionError("Quality is measured on generated text, so it needs task='generate'.")
        try:
            pickle.dumps((self.variant, self.options.model_kwargs, self.options.generate_kwargs))
        except Exception as error:
            message = f"An option cannot be sent to another process ({describe(error)})."
            raise OptionError(message) from None

    @property
    def is_gguf(self) -> bool:
        return is_gguf(self.model)

    @property
    def model_kwargs(self) -> dict[str, Any]:
        return {**self.options.model_kwargs, **self.variant.model_kwargs}

    @property
    def generate_kwargs(self) -> dict[str, Any]:
        return {**self.options.generate_kwargs, **self.variant.generate_kwargs}

    def variables(self, size: int, dtype: str | None = None) -> dict[str, Value]:
        """Return the settings of a row of this job. `dtype` is the loaded model's actual one."""
        known: dict[str, Value] = {"model": self.model, "dtype": dtype or self.variant.dtype}
        return known | {"batch_size": size} | ({"variant": self.name} if self.name else {})
