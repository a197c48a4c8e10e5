"""Getting at results again: from this process's history, and from files."""

import os
from collections import deque
from typing import Any

from llmprof_magic.comparison import Comparison
from llmprof_magic.data import recovery, storage
from llmprof_magic.data.comparison import ComparisonData
from llmprof_magic.data.files import users_path
from llmprof_magic.profile import Profile

_history: deque[Profile | Comparison] = deque(maxlen=100)


def remember(result: Profile | Comparison) -> None:
    _history.append(result)


def history() -> list[Any]:
    """Return this process's last 100 results, each a `Profile` or a `Comparison`, oldest first."""
    return list(_history)


def load(path: str | os.PathLike[str]) -> Any:
    """Open a `Profile` or `Comparison` that was saved as JSON. Any other file is a `FileError`."""
    saved = storage.read(users_path(path))
    return Comparison(saved) if isinstance(saved, ComparisonData) else Profile(saved)


def recover() -> list[Profile]:
    """Return the profiles that dead processes left, oldest first. They stay for a week."""
    return [Profile(found) for path in recovery.orphans() for found in recovery.read(path)]
