"""Describing a model in plain data."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from llmprof_magic.capture.activity import Activity, faults_noted, running
from llmprof_magic.capture.hooks.huggingface.weights import Weights, place_name, weigh
from llmprof_magic.recording.inference import Model


class _Seen(NamedTuple):
    plain: Model
    whole: Model
    weights: Weights
    told: weakref.WeakSet[Activity]


# Weighing takes a millisecond or more, so it is done once while the hooks are in.
_seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()


def forget_models() -> None:
    _seen.clear()


def describe_model(model: Any, *, runs: bool = True) -> Model:
    """Also tells the running profiles how much the models that are alive weigh together."""
    plain, seen = _plain(model), _seen.get(model)
    if seen is None or seen.plain != plain:  # It may have been moved or converted.
        seen = _Seen(plain, plain, {}, weakref.WeakSet())
        with faults_noted("Weighing a model"):
            weights, shape = weigh(model)
            seen = seen._replace(whole=replace(plain, shape=shape), weights=weights)
        _seen[model] = seen
    for activity in running():
        if activity not in seen.told:
            if runs:
                seen.told.add(activity)
            ours = [s for s in list(_seen.values()) if activity in s.told or not runs]
            by_device: Counter[str] = Counter()
            for weight in {key: w for each in ours for key, w in each.weights.items()}.values():
                by_device[weight.device] += weight.size_bytes
            activity.weighed(dict(by_device), ran=runs)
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
