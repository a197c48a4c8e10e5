"""Working out when a stream's tokens were made, from its chunks' arrival times and counts."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# Chunks that come closer together than this were waiting in a buffer.
_BURST_S = 0.0015
# A chunk may hold a little over one token: a word, or a character that needs several.
_MAX_TOKENS_PER_CHUNK = 1.35
# If the first burst has this share of the chunks, too few come after it to show the pace.
_LARGEST_FIRST_BURST = 2 / 3


class Pace(NamedTuple):
    """The fields of a `Call` that have these names."""

    step_lengths: list[int]
    first_tokens: int | None = 1
    bundled: bool = False


def pace_of(
    ends: Sequence[float], counts: Sequence[int | None], total: int, hidden: int, *, buffered: bool
) -> Pace:
    """Return the tokens at each arrival, and whether their pace is known.

    Args:
        ends: When each chunk of output came.
        counts: The running count that each carried, if any.
        total: The number of tokens in the whole output.
        hidden: How many of them were hidden reasoning, which comes first and is never sent.
        buffered: Whether a network lay between the model and us.
    """
    chunks = len(ends)
    if not chunks:
        return Pace([])
    if running := _running_counts(counts, total):
        pace = Pace(running, running[0], total - running[0] > _MAX_TOKENS_PER_CHUNK * chunks + 1)
    else:
        # Some servers count reasoning tokens separately from the output tokens.
        is_separate = _MAX_TOKENS_PER_CHUNK * (total - hidden) + 1 < chunks
        sent = total if is_separate else max(total - hidden, 1)
        lengths = [total - sent + max(n * sent // chunks, 1) for n in range(1, chunks + 1)]
        if sent > _MAX_TOKENS_PER_CHUNK * chunks + 1:
            return Pace(lengths, None, bundled=True)
        pace = Pace(lengths, total - sent + 1)
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(ends)]
    if not (buffered and gaps_s):
        return pace
    if statistics.median_high(gaps_s) < _BURST_S or sum(gaps_s) < _BURST_S * len(gaps_s):
        pace = pace._replace(bundled=True)
        together = next((n for n, gap_s in enumerate(gaps_s) if gap_s >= _BURST_S), len(gaps_s))
        has_later_bursts = together < _LARGEST_FIRST_BURST * len(gaps_s)
        known = has_later_bursts and sum(gaps_s) >= _BURST_S * len(gaps_s)
        return pace._replace(first_tokens=pace.step_lengths[together] if known else None)
    return pace


def _running_counts(counts: Sequence[int | None], total: int) -> list[int] | None:
    """Return the counts, if every chunk of output had one and they lead up to the total."""
    known = [count for count in counts if count is not None]
    # The last arrival may be that of the end token, which has no output of its own.
    if len(known) < max(len(counts) - 1, 1) or counts[0] is None:
        return None
    known += [total] * (len(counts) - len(known))
    return [*known[:-1], total] if known == sorted(known) and known[-1] <= total else None
