"""The config of whatever an estimate is given as its model."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmprof_magic import dryrun
from llmprof_magic.bench.models.names import checked_model, is_gguf
from llmprof_magic.collect.engines.transformers.architecture import (
    ALIGNMENT_BYTES,
    OFFSET,
    config_text,
    text_of_config,
)
from llmprof_magic.collect.engines.transformers.models import measure_weights
from llmprof_magic.data.dry_runs import Batch, Setup
from llmprof_magic.data.files import users_path
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.units import MIB, show
from llmprof_magic.errors import LLMProfError, OptionError

_MAX_CONFIG_BYTES = 4 * MIB
_ADAPTERS_SHARE = 0.05  # Of the weights. An adapter that is this small is left out.


def name_of(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        path = Path(os.fspath(model).strip())
        is_config = path.name == "config.json" or not path.name
        return users_path(path).resolve().parent.name if is_config else Model(str(path)).short_name
    config = getattr(model, "config", model)
    settings = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    kind = settings.get("model_type") or getattr(config, "model_type", "the model")
    return Model(str(settings.get("_name_or_path") or kind)).short_name


def config_of(model: Any) -> str:
    """Return a config's text.

    The message of an `LLMProfError` is a clause, which the caller puts after "Cannot estimate".
    """
    if isinstance(model, str | os.PathLike):
        return _read(_config_file(model))
    if isinstance(model, Mapping):
        return json.dumps(dict(model), default=str)
    if hasattr(model, "model_type") and hasattr(model, "to_json_string"):
        return text_of_config(model)
    if text := config_text(model):
        return text
    raise OptionError(
        "A model is a name on the hub, a folder, a config, or a loaded transformers model that "
        f"generates, not a {type(model).__name__}."
    )


def check_weights(model: Any, config: str) -> None:
    """Refuse a loaded model that has been pruned, extended or quantised by hand."""
    if not hasattr(model, "named_modules"):
        return
    real = sum(weight.size_bytes for weight in measure_weights(model)[0].values())
    built = dryrun.dry_run(Setup(config, attention="eager"), Batch(1, 1, 1)).weights_bytes
    if abs(real - built) > _ADAPTERS_SHARE * built:
        raise LLMProfError(
            f"its weights take {show('_bytes', real)}, and those of its config "
            f"{show('_bytes', built)}, so it has been changed"
        )


def _config_file(model: str | os.PathLike[str]) -> Path:
    if os.fspath(model).lower().endswith(".json"):
        return users_path(model)
    if not os.fspath(model).strip():
        raise OptionError("The model's name is empty.")
    name = checked_model(model)
    if is_gguf(name):
        raise LLMProfError("a GGUF file is run by llama.cpp, and a dry run needs transformers")
    if not (folder := Path(name)).is_dir():
        if folder.is_absolute() or name.startswith((".", "~")):
            raise LLMProfError(f"there is no folder {name}")
        return Path(dryrun.download_config(name))
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise LLMProfError("it is an adapter. Give the model that it adapts")
    return folder / "config.json"


def _read(path: Path) -> str:
    try:
        if not path.is_file():
            raise LLMProfError(f"there is no file {path}")
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise LLMProfError(f"{path.name} is over {_MAX_CONFIG_BYTES // MIB} MiB")
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise LLMProfError(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise LLMProfError(f"{path.name} is not valid JSON ({error})") from None
    if not isinstance(settings, dict):
        raise LLMProfError(f"{path.name} is not a JSON object")
    return json.dumps(settings | {OFFSET: _offset_bytes(path.with_name("model.safetensors"))})


def _offset_bytes(weights: Path) -> int:
    """Return how far the weights in a safetensors file are from alignment, which slows a CPU."""
    # The first 8 bytes give the length of the header that follows them.
    with contextlib.suppress(OSError), weights.open("rb") as file:
        return (8 + int.from_bytes(file.read(8), "little")) % ALIGNMENT_BYTES
    return 0
