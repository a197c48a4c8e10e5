"""Following a model's layers from card to card, and skipping those that repeat an earlier one."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from llmprof_magic.data.dry_runs import Operator
from llmprof_magic.dryrun.ledger import Ledger
from llmprof_magic.dryrun.shapes import Layout, signature
from llmprof_magic.dryrun.tensors import block_of

_RUN_OF_EACH_KIND = 2  # The first layer may also prepare something for the others.
_PLAIN = (bool, int, float, str, type(None))
_INDEXES = ("layer_idx", "layer_id", "layer_number", "layer_index")


@contextlib.contextmanager
def placed(model: Any, placement: tuple[tuple[str, int], ...], ledger: Ledger) -> Iterator[None]:
    """Copy a module's inputs to its card, and the model's output back, as accelerate does."""

    def moved(card: int, values: Any) -> Any:
        def move(tensor: Any) -> Any:
            block = block_of(tensor)
            return tensor.clone() if block and block.card != card else tensor

        ledger.card = card
        return tree_map_only(torch.Tensor, move, values)

    with contextlib.ExitStack() as hooks:
        modules = dict(model.named_modules()) if len(ledger.levels) > 1 else {}
        for name, card in placement:
            for module in _callable_parts(modules[name]) if name in modules else ():
                hooks.enter_context(
                    module.register_forward_pre_hook(
                        lambda _, *given, card=card: moved(card, given), with_kwargs=True
                    )
                )
        if modules:
            hooks.enter_context(model.register_forward_hook(lambda _, __, out: moved(0, out)))
        yield


def _callable_parts(module: Any) -> list[Any]:
    return list(module) if isinstance(module, torch.nn.ModuleList) else [module]


@functools.lru_cache(maxsize=12)
def _kinds_of_layer(model: Any) -> dict[Any, int]:
    """Number the model's layers, so that those with the same shapes and settings share a number."""
    numbers: dict[Any, int] = {}
    kinds = {}
    settings = vars(model.config.get_text_config(decoder=True)).values()
    for stack in _stacks(model):
        by_layer = [each for each in settings if isinstance(each, list) and len(each) == len(stack)]
        for index, layer in enumerate(stack):
            parts = [
                (type(part), [(k, v) for k, v in vars(part).items() if _is_setting(k, v)])
                for part in layer.modules()
            ]
            weights = [Layout.of(weight) for weight in layer.parameters()]
            schemes = [block.scheme for w in layer.parameters() if (block := block_of(w))]
            kind = repr([id(stack), parts, weights, schemes, [each[index] for each in by_layer]])
            kinds[layer] = numbers.setdefault(kind, len(numbers))
    return kinds


def _is_setting(name: str, value: object) -> bool:
    return isinstance(value, _PLAIN) and name not in _INDEXES


def _stacks(module: Any) -> Iterator[Any]:
    for child in module.children():
        yield from [child] if isinstance(child, torch.nn.ModuleList) else _stacks(child)


class _Call(NamedTuple):
    """What one call of a layer did."""

    rise_bytes: int
    kept_bytes: int
    exact_kept_bytes: int
    work: Counter[Operator]
    output: Any
    """With a `_Slot` for each tensor."""


class _Slot:
    """A tensor that a layer returned: one of its arguments, or a new one."""

    def __init__(self, tensor: Any, arguments: list[Any]) -> None:
        self._place = next((i for i, each in enumerate(arguments) if each is tensor), None)
        self._layout = Layout.of(tensor)

    def filled(self, arguments: list[Any]) -> Any:
        if self._place is not None:
            return arguments[self._place]
        shape, strides, dtype = self._layout
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().block.is_known = False
        return tensor


class Skipping:
    """Runs two layers of each kind, and counts the second's memory and work for each later one."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._calls: dict[Any, list[_Call]] = {}
        self.cache_bytes = 0
        """What the skipped layers would be holding."""

    def begin_pass(self) -> None:
        self._calls.clear()

    @contextlib.contextmanager
    def applied_to(self, model: Any) -> Iterator[None]:
        kinds = _kinds_of_layer(model)
        try:
            for layer, kind in kinds.items():
                layer.forward = functools.partial(self._forward, layer.forward, kind)
            yield
        finally:
            for layer in kinds:
                vars(layer).pop("forward", None)

    def _forward(self, forward: Callable[..., Any], kind: int, *args: Any, **kwargs: Any) -> Any:
        arguments = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        calls = self._calls.setdefault((kind, signature(arguments)), [])
        ledger, card = self._ledger, self._ledger.card
        level, exact = ledger.levels[card], ledger.exact_bytes
        if len(calls) >= _RUN_OF_EACH_KIND:
            call = calls[-1]
            ledger.add_briefly(call.rise_bytes)
            output = tree_map_only(_Slot, lambda slot: slot.filled(arguments), call.output)
            held = exact + call.exact_kept_bytes - ledger.exact_bytes
            ledger.add(level + call.kept_bytes - ledger.levels[card], held)
            ledger.work.update(call.work)
            self.cache_bytes += held
            return output
        peak, work = ledger.peaks[card], ledger.work
        ledger.peaks[card], ledger.work = level, Counter()
        output = forward(*args, **kwargs)
        slots = tree_map_only(torch.Tensor, lambda tensor: _Slot(tensor, arguments), output)
        rise, kept = ledger.peaks[card] - level, ledger.levels[card] - level
        calls.append(_Call(rise, kept, ledger.exact_bytes - exact, ledger.work, slots))
        work.update(ledger.work)
        ledger.peaks[card], ledger.work = max(peak, ledger.peaks[card]), work
        return output
