"""The Python that sets a variant up. A worker runs exactly the lines that the user is given."""

import ast
import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.variants import HUB_ARGUMENTS, PROMPT_LOOKUP, QUANTISERS

_LINE_LENGTH = 88
# These arguments may hold a key or a password, which must stay out of a saved result.
_SECRETS = ("token", "use_auth_token", "proxies")
_QUANTISATIONS = {"TorchAoConfig", "BitsAndBytesConfig"}
_COMPUTE_IN_MODELS_DTYPE = """\
for layer in model.modules():
    if hasattr(layer, "compute_dtype"):
        layer.compute_dtype = model.dtype"""
_QUANTISE_CONV1D = """\
# torchao takes only Linear layers, and a Conv1D is one whose weight is transposed.
for name, layer in list(model.named_modules()):
    if isinstance(layer, Conv1D):
        linear = torch.nn.Linear(*layer.weight.shape, device="meta")
        linear.weight = torch.nn.Parameter(layer.weight.T.contiguous())
        linear.bias = layer.bias
        quantize_(linear, {settings})
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, linear)"""


@dataclass
class Recipe:
    """Lines of Python that define `model` and `generate_kwargs`."""

    imports: list[str] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)
    """What the lines import from transformers."""
    preparing: list[str] = field(default_factory=list)
    """Lines that only the user needs. The worker does not run them."""
    loading: list[str] = field(default_factory=list)
    usage: str = ""
    given: dict[str, Any] = field(default_factory=dict)
    """Secrets and values that have no literal, by the variable names that the lines use."""
    names: dict[str, Any] = field(default_factory=dict)
    """What the lines have defined so far."""
    _lines_run: int = 0

    def literal(self, name: str, value: Any) -> str:
        """Return the source of a value, or else the name of a variable that holds it."""
        if name not in _SECRETS:
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                if ast.literal_eval(text := repr(value)) == value:
                    return json.dumps(value, ensure_ascii=False) if type(value) is str else text
        self.given[f"my_{name}"] = value
        return f"my_{name}"

    def arguments(self, values: Mapping[str, Any]) -> list[str]:
        return [f"{name}={self.literal(name, value)}" for name, value in values.items()]

    def _import_lines(self) -> list[str]:
        code = "\n".join([*self.loading, self.usage])
        modules = [name for name in ("functools", "torch") if f"{name}." in code]
        classes = ", ".join(sorted(self.classes))
        last = [f"from transformers import {classes}"] if classes else []
        return [*(f"import {name}" for name in modules), *self.imports, *last]

    def run(self) -> None:
        """Run the lines that have been added since the last call."""
        self.names |= self.given
        exec("\n".join([*self._import_lines(), *self.loading[self._lines_run :]]), self.names)
        self._lines_run = len(self.loading)

    def __str__(self) -> str:
        needs = [f"# First set {', '.join(self.given)} to your own values."] if self.given else []
        lines = [*needs, *self.preparing, *self.loading, self.usage]
        return "\n".join([*self._import_lines(), "", *lines])


def assignment(target: str, function: str, arguments: list[str], after: str = "") -> str:
    line = f"{target} = {function}({', '.join(arguments)}){after}"
    if len(line) <= _LINE_LENGTH:
        return line
    return "\n".join([f"{target} = {function}(", *(f"    {a}," for a in arguments), f"){after}"])


def transformers_recipe(
    job: Job, config: Any, model_class: str, device: str, *, has_conv1d: bool
) -> Recipe:
    """Return the lines that load a model. `add_decoding` adds the rest, once they have run."""
    recipe = Recipe(classes={model_class, "AutoTokenizer"})
    variant = job.variant
    kwargs = job.model_kwargs
    name = recipe.literal("model", job.model)
    trusted = kwargs.pop("trust_remote_code", False)
    if trusted or getattr(config, "auto_map", None):  # Otherwise transformers prompts for it.
        kwargs["trust_remote_code"] = trusted
    source = {k: v for k, v in kwargs.items() if k in (*HUB_ARGUMENTS, "trust_remote_code") and v}
    tokenizer = [name, *recipe.arguments(source)]
    recipe.preparing.append(assignment("tokenizer", "AutoTokenizer.from_pretrained", tokenizer))
    if variant.torch_threads:
        recipe.loading.append(f"torch.set_num_threads({variant.torch_threads})")
    attention = {"attn_implementation": variant.attention} if variant.attention else {}
    settings = {"dtype": variant.dtype} | attention | kwargs
    after_loading = []
    quantiser = QUANTISERS.get(variant.quantize or "")
    if quantiser and quantiser.library == "torchao" and has_conv1d:
        kind = quantiser.settings.partition("(")[0]
        recipe.imports.append(f"from torchao.quantization import {kind}, quantize_")
        recipe.classes.add("Conv1D")
        after_loading.append(_QUANTISE_CONV1D.format(settings=quantiser.settings))
    elif quantiser:
        inside = quantiser.settings
        if quantiser.library == "torchao":
            kind = "TorchAoConfig"
            recipe.imports.append(f"from torchao.quantization import {inside.partition('(')[0]}")
        else:
            kind = "BitsAndBytesConfig"
            # Unless they are told otherwise, 4-bit layers compute in float32 in any model.
            dtype = getattr(config, "dtype", None) if variant.dtype == "auto" else variant.dtype
            if "4bit" in inside and dtype:
                inside += f', bnb_4bit_compute_dtype="{str(dtype).removeprefix("torch.")}"'
            elif "4bit" in inside:  # Only the weights tell this checkpoint's dtype.
                after_loading.append(_COMPUTE_IN_MODELS_DTYPE)
            settings = {"device_map": device} | settings
        recipe.classes.add(kind)
        recipe.loading.append(assignment("quantization", kind, inside.split(", ")))
    arguments = [name, *recipe.arguments(settings)]
    arguments += ["quantization_config=quantization"] if recipe.classes & _QUANTISATIONS else []
    is_quantised = getattr(config, "quantization_config", None) or "quantization_config" in settings
    placed = is_quantised or "device_map" in settings
    move = "" if device == "cpu" else f'.to("{device}")'
    load = f"{model_class}.from_pretrained"
    recipe.loading.append(assignment("model", load, arguments, "" if placed else move))
    recipe.loading += after_loading
    generate = recipe.arguments(job.generate_kwargs)
    if variant.draft and variant.draft != PROMPT_LOOKUP:
        draft = [recipe.literal("draft", variant.draft), "dtype=model.dtype"]
        recipe.loading.append(assignment("draft", load, draft, move))
        generate.append("assistant_model=draft")
    recipe.loading.append(
        assignment("generate_kwargs", "dict", generate).replace("= dict()", "= {}")
    )
    # The runs are greedy, even if the checkpoint asks for sampling.
    greedy = "" if "do_sample" in job.generate_kwargs else "do_sample=False, "
    recipe.usage = f"# model.generate(**inputs, max_new_tokens=..., {greedy}**generate_kwargs)"
    if job.options.task == "forward":
        recipe.usage = "# with torch.no_grad(): model(**inputs)"
    return recipe


def gguf_recipe(job: Job, settings: Mapping[str, Any]) -> Recipe:
    temperature = job.generate_kwargs.get("temp", 0)
    usage = f"# model(prompt, max_tokens=..., temperature={temperature})"
    recipe = Recipe(["from llama_cpp import Llama"], usage=usage)
    arguments = [recipe.literal("model", job.model), *recipe.arguments(settings)]
    recipe.loading.append(assignment("model", "Llama", arguments))
    return recipe
