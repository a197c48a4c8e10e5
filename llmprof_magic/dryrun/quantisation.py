"""Quantised weights: which ones are quantised, their size, and what multiplying by one takes.

A quantised weight keeps its shape and dtype in a dry run, so no quantising library is needed.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llmprof_magic.collect.engines.transformers.models import is_linear
from llmprof_magic.data.dry_runs import Operator
from llmprof_magic.errors import LLMProfError


class Scheme(NamedTuple):
    weight_bytes: float
    """The bytes of one weight, with its share of its group's scale."""
    launches: int
    """How many plain operators one product is worth to the host."""
    row_bytes: int = 0
    """The bytes of a scale for each output."""
    unpacked_copies: int = 0
    """How many 16-bit copies of the matrix exist during a product."""
    unpacks_for_one_token: bool = True
    output_bytes: int = 0
    """The bytes that a product briefly takes for each number that it returns."""
    has_experts: bool = False
    """Whether it also covers experts, which are not linear layers."""
    skipped: tuple[str, ...] = ()
    """Patterns of the modules that a checkpoint leaves as they are."""

    def size_bytes(self, weight: Any) -> int:
        return math.ceil(int(weight.numel()) * self.weight_bytes + len(weight) * self.row_bytes)

    def product(self, plain: Operator, weight: Any, result: Any) -> tuple[Operator, int]:
        """Return the cost of a product, and the scratch memory that it takes."""
        whole = weight.numel() * weight.element_size()
        is_one_token = result.numel() == result.shape[-1]
        copies = self.unpacked_copies if self.unpacks_for_one_token or not is_one_token else 0
        scratch = copies * whole + self.output_bytes * result.numel()
        saved = min(whole, plain.moved_bytes) * (1 - self.weight_bytes / weight.element_size())
        moved = round(plain.moved_bytes - saved + 2 * scratch)
        return plain._replace(moved_bytes=moved, launches=plain.launches + self.launches), scratch


# Half a byte for each weight, and a float32 scale for each block of 64.
_NF4 = Scheme(0.5 + 4 / 64, 5, unpacked_copies=1, unpacks_for_one_token=False)
# By the names that `compare_models` has for them.
SCHEMES = {
    "int8": Scheme(1, 3, row_bytes=2, unpacked_copies=1, output_bytes=2),
    "int8-dynamic": Scheme(1, 20, row_bytes=4, output_bytes=8),
    "float8": Scheme(1, 4, row_bytes=4, unpacked_copies=4),
    "llm-int8": Scheme(1, 20, row_bytes=4, output_bytes=4),
    "nf4": _NF4,
}
_TORCHAO = {
    "Int8WeightOnly": "int8",
    "Int8DynamicActivationInt8Weight": "int8-dynamic",
    "Float8WeightOnly": "float8",
}
_SKIPPED_KEYS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore")


def scheme_of(settings: Mapping[str, Any]) -> Scheme:
    """Return the scheme of a checkpoint's `quantization_config`."""
    unnamed = "bitsandbytes" if "load_in_8bit" in settings else "a method that it does not name"
    method = str(settings.get("quant_method", unnamed)).lower()
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        # Double quantisation stores each scale in a byte, with a float32 for every 256 of them.
        scales = 1 / 64 + 4 / 64 / 256 if settings.get("bnb_4bit_use_double_quant") else 4 / 64
        scheme = _NF4._replace(weight_bytes=0.5 + scales)
    elif method == "bitsandbytes" and settings.get("load_in_8bit"):
        scheme = SCHEMES["llm-int8"]
    elif method in ("gptq", "awq"):
        scheme = _in_groups(settings.get("bits", 4), settings.get("group_size", 128))
    elif method == "fp8":
        scheme = Scheme(1 + 4 / 128**2, 20, has_experts=True)  # A scale for each square of 128.
    elif method == "compressed-tensors" and (weights := _of_all_linear_layers(settings)):
        scheme = _in_groups(weights["num_bits"], weights.get("group_size"))
    elif method == "torchao" and (known := [n for n in _TORCHAO if n in str(settings)]):
        scheme = SCHEMES[_TORCHAO[known[0]]]
    else:
        raise LLMProfError(f"it is quantised with {method}, whose sizes are not modelled")
    names = (str(name) for key in _SKIPPED_KEYS for name in settings.get(key) or ())
    patterns = (
        name[3:] if name.startswith("re:") else rf"(^|\.){re.escape(name)}($|\.)" for name in names
    )
    return scheme._replace(skipped=tuple(patterns))


def _of_all_linear_layers(settings: Mapping[str, Any]) -> Any:
    groups = list(settings.get("config_groups", {}).values())
    if len(groups) != 1 or groups[0].get("targets") != ["Linear"]:
        raise LLMProfError("its layers are not all compressed alike, which is not modelled")
    return groups[0]["weights"]


def _in_groups(bits: int, group: int | None) -> Scheme:
    """Each group of weights has a 16-bit scale and a zero point."""
    overhead = (2 + bits / 8) / group if group and group > 0 else 0
    return Scheme(bits / 8 + overhead, 1, has_experts=True)


def is_expert(name: str, weight: Any) -> bool:
    return weight.ndim == 3 and "expert" in name


def quantised_weights(model: Any, scheme: Scheme) -> Iterator[Any]:
    """Yield the matrices of the linear layers, except the output layer and those in float32."""
    head = model.get_output_embeddings()
    kept = (*scheme.skipped, *map(re.escape, model._keep_in_fp32_modules or ()))
    for name, module in model.named_modules():
        if module is head or any(re.search(pattern, name) for pattern in kept):
            continue
        if is_linear(module):
            yield module.weight
        elif scheme.has_experts:
            yield from (w for w in module.parameters(recurse=False) if is_expert(name, w))
