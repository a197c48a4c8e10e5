"""Naming a stretch of the timeline."""

from __future__ import annotations

from contextlib import ContextDecorator

from llmprof_magic.capture.activity import Activity, running
from llmprof_magic.capture.window import Window
from llmprof_magic.errors import OptionError


class span(ContextDecorator):
    """Name a stretch of the timeline: `with span("tokenise"): ...`, or `@span("step")`.

    It is shaded on the chart and gets a row in `Profile.spans`, in every running profile. Outside
    a profile it does nothing. Spans may nest, and may be used on any thread.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise OptionError(f"A span's name must be text, not {name!r}.")
        self.name = name
        self._entered: list[list[tuple[Activity, Window]]] = []

    def _recreate_cm(self) -> span:
        return span(self.name)  # A decorated function may run on several threads at once.

    def __enter__(self) -> None:
        self._entered.append([(activity, activity.open_span(self.name)) for activity in running()])

    def __exit__(self, *_: object) -> None:
        for activity, window in self._entered.pop():
            activity.close_span(window)
