"""Finding a transformers checkpoint, and a device for it. Only a worker process imports this."""

import contextlib
import importlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from llmprof_magic.api.profiler import Profiler
from llmprof_magic.bench.models import libraries
from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.recipe import Recipe, transformers_recipe
from llmprof_magic.bench.models.variants import HUB_ARGUMENTS, PROMPT_LOOKUP, QUANTISERS
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.errors import LLMProfError, OptionError, describe

_NOT_GENERATING = ("MaskedLM", "Classification", "QuestionAnswering", "PreTraining")
_WITH_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt")


def device_for(job: Job) -> str:
    """Return the torch device to use, or raise `OptionError` if this machine does not have it."""
    wanted = job.options.device
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted in ("auto", "gpu", "cuda") and count:
        return f"cuda:{_cuda_index(job)}"
    if wanted in ("auto", "gpu", "mps") and torch.backends.mps.is_available():
        return "mps"
    if wanted in ("auto", "cpu"):
        return "cpu"
    if wanted.startswith("cuda:") and int(wanted[5:]) < count:
        return wanted
    found = f"only {count} CUDA device(s)" if count else "no GPU"
    raise OptionError(f"Cannot use the device {wanted}: torch {torch.__version__} finds {found}.")


def _cuda_index(job: Job) -> int:
    """Return CUDA's index of the first watched GPU, which nvidia-smi may number differently."""
    if not job.sampling.gpus:
        return 0
    watched = Profiler(gpus=job.sampling.gpus[0]).start().stop().gpus.uuid[0]
    torch.cuda.init()
    seen = torch_cuda.uuids() or []
    if torch_cuda.bare_uuid(watched) not in seen:
        raise OptionError(
            f"CUDA does not see GPU {job.sampling.gpus[0]}; check CUDA_VISIBLE_DEVICES."
        )
    return seen.index(torch_cuda.bare_uuid(watched))


def prepare(job: Job, device: str) -> tuple[Any, Any, Recipe]:
    """Download and import all that loading needs. Return the config, tokenizer and recipe."""
    if how := job.variant.quantize:  # Now that transformers is imported, its limits are known.
        libraries.require(QUANTISERS[how].library, how)
        _import_offline(QUANTISERS[how].library)
    kwargs = job.model_kwargs
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
    trust = {"trust_remote_code": kwargs.get("trust_remote_code", False)}
    try:
        config = transformers.AutoConfig.from_pretrained(job.model, **source, **trust)
    except Exception as error:
        raise LLMProfError(_explain_config_error(job.model, error)) from None
    model_class = _class_for(job, config)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, **source, **trust)
        if not tokenizer("a", add_special_tokens=False).input_ids:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise LLMProfError(f"{job.model} has no usable tokenizer ({describe(error)}).") from None
    for name, where in ((job.model, source), (job.variant.draft, {})):
        if name and name != PROMPT_LOOKUP and not Path(name).is_dir():
            _download_weights(name, where)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
        torch.empty(1, device=device)  # Starting CUDA is not part of loading.
    has_conv1d = config.model_type in _WITH_CONV1D
    recipe = transformers_recipe(job, config, model_class.__name__, device, has_conv1d=has_conv1d)
    return config, tokenizer, recipe


def _import_offline(library: str) -> None:
    """Import a library in the hub's offline mode, since bitsandbytes would download code."""
    constants = huggingface_hub.constants
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        importlib.import_module(library)
    except Exception as error:  # Most often, it was made for an older torch.
        raise LLMProfError(
            f"{library} cannot be imported with torch {torch.__version__} ({describe(error)}). "
            f"Try `pip install --upgrade {library}`."
        ) from None
    finally:
        constants.HF_HUB_OFFLINE = before


def _explain_config_error(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return (
            f"{name} would run its own code. If you trust it, pass --trust-remote-code, or "
            'model_kwargs={"trust_remote_code": True}.'
        )
    if Path(name).is_dir():
        if not (Path(name) / "config.json").exists():
            return f"The folder {name} has no config.json, so it is not a transformers model."
    elif isinstance(error, OSError) or "Repo id" in str(error):
        return (
            f"Cannot find the model {name}: it is not a folder here, and the hub does not offer "
            "it. Check its name, your access to it, and the network."
        )
    return f"Cannot read the configuration of {name} ({describe(error)})."


def _class_for(job: Job, config: Any) -> Any:
    architecture = next(iter(config.architectures or ()), "")
    if job.options.task == "generate" and architecture.endswith(_NOT_GENERATING):
        raise LLMProfError(
            f"{job.model} is a {architecture} and generates no text; use --task forward."
        )
    if job.options.task == "forward" and hasattr(transformers, architecture):
        return getattr(transformers, architecture)
    auto = (
        transformers.AutoModelForSeq2SeqLM
        if config.is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )
    if type(config) in auto._model_mapping:
        auto._model_mapping[type(config)]  # This imports its module.
    elif not getattr(config, "auto_map", None):
        raise LLMProfError(
            f"{job.model} is a {config.model_type} model, which does not generate from text."
        )
    return auto


def _download_weights(name: str, source: dict[str, Any]) -> None:
    """Download safetensors weights now. Other formats are downloaded during the timed loading."""
    with contextlib.suppress(Exception):
        huggingface_hub.hf_hub_download(name, "model.safetensors", **source)
        return
    with contextlib.suppress(Exception):
        index = huggingface_hub.hf_hub_download(name, "model.safetensors.index.json", **source)
        for shard in set(json.loads(Path(index).read_bytes())["weight_map"].values()):
            huggingface_hub.hf_hub_download(name, shard, **source)
