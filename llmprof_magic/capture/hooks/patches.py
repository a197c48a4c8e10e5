"""Replacing methods of other libraries' classes, and putting them back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
_INHERITED = object()


class Patches:
    """A wrapper may outlive `undo` in somebody's reference, so each must then do nothing."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._made: dict[tuple[type, str], tuple[Any, Any]] = {}
        self._undone = False

    def wrap(self, owner: type, name: str, wrapper_of: Callable[[Function], Function]) -> bool:
        """Wrap a method or class method that `owner` itself defines. False if it has none."""
        own = vars(owner).get(name)
        function = own.__func__ if isinstance(own, classmethod) else own
        if not inspect.isfunction(function):
            return False
        wrapper = functools.wraps(function)(wrapper_of(function))
        self.set(owner, name, wrapper if own is function else classmethod(wrapper))
        return True

    def set(self, owner: type, name: str, value: Any) -> None:
        if not self._undone and (owner, name) not in self._made:
            self._made[owner, name] = (vars(owner).get(name, _INHERITED), value)
            setattr(owner, name, value)

    def undo(self) -> None:
        self._undone = True
        while self._made:
            (owner, name), (original, ours) = self._made.popitem()
            if vars(owner).get(name) is not ours:
                continue  # The cell patched it too, and expects its own patch to stay.
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
