"""Asking NVML for a value: old drivers lack calls, and any call may fail now and then."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import pynvml

T = TypeVar("T")

_NO_PERMISSION = 4
_NO_SUCH_CALL = 13
# Also: invalid argument, not supported, wrong struct version, deprecated.
_LASTING = {_NO_PERMISSION, _NO_SUCH_CALL, 2, 3, 25, 26}
_MISMATCH = getattr(pynvml, "NVMLLibraryMismatchError", AttributeError)  # Old releases lack it.


class Query(Generic[T]):
    """One value and the ways to get it, best first.

    A way that has worked is kept, so a series never mixes two kinds of reading.
    """

    def __init__(self, *ways: Callable[[], T]) -> None:
        self._ways = ways
        self.way = 0
        self.worked = False
        self.failures = 0
        self.problem = "the driver gave no reading"

    def __call__(self) -> T | None:
        while self.way < len(self._ways):
            try:
                value = self._ways[self.way]()
            except pynvml.NVMLError as error:
                lasting = error.value in _LASTING
                self.problem = {
                    _NO_PERMISSION: "the driver denies permission",
                    _NO_SUCH_CALL: "the driver is too old to report it",
                }.get(error.value, "not supported on this device" if lasting else f"NVML: {error}")
            except (AttributeError, UnicodeDecodeError, _MISMATCH):
                lasting = True  # A call that this pynvml lacks, or a garbled name on WSL.
            else:
                self.worked = True
                return value
            if self.worked or not lasting:
                self.failures += 1
                return None
            self.way += 1
        return None

    def insist(self) -> T | None:
        """For a fact that is read only once: try again after a passing failure."""
        return next((value for _ in range(4) if (value := self()) is not None), None)
