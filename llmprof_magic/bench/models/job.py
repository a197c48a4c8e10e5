"""What one fresh process is to measure, checked before any starts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from llmprof_magic.bench.plan import Plan
from llmprof_magic.capture.settings import Settings, checked_count
from llmprof_magic.errors import OptionError
from llmprof_magic.recording.files import users_path
from llmprof_magic.recording.units import listed

DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
TASKS = ("generate", "forward")
USUAL_PROMPT = "Once upon a time, in a small village by the sea, there lived"
USUAL_NEW_TOKENS = 32
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5")


@dataclass(frozen=True)
class Job:
    model: str
    dtype: str
    batch_sizes: tuple[int, ...]
    prompts: tuple[str, ...]
    max_new_tokens: int
    device: str
    task: str
    chat: bool
    model_kwargs: Mapping[str, Any]
    generate_kwargs: Mapping[str, Any]
    plan: Plan
    settings: Settings


def several(name: str, given: object) -> list[Any]:
    """A list, where one value may be given bare."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return [given]
    if not (values := list(given)):
        raise OptionError(f"{name} is empty.")
    return values


def checked_model(model: object) -> str:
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


def checked_dtype(dtype: object) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    if (name := _DTYPE_NAMES.get(name, name)) not in DTYPES:
        raise OptionError(f"A dtype is {listed(DTYPES, 'or')}, not {dtype!r}.")
    return name


def checked_device(device: object) -> str:
    if not re.fullmatch(r"auto|cpu|gpu|mps|cuda(:\d+)?", name := str(device).lower()):
        raise OptionError(f"The device is auto, cpu, gpu, cuda:N or mps, not {device!r}.")
    return name


def checked_prompts(prompts: object) -> tuple[str, ...]:
    texts = several("prompts", USUAL_PROMPT if prompts is None else prompts)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or not text.strip():
            raise OptionError(f"Prompt {number} must be text that is not empty.")
    # A lone surrogate, as from a damaged argument, would stop the tokenizer.
    return tuple(text.encode(errors="replace").decode() for text in texts)


def checked_batch_sizes(sizes: object) -> tuple[int, ...]:
    given = several("batch_sizes", sizes)
    return tuple(dict.fromkeys(checked_count("A batch size", size, 1, 2**20) for size in given))


def checked_kwargs(name: str, kwargs: object) -> dict[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise OptionError(f"{name} must be a dict, not a {type(kwargs).__name__}.")
    for key in {"dtype", "torch_dtype"} & set(kwargs or ()):
        raise OptionError(f"Give the dtype as dtypes=, not as {key} in {name}.")
    return dict(kwargs or {})
