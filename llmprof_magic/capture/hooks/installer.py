"""Puts the hooks in for the first of several overlapping profiles, and out after the last."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import ModuleType

from llmprof_magic.capture.hooks.imports import ImportWatcher
from llmprof_magic.capture.hooks.patches import Patches
from llmprof_magic.errors import describe
from llmprof_magic.recording.model import Recording

Install = Callable[[ModuleType, Patches], None]


class Installer:
    def __init__(self, installers: Mapping[str, Install]) -> None:
        self._installers = installers
        self._watcher = ImportWatcher(installers, self._install)
        self._patches = Patches()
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
                self._patches = Patches()
                self._watcher.start()
                for name in self._installers:
                    if module := sys.modules.get(name):
                        self._install(module)

    def release(self, user: object, recording: Recording) -> None:
        """Also tells the recording of any hook that could not be put in."""
        with self._lock:
            if user not in self._users:
                return
            try:
                for problem in self._patches.problems:
                    recording.note(problem)
            finally:
                self._users.remove(user)
                if not self._users:
                    self._watcher.stop()
                    self._patches.undo()

    def _install(self, module: ModuleType) -> None:
        with self._lock:
            if not self._users:
                return
            try:
                self._installers[module.__name__](module, self._patches)
            except Exception as error:
                self._patches.problems.append(
                    f"Inference may go unseen: this release of {module.__name__} could not be "
                    f"hooked ({describe(error)})."
                )
