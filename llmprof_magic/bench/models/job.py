"""The options of a model comparison, and the job that one fresh process is given."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmprof_magic.data.files import users_path
from llmprof_magic.data.units import listed
from llmprof_magic.errors import OptionError
from llmprof_magic.options import (
    Options,
    RepeatOptions,
    SamplingOptions,
    as_list,
    checked_count,
    option,
)

_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_DEFAULT_PROMPT = "Once upon a time, in a small village by the sea, there lived"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5")


def _not_empty(name: str, given: object) -> list[Any]:
    if not (values := as_list(given)):
        raise OptionError(f"{name} is empty.")
    return values


def checked_models(models: object) -> list[str]:
    return [_model(model) for model in _not_empty("models", models)]


def _model(model: object) -> str:
    if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model).strip()):
        raise OptionError(
            f"A model is a hub id or a folder, not {type(model).__name__} {str(model)[:40]!r}. "
            "For one that is loaded, use benchmark_each."
        )
    try:
        path = users_path(name)
        if path.is_dir():
            return str(path)
        lone = path.is_file() or name.endswith(_WEIGHTS)
    except OSError as error:
        raise OptionError(f"{name[:40]!r} is not a model: {error.strerror}.") from None
    if lone:
        raise OptionError(
            f"{name} is a lone file. Give a hub id, or the folder that holds the weights with "
            "their config.json and tokenizer."
        )
    return str(name)


def _dtypes(dtypes: object) -> tuple[str, ...]:
    names = []
    for dtype in _not_empty("dtypes", dtypes):
        name = str(dtype).lower().removeprefix("torch.")
        names.append(_DTYPE_NAMES.get(name, name))
        if names[-1] not in _DTYPES:
            raise OptionError(f"A dtype is {listed(_DTYPES, 'or')}, not {dtype!r}.")
    return tuple(dict.fromkeys(names))


def _device(device: object) -> str:
    if not re.fullmatch(r"auto|cpu|gpu|mps|cuda(:\d+)?", name := str(device).lower()):
        raise OptionError(f"The device is auto, cpu, gpu, cuda:N or mps, not {device!r}.")
    return name


def _task(task: object) -> object:
    if task not in ("generate", "forward"):
        raise OptionError(f"The task is generate or forward, not {task!r}.")
    return task


def _prompts(prompts: object) -> tuple[str, ...]:
    texts = _not_empty("prompts", _DEFAULT_PROMPT if prompts is None else prompts)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or not text.strip():
            raise OptionError(f"Prompt {number} must be text that is not empty.")
    # A lone surrogate, as from a damaged argument, would stop the tokenizer.
    return tuple(text.encode(errors="replace").decode() for text in texts)


def _batch_sizes(sizes: object) -> tuple[int, ...]:
    given = _not_empty("batch_sizes", sizes)
    return tuple(dict.fromkeys(checked_count("A batch size", size, 1, 2**20) for size in given))


def _kwargs(name: str, kwargs: object) -> dict[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise OptionError(f"{name} must be a dict, not a {type(kwargs).__name__}.")
    for key in {"dtype", "torch_dtype"} & set(kwargs or ()):
        raise OptionError(f"Give the dtype as dtypes=, not as {key} in {name}.")
    return dict(kwargs or {})


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """How models are loaded, and what a run asks of them."""

    prompts: tuple[str, ...] = option(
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
        f"One of {listed(_DTYPES, 'or')}, or several. The default, auto, is the checkpoint's own.",
        "--dtype NAME",
        many=True,
    )
    max_new_tokens: int = option(
        32,
        functools.partial(checked_count, "max_new_tokens"),
        "Every sequence gets exactly this many, greedily. Default: 32.",
        "--max-new-tokens N",
        int,
    )
    device: str = option("auto", _device, "auto, cpu, gpu, cuda:N or mps.", "--device NAME")
    task: str = option(
        "generate", _task, "generate, or forward for bare forward passes.", "--task NAME"
    )
    chat: bool = option(False, bool, "Put each prompt into the model's chat template.", "--chat")
    model_kwargs: Mapping[str, Any] = option(
        None,
        functools.partial(_kwargs, "model_kwargs"),
        "For `from_pretrained`. Remote code runs only with `trust_remote_code`.",
    )
    generate_kwargs: Mapping[str, Any] = option(
        None,
        functools.partial(_kwargs, "generate_kwargs"),
        'For `generate`. {"min_new_tokens": 0} lets sequences end early.',
    )


@dataclass(frozen=True)
class Job:
    """One model in one dtype, at each batch size."""

    model: str
    dtype: str
    options: ModelOptions
    plan: RepeatOptions
    sampling: SamplingOptions
