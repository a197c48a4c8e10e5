"""Patching other libraries for the first of overlapping profiles, and undoing it after the last."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from llmprof_magic import faults
from llmprof_magic.collect.engines.imports import ImportWatcher
from llmprof_magic.errors import describe

Function = Callable[..., Any]
_INHERITED = object()


class Patches:
    """The patches of one engine. A wrapper may outlive `undo`, and must then do nothing."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._made: dict[tuple[type, str], tuple[Any, Any]] = {}
        self._lifted: list[tuple[type, str, Any]] = []
        self._undone = False
        self.undoing = contextlib.ExitStack()
        """The clean-ups that `undo` also runs."""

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

    def lift(self, name: str) -> None:
        """Take out the patches of one method, until `put_back`."""
        for owner, _ in [key for key in self._made if key[1] == name]:
            if ours := self._remove(owner, name):
                self._lifted.append((owner, name, ours))

    def put_back(self) -> None:
        while self._lifted:
            self.set(*self._lifted.pop())

    def undo(self) -> None:
        self._undone = True
        with self.undoing:
            for owner, name in reversed(list(self._made)):
                self._remove(owner, name)

    def _remove(self, owner: type, name: str) -> Any:
        original, ours = self._made.pop((owner, name), (None, None))
        if ours is None or vars(owner).get(name) is not ours:
            return None  # The cell patched it too, and expects its own patch to stay.
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
        return ours


# One engine's hooks: the name of a module, and what patches it once the user has imported it.
# Any number may name the same module, and those of two engines may wrap the same method.
Hooks = Sequence[tuple[str, Callable[[ModuleType, Patches], None]]]


class Installer:
    def __init__(self, engines: Sequence[Hooks]) -> None:
        self._engines = engines
        self._patches: list[Patches] = []
        self._users: set[object] = set()
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def acquire(self, user: object) -> None:
        with self._lock:
            self._users.add(user)
            if len(self._users) == 1:
                self._patches = [Patches() for _ in self._engines]
                names = dict.fromkeys(name for hooks in self._engines for name, _ in hooks)
                self._watcher = ImportWatcher(names, self._install)
                self._watcher.start()
                for name in names:
                    if module := sys.modules.get(name):
                        self._install(module)

    def problems(self) -> list[str]:
        """Return a sentence for each hook that could not be put in."""
        return [problem for patches in self._patches for problem in patches.problems]

    def release(self, user: object) -> None:
        with self._lock:
            if self._users == {user}:
                self._watcher.stop()
                while self._patches:
                    self._patches.pop().undo()
            self._users.discard(user)

    def _install(self, module: ModuleType) -> None:
        with self._lock:
            for hooks, patches in zip(self._engines, self._patches, strict=False):
                for install in (install for name, install in hooks if name == module.__name__):
                    try:
                        install(module, patches)
                    except Exception as error:
                        faults.report(f"Hooking {module.__name__}", error)
                        patches.problems.append(
                            f"Inference may go unseen: this release of {module.__name__} could "
                            f"not be hooked ({describe(error)})."
                        )
