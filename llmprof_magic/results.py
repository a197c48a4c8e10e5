"""Getting at results again: from this process's history, and from files."""

from __future__ import annotations

import os
from collections import deque
from typing import Any

from llmprof_magic.comparison import Comparison
from llmprof_magic.profile import Profile
from llmprof_magic.recording import recovery, storage
from llmprof_magic.recording.files import users_path
from llmprof_magic.recording.lineup import Lineup

_history: deque[Profile | Comparison] = deque(maxlen=100)


def remember(result: Profile | Comparison) -> None:
    _history.append(result)


def history() -> list[Any]:
    """This process's last 100 results, each a `Profile` or a `Comparison`, oldest first."""
    return list(_history)


def load(path: str | os.PathLike[str]) -> Any:
    """The `Profile` or `Comparison` that was saved as JSON. Any other file is a `FileError`."""
    saved = storage.read(users_path(path))
    return Comparison(saved) if isinstance(saved, Lineup) else Profile(saved)


def recover() -> list[Profile]:
    """The profiles that dead processes left, oldest first. They stay for a week."""
    return [Profile(found) for path in recovery.orphans() for found in recovery.take(path)]
