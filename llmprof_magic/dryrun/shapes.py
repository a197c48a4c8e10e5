"""What an operator would return and cost, from torch's kernels for the meta device."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import flop_registry

from llmprof_magic.data.dry_runs import Operator

# These read only the part of their first argument that they return or change.
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_GROUPED_PRODUCTS = {"_grouped_mm", "grouped_mm_fallback"}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def on_meta(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class Prediction(NamedTuple):
    result: Any
    """The operator's result, with tensors on the meta device."""
    cost: Operator | None
    """None if it launches nothing."""


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def signature(value: Any) -> Any:
    """Return a hashable form of some arguments, with the layout of each tensor."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([signature(item) for item in value])
    return type(value), value  # 1, 1.0 and True are equal, but give results of different types.


def moved_bytes(value: Any) -> int:
    """Return the bytes of some tensors. A broadcast axis is read only once."""
    total = 0
    for tensor in tensors_in(value):
        size = tensor.element_size()
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else 1
        total += size
    return total


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Layout.of(value).on_meta()
    return torch.device("meta") if isinstance(value, torch.device) else value


def predict(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prediction:
    name = operator.overloadpacket.__name__
    args, kwargs = tree_map(_on_meta, (args, kwargs))
    if name in _GROUPED_PRODUCTS:
        return _grouped_product(*args[:2])
    schema = operator._schema
    if any(each.name == "device" and each.kwarg_only for each in schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    is_in_place = schema.is_mutable and name.endswith("_")
    result = args[0] if is_in_place else operator(*args, **kwargs)
    if "empty" in name:
        return Prediction(result, None)
    if name in _GATHERS:
        size = moved_bytes(args[1:]) + 2 * moved_bytes(result)
    elif name in _SCATTERS:
        size = 2 * moved_bytes(args[1:])
    else:
        size = moved_bytes(args) + moved_bytes(result)
    if count := flop_registry.get(operator.overloadpacket):
        flops = count(*args, **kwargs, out_val=result)
        cost = Operator(size, flops, dtype_name(args[1].dtype))
        if name in ("mm", "addmm"):
            *_, left, right = tensors_in(args)
            cost = cost._replace(product=(*left.shape, right.shape[1], right.stride(1) == 1))
        return Prediction(result, cost)
    return Prediction(result, Operator(size))


def _grouped_product(rows: Any, experts: Any) -> Prediction:
    """The meta kernel takes only bfloat16. Most cards launch one product for each expert."""
    result = rows.new_empty(len(rows), experts.shape[-1])
    # The expected number of experts that get a row, if the rows choose at random.
    chosen = round(len(experts) * (1 - (1 - 1 / len(experts)) ** len(rows)))
    size = moved_bytes([rows, result]) + chosen * moved_bytes(experts[0])
    flops = 2 * rows.numel() * experts.shape[-1]
    return Prediction(result, Operator(size, flops, dtype_name(rows.dtype), max(chosen, 1)))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
