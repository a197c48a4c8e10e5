"""Turning an option that may be any iterable into a list, even if it has no end."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Sized, ValuesView
from typing import Any

from llmprof_magic.data import limits
from llmprof_magic.errors import OptionError


def as_list(given: object) -> list[Any]:
    """Return the items of an iterable, or a bare value in a list. An endless one is refused."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return [given]
    if isinstance(given, list | tuple) or hasattr(given, "nbytes"):  # Its items are in memory.
        return [*given]
    remaining = iter(given)
    items = list(itertools.islice(remaining, _stated_length(given)))
    counted: set[int] = set()
    size = 0
    for item in remaining:
        items.append(item)
        size += _new_bytes(item, counted)
        if len(items) > limits.MAX_ITEMS or size > limits.MAX_TEXT_BYTES:
            raise OptionError(
                f"The {type(given).__name__} object gives more than the limit of "
                f"{limits.MAX_ITEMS:,} items or 256 MiB, and may have no end. "
                "Pass a list, or take its first items with itertools.islice."
            )
    return items


def _stated_length(given: object) -> int:
    """Return the length of a set, a dataset or the like, or 0 if it has none or an absurd one."""
    with contextlib.suppress(TypeError, OverflowError, NotImplementedError):
        if isinstance(given, Sized) and len(given) <= limits.MAX_RECORDS:
            return len(given)
    return 0


def _new_bytes(item: object, counted: set[int], levels: int = 4) -> int:
    """Estimate the memory of an item, such as a chat. A part that items share counts once."""
    if isinstance(item, int | float) or id(item) in counted:
        return 0
    counted.add(id(item))
    parts = item.values() if isinstance(item, dict) else item
    if levels and isinstance(parts, list | tuple | ValuesView):
        return sys.getsizeof(item) + sum(_new_bytes(part, counted, levels - 1) for part in parts)
    size = getattr(item, "nbytes", None)  # An array or a tensor.
    return size if isinstance(size, int) else sys.getsizeof(item)
