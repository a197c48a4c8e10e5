"""Counting what a dry run allocates on each card, and the operators that it calls."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from llmprof_magic.data.dry_runs import Operator

if TYPE_CHECKING:
    from llmprof_magic.dryrun.quantisation import Scheme

_GRANULE_BYTES = 512  # torch's CUDA allocator rounds every size up to a multiple of this.


def rounded(size_bytes: int) -> int:
    return -(-size_bytes // _GRANULE_BYTES) * _GRANULE_BYTES


def _exact(size_bytes: int) -> int:
    return size_bytes if size_bytes > 8 else 0  # A cache's counters are not part of its size.


class Ledger:
    """The bytes in use on each card, their peaks, and the operators that have been called."""

    def __init__(self, cards: int = 1) -> None:
        self.card = 0
        """The card on which new tensors are made."""
        self.levels = [0] * cards
        self.peaks = [0] * cards
        self.exact_bytes = 0
        """The sum of the levels, without the rounding and without single numbers."""
        self.work: Counter[Operator] = Counter()

    def add(self, size_bytes: int, exact_bytes: int = 0) -> None:
        level = self.levels[self.card] = self.levels[self.card] + size_bytes
        self.exact_bytes += exact_bytes
        if level > self.peaks[self.card]:
            self.peaks[self.card] = level

    def add_briefly(self, size_bytes: int) -> None:
        """Count memory that is freed before anything else is allocated."""
        self.add(size_bytes)
        self.add(-size_bytes)


class Block:
    """A storage's entry in the ledger. The storage refers to it, so both are freed together."""

    __slots__ = ("card", "is_known", "ledger", "scheme", "size_bytes")

    def __init__(self, ledger: Ledger, size_bytes: int, *, is_known: bool) -> None:
        self.ledger = ledger
        self.card = ledger.card
        self.size_bytes = size_bytes
        self.is_known = is_known
        """Whether the storage has values."""
        self.scheme: Scheme | None = None
        """How it is stored, if it is a quantised weight."""
        ledger.add(rounded(size_bytes), _exact(size_bytes))

    def __del__(self) -> None:
        self.ledger.levels[self.card] -= rounded(self.size_bytes)
        self.ledger.exact_bytes -= _exact(self.size_bytes)
