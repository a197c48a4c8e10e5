"""A log of which line or function took each interval. However long the run, it stays small."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from llmprof_magic.data.inference import STEADY_BYTES, Counters

T = TypeVar("T")
# After this many intervals, those of one place that are near each other are added up.
MAX_IN_ORDER = 10_000
_POOL_SHARE = 0.01  # "Near" is this share of the run so far.
_NOWHERE = -1


@dataclass(slots=True)
class Piece:
    place: int
    """A line, or a node of the call tree."""
    start_s: float
    duration_s: float
    counters: Counters
    pooled: bool = False
    ends_falling: bool = False
    """Whether RAM may have been past its peak at the last reading, which is then no peak."""

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s


class TimeLog(Generic[T]):
    """Pieces come in order. `saved` turns a finished one into its saved form."""

    def __init__(self, saved: Callable[[Piece], T]) -> None:
        self.saved = saved
        self.items: list[T] = []
        self.latest: Piece | None = None
        """The piece that may still grow."""
        self._pieces: list[Piece] = []
        self._pool: dict[int, Piece] = {}
        self._pool_start_s = 0.0

    def add(self, piece: Piece) -> None:
        latest = self.latest
        if latest and latest.place == piece.place:
            latest.duration_s = piece.end_s - latest.start_s
            latest.counters = _joined(latest.counters, piece.counters, latest.ends_falling)
            if piece.counters.ram_start_bytes is not None:
                latest.ends_falling = piece.ends_falling
        else:
            self.end_piece()
            self.latest = piece

    def end_piece(self) -> None:
        piece, self.latest = self.latest, None
        if piece is None:
            return
        if len(self._pieces) < MAX_IN_ORDER:
            self._keep(piece)
            return
        if piece.end_s - self._pool_start_s > _POOL_SHARE * piece.end_s:
            self._empty_pool()
            self._pool_start_s = piece.start_s
        if (known := self._pool.setdefault(piece.place, piece)) is not piece:
            cpu_s = _added(known.counters.cpu_s, piece.counters.cpu_s)
            known.counters = replace(max(known.counters, piece.counters, key=growth), cpu_s=cpu_s)
            known.duration_s += piece.duration_s
            known.pooled = True

    def _empty_pool(self) -> None:
        start_s, pooled = self._pool_start_s, any(each.pooled for each in self._pool.values())
        for piece in self._pool.values():
            self._keep(replace(piece, start_s=start_s, pooled=True) if pooled else piece)
            start_s += piece.duration_s
        self._pool.clear()

    def _keep(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self.items.append(self.saved(piece))

    def finish(
        self, end_s: float, overriding: Iterable[Piece], left_out: Iterable[tuple[float, float]]
    ) -> list[T]:
        """Return everything up to `end_s`, without the starts and lengths that are `left_out`.

        The `overriding` pieces take their time from others.
        """
        self.end_piece()
        self._empty_pool()
        pieces = _overridden(self._pieces, deque(overriding))
        holes = deque(Piece(_NOWHERE, *interval, Counters()) for interval in left_out)
        pieces = [piece for piece in _overridden(pieces, holes) if piece.place != _NOWHERE]
        for piece in pieces:
            if piece.end_s > end_s:
                piece.start_s = min(piece.start_s, end_s)
                piece.duration_s = end_s - piece.start_s
        return list(map(self.saved, pieces))


def _overridden(pieces: list[Piece], overriding: deque[Piece]) -> list[Piece]:
    """Lay pieces over others. One that is wholly covered stays, with its counters and no time."""
    result: list[Piece] = []
    taken_until_s = 0.0

    def take_next() -> float:
        new = overriding.popleft()
        if result and result[-1].place == new.place and new.start_s - result[-1].end_s < 1e-6:
            result[-1].duration_s = new.end_s - result[-1].start_s
        else:
            result.append(new)
        return new.end_s

    for piece in pieces:
        counters = piece.counters
        while True:
            start_s = max(piece.start_s, taken_until_s)
            end_s = min(piece.end_s, overriding[0].start_s) if overriding else piece.end_s
            if counters is piece.counters or end_s > start_s:
                length_s = max(end_s - start_s, 0.0)
                result.append(Piece(piece.place, start_s, length_s, counters, piece.pooled))
            if not overriding or overriding[0].start_s >= piece.end_s:
                break
            taken_until_s, counters = take_next(), Counters(0.0)
    while overriding:
        take_next()
    return result


def growth(counters: Counters) -> int:
    """Return the most that RAM or torch's memory rose above its starting level, in bytes."""
    return max(ram_growth(counters), torch_growth(counters))


def ram_growth(counters: Counters) -> int:
    return (counters.ram_peak_bytes or 0) - (counters.ram_start_bytes or 0)


def torch_growth(counters: Counters) -> int:
    return (counters.torch_peak_bytes or 0) - (counters.torch_start_bytes or 0)


def _added(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


def _saw_the_peak(gauge: str, first: Counters, second: Counters) -> bool:
    """Return whether the first interval rose to a level that lasted, which the second kept to."""
    start, peak, later_start, later_peak = (
        getattr(each, f"{gauge}_{name}_bytes") or 0
        for each in (first, second)
        for name in ("start", "peak")
    )
    has_lasted = not getattr(first, f"{gauge}_unseen_bytes") or later_start >= peak - STEADY_BYTES
    has_risen = peak > start + STEADY_BYTES
    return bool(has_lasted and has_risen and later_peak <= peak + STEADY_BYTES)


def _joined(first: Counters, second: Counters, ram_was_falling: bool) -> Counters:
    """Return the counters of two intervals that follow each other."""
    cpu_s = _added(first.cpu_s, second.cpu_s)
    if first.ram_start_bytes is None or second.ram_start_bytes is None:
        both = second if first.ram_start_bytes is None else first
    else:
        both = first.with_peaks_of(second)
        for gauge in ("torch",) if ram_was_falling else ("ram", "torch"):
            if _saw_the_peak(gauge, first, second):
                setattr(both, f"{gauge}_unseen_bytes", 0)
    both.cpu_s = cpu_s
    return both
