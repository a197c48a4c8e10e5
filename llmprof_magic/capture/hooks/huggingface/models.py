"""Describing a model in plain data."""

from __future__ import annotations

from typing import Any

from llmprof_magic.recording.inference import Model


def describe_model(model: Any) -> Model:
    name = str(getattr(model, "name_or_path", "") or type(model).__name__)
    # Quantised weights are integers; the model computes in the type of the others.
    weight = next((p for p in model.parameters() if p.is_floating_point()), None)
    if weight is None:
        return Model(name)
    placement = getattr(model, "hf_device_map", None) or {"": weight.device}
    devices = {
        f"cuda:{place}" if isinstance(place, int) else str(place) for place in placement.values()
    }
    return Model(name, str(weight.dtype).removeprefix("torch."), ", ".join(sorted(devices)))
