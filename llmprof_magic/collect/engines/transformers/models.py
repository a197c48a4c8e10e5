"""Describing a model in plain data."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

from llmprof_magic.collect.engines.patches import Patches
from llmprof_magic.collect.engines.transformers.weights import Weights, measure_weights, place_name
from llmprof_magic.collect.recorder import EventRecorder, guard, running
from llmprof_magic.data.model_info import Model


class _Seen(NamedTuple):
    plain: Model
    """The description without the architecture, which is cheap to check again."""
    whole: Model
    weights: Weights
    ran_in: weakref.WeakSet[EventRecorder]


# Measuring the weights takes a millisecond or more, so it is done once while the hooks are in.
_seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()


def forget_at_the_end(_: ModuleType, patches: Patches) -> None:
    patches.undoing.callback(_seen.clear)


def describe_model(model: Any, *, runs: bool = True) -> Model:
    """Describe a model, and tell the running profiles the size of all the models now alive."""
    plain, seen = _plain(model), _seen.get(model)
    if seen is None or seen.plain != plain:  # It may have been moved or converted.
        seen = _Seen(plain, plain, {}, weakref.WeakSet())
        with guard("Measuring a model's weights"):
            weights, shape = measure_weights(model)
            seen = seen._replace(whole=replace(plain, shape=shape), weights=weights)
        _seen[model] = seen
    for recorder in running():
        if recorder not in seen.ran_in:
            if runs:
                seen.ran_in.add(recorder)
            ours = [s for s in list(_seen.values()) if recorder in s.ran_in or not runs]
            by_device: Counter[str] = Counter()
            for weight in {key: w for each in ours for key, w in each.weights.items()}.values():
                by_device[weight.device] += weight.size_bytes
            recorder.record_weights(dict(by_device), ran=runs)
    return seen.whole


def _plain(model: Any) -> Model:
    name = str(getattr(model, "name_or_path", "") or type(model).__name__)
    # Quantised weights are integers; the model computes in the type of the others.
    weight = next((p for p in model.parameters() if p.is_floating_point()), None)
    if weight is None:
        return Model(name)
    placement = getattr(model, "hf_device_map", None) or {"": weight.device}
    devices = ", ".join(sorted(set(map(place_name, placement.values()))))
    return Model(name, str(weight.dtype).removeprefix("torch."), devices)
