"""Variants: the ways in which one model can be set up."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from llmprof_magic.bench.models.names import checked_model
from llmprof_magic.data.units import listed
from llmprof_magic.errors import OptionError
from llmprof_magic.options import Options, checked_count, option


class Quantiser(NamedTuple):
    library: str
    settings: str
    """The source of torchao's configuration, or of the arguments of `BitsAndBytesConfig`."""


QUANTISERS = {
    "int8": Quantiser("torchao", "Int8WeightOnlyConfig()"),
    "int8-dynamic": Quantiser("torchao", "Int8DynamicActivationInt8WeightConfig()"),
    "float8": Quantiser("torchao", "Float8WeightOnlyConfig()"),
    "llm-int8": Quantiser("bitsandbytes", "load_in_8bit=True"),
    "nf4": Quantiser("bitsandbytes", 'load_in_4bit=True, bnb_4bit_quant_type="nf4"'),
}
DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
PROMPT_LOOKUP = "prompt_lookup"
HUB_ARGUMENTS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
QUANTISING_ARGUMENTS = {"quantization_config", "load_in_4bit", "load_in_8bit"}
# These say which files to load and where to put them, and leave the model as it is.
_LOADING_ARGUMENTS = (
    *HUB_ARGUMENTS,
    *("trust_remote_code", "use_safetensors", "variant", "gguf_file", "low_cpu_mem_usage"),
    *("device_map", "max_memory", "offload_folder", "attn_implementation"),
    *("n_gpu_layers", "n_batch", "n_ctx", "use_mmap"),  # llama.cpp's.
)
_CACHES = ("dynamic", "static", "offloaded", "offloaded_static", "quantized", "none")
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_ALIASES = {
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "8bit": "int8",
    "int8_dynamic": "int8-dynamic",
    "fp8": "float8",
    "int4": "nf4",
    "4bit": "nf4",
    "quantised": "quantized",
    "false": "none",  # As in cache=False.
    "true": "dynamic",
}


def _one_of(what: str, names: tuple[str, ...], given: object) -> str | None:
    if given is None:
        return None
    name = str(given).lower().removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in names:
        raise OptionError(f"{what} must be {listed(names, 'or')}, not {given!r:.40}.")
    return name


def checked_dtype(dtype: object) -> str | None:
    return _one_of("A dtype", DTYPES, dtype)


def checked_kwargs(name: str, kwargs: object) -> dict[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise OptionError(f"{name} must be a dict, not a {type(kwargs).__name__}.")
    for key in kwargs or ():
        if key in ("dtype", "torch_dtype"):
            raise OptionError(f"Give the dtype as dtypes=, not as {key} in {name}.")
        if not (isinstance(key, str) and key.isidentifier()):
            raise OptionError(f"{key!r:.40} in {name} is not the name of an argument.")
    return dict(kwargs or {})


def _attention(attention: object) -> object:
    if attention is not None and not isinstance(attention, str):
        raise OptionError(f'attention must be a name such as "sdpa", not {attention!r:.40}.')
    return attention


def _compile(mode: object) -> object:
    return mode if isinstance(mode, bool) else _one_of("compile, if not True,", _MODES, mode)


def _draft(draft: object) -> str | None:
    if draft in (None, PROMPT_LOOKUP, "prompt-lookup", "lookup"):
        return PROMPT_LOOKUP if draft else None
    return checked_model(draft)


@dataclass(frozen=True, kw_only=True)
class Variant(Options):
    """How a model is set up. A field that is None keeps the default of the model."""

    dtype: str | None = option(None, checked_dtype, "The type of the weights.")
    quantize: str | None = option(
        None, functools.partial(_one_of, "quantize", tuple(QUANTISERS)), "The quantisation."
    )
    attention: str | None = option(None, _attention, "The implementation of attention.")
    cache: str | None = option(None, functools.partial(_one_of, "cache", _CACHES), "The KV cache.")
    compile: bool | str | None = option(None, _compile, "True, or a mode of torch.compile.")
    torch_threads: int | None = option(
        None,
        lambda count: None if count is None else checked_count("torch_threads", count, 1, 1024),
        "The threads of torch, or of llama.cpp.",
    )
    draft: str | None = option(
        None, _draft, "A draft model for speculative decoding, or prompt_lookup."
    )
    model_kwargs: Mapping[str, Any] = option(
        None, functools.partial(checked_kwargs, "model_kwargs"), "For `from_pretrained`."
    )
    generate_kwargs: Mapping[str, Any] = option(
        None, functools.partial(checked_kwargs, "generate_kwargs"), "For `generate`."
    )

    @property
    def suits_gguf(self) -> bool:
        """A GGUF file has a fixed precision, and llama.cpp has its own cache and kernels."""
        return not any([self.dtype, self.quantize, self.cache, self.compile, self.draft])

    @property
    def is_quantised(self) -> bool:
        caches = (self.cache, self.generate_kwargs.get("cache_implementation"))
        own = QUANTISING_ARGUMENTS & set(self.model_kwargs)
        return bool(self.quantize or own or "quantized" in caches)

    @property
    def is_reconfigured(self) -> bool:
        """Whether its `model_kwargs` may change what the model computes."""
        return any(key not in _LOADING_ARGUMENTS for key in self.model_kwargs)

    @property
    def is_altered(self) -> bool:
        return self.is_quantised or self.is_reconfigured

    def unaltered(self) -> "Variant":
        """Return the checkpoint as it is, loaded from the same files and in the same dtype."""
        loading = {k: v for k, v in self.model_kwargs.items() if k in _LOADING_ARGUMENTS}
        return Variant(dtype=self.dtype, model_kwargs=loading)

    @property
    def changes_steps(self) -> bool:
        """Whether step-by-step decoding may give other logits than one pass over the text."""
        return bool(self.cache or self.compile or any("cache" in k for k in self.generate_kwargs))


def checked_variants(variants: object) -> dict[str, Variant]:
    if variants is None:
        return {}
    if not isinstance(variants, Mapping) or not variants:
        raise OptionError('variants maps labels to settings, as in {"half": {"dtype": "float16"}}.')
    keys = [each.name for each in fields(Variant)]
    checked = {}
    for key, settings in variants.items():
        if not (label := str(key).strip()) or label in checked:
            raise OptionError(f"The variant label {key!r} is empty or is used twice.")
        try:
            if not isinstance(settings, Mapping | None):
                raise OptionError(f"It must be a dict, not {settings!r:.40}.")
            if unknown := [name for name in settings or () if name not in keys]:
                raise OptionError(f"There is no key {unknown[0]!r}. The keys are {listed(keys)}.")
            checked[label] = Variant(**(settings or {}))
        except OptionError as error:
            raise OptionError(f"In the variant {label!r}: {error}") from None
    return checked
