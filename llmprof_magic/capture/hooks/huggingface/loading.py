"""`from_pretrained`, as a span."""

from __future__ import annotations

from typing import Any

from llmprof_magic.capture.activity import faults_noted, running
from llmprof_magic.capture.hooks.huggingface.generate import wrap_overrides
from llmprof_magic.capture.hooks.huggingface.models import describe_model
from llmprof_magic.capture.hooks.huggingface.state import here
from llmprof_magic.capture.hooks.patches import Function, Patches


def install(owner: type, patches: Patches) -> None:
    def around(original: Function) -> Function:
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if here.loading or not running():
                return original(*args, **kwargs)
            windows = [(activity, activity.open_span("load", "load")) for activity in running()]
            try:
                here.loading = True
                loaded = original(*args, **kwargs)
            finally:
                here.loading = False
                for activity, window in windows:
                    activity.close_span(window)
            with faults_noted("Describing a model"):
                model = loaded[0] if isinstance(loaded, tuple) else loaded
                wrap_overrides(type(model), patches)  # Its class may be newly imported.
                for activity, _ in windows:
                    activity.number_of(describe_model(model, runs=False))
            return loaded

        return from_pretrained

    if not patches.wrap(owner, "from_pretrained", around):
        patches.problems.append(f"Loading is not timed: {owner.__name__} has no from_pretrained.")
