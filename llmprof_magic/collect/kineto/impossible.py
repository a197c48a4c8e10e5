"""Finding the events whose times cannot be true, as when a driver has lost or garbled them."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from llmprof_magic.collect.kineto.document import Event

_SECOND_US = 1e6
_CLOCK_END_US = 2**63 / 1000  # torch counts nanoseconds in 64 bits.
_LONGEST_TRACE_US = 24 * 3600 * _SECOND_US
_LONGEST_LEAD_US = 60 * _SECOND_US  # From a true start at 0 to the next event.
_LONGEST_QUEUE_US = 3600 * _SECOND_US  # From a launch to its work on the GPU.
_CLOCK_ERROR_US = _SECOND_US  # A GPU's clock drifts from the host's, but by far less than this.
_LONGEST_OVERLAP_US = 20_000  # A kernel may begin just before the last one on its stream ends.
_WITNESSES = 9  # How many neighbours on its stream an event is compared with.


def with_possible_times(events: Sequence[Event], recordings: Sequence[Event]) -> list[Event]:
    """Leave out the events that start far from all others, or last a negative or absurd time.

    `recordings` are the periods in which the profiler ran, where the trace states them.
    """
    stated_us = [each.dur + _CLOCK_ERROR_US for each in recordings if each.dur and each.dur > 0]
    longest_us = min(max(stated_us, default=_LONGEST_TRACE_US), _LONGEST_TRACE_US)
    kept = [
        event
        for event in events
        if abs(event.ts) < _CLOCK_END_US and event.dur is not None and 0 <= event.dur < longest_us
    ]
    # A lost start is written as 0. In a trace that truly starts at 0, other events soon follow.
    if min((event.ts for event in kept if event.ts > 0), default=0) > _LONGEST_LEAD_US:
        kept = [event for event in kept if event.ts > 0]
    starts_us: dict[object, list[float]] = defaultdict(list)
    for event in kept:
        starts_us[event.pid].append(event.ts)
    middle_us = {process: statistics.median_high(own) for process, own in starts_us.items()}
    return [event for event in kept if abs(event.ts - middle_us[event.pid]) < _LONGEST_TRACE_US]


def contradicted(work: Mapping[int, tuple[Event, Event]]) -> set[int]:
    """Return the indexes of the work that its launch, or its neighbours on a stream, contradict.

    `work` maps an index to a GPU's event and its launch. A stream runs one event after another, in
    the order in which a thread launched them.
    """
    streams: dict[object, list[int]] = defaultdict(list)
    for index in sorted(work, key=lambda index: work[index][1].ts):
        event, launch = work[index]
        streams[launch.pid, launch.tid, event.pid, event.tid].append(index)
    found = set(work)
    for indexes in streams.values():
        indexes = _near_their_launch({n: work[n][0].ts - work[n][1].ts for n in indexes})
        # First drop the starts that are too early, by reading the stream backwards in time. That
        # takes two earlier events, since the first one may itself be wrong. Then drop late ends.
        indexes = _in_order({n: -work[n][0].ts for n in reversed(indexes)}, least_witnesses=2)
        found -= set(_in_order({n: work[n][0].end for n in reversed(indexes)}, least_witnesses=1))
    return found


def _near_their_launch(waits_us: dict[int, float]) -> list[int]:
    """Keep the work that ran after its launch, and not absurdly long after it."""
    if not -_CLOCK_ERROR_US < statistics.median_low(waits_us.values()) < _LONGEST_QUEUE_US:
        return list(waits_us)  # The GPU has a clock of its own, so its durations are still right.
    return [n for n, wait_us in waits_us.items() if -_CLOCK_ERROR_US < wait_us < _LONGEST_QUEUE_US]


def _in_order(times_us: dict[int, float], least_witnesses: int) -> list[int]:
    """Of times that should rise, leave out any that is well past most of those that follow it."""
    values, kept = list(times_us.values()), []
    for place, (index, time_us) in enumerate(times_us.items()):
        following = sorted(values[place + 1 : place + 1 + _WITNESSES])
        is_judged = len(following) >= least_witnesses
        if not (is_judged and time_us > following[len(following) // 2] + _LONGEST_OVERLAP_US):
            kept.append(index)
    return kept
