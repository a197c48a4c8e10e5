"""Deciding which code took the memory, or queued the GPU work, that appeared between two looks.

Where that cannot be told, it goes to the innermost place that holds every candidate.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from llmprof_magic.collect.stacks.threads import Instruction
from llmprof_magic.core.frames import is_in_a_loop
from llmprof_magic.data.functions import Path, common_path, outline, without_lines


class Sighting(NamedTuple):
    """Where the code was at a sample, a marker, or the start or the end of a model's call."""

    path: Path
    statement: int
    """The marked statement that was running, or 0."""
    instruction: Instruction | None = None
    """Only a sample has one. The code of a sample also ran just before it and just after it."""
    held_gil: bool = False
    """Whether its code had kept the sampler out until then."""


@dataclass
class Gap:
    """The time between two readings, with every sighting from the first to the second."""

    sightings: list[Sighting]
    gained: bool = False
    is_instant: bool = True
    """Whether what it gained could have taken no time, so that any unseen call may have done it."""

    @property
    def stood_still(self) -> bool:
        instructions = {each.instruction and each.instruction.identity for each in self.sightings}
        return len(instructions) == 1 and None not in instructions


def owner_of(gap: Gap, earlier: Gap | None, later: Gap | None) -> Path:
    """Return who gets what a gap gained, given the gaps on both sides of it."""
    first, last = gap.sightings[0], gap.sightings[-1]
    common = functools.reduce(common_path, (each.path for each in gap.sightings))
    was_gaining, goes_on = (bool(each and each.gained) for each in (earlier, later))
    places = [outline(each.path) for each in gap.sightings]
    changes = sum(one != other for one, other in itertools.pairwise(places))
    if not (gap.gained and common):
        owner = common
    elif not (any(each.instruction for each in gap.sightings) or common[-1].kind == "model"):
        owner = common[:1]  # Between two calls of a model, the code may have been anywhere.
    elif last.held_gil and last.path:
        # If it then stays at one instruction, that is a wait which came after the operation.
        has_moved_on = later and later.stood_still and not goes_on
        owner = (
            (*last.path[:-1], last.path[-1]._replace(statement=0)) if has_moved_on else last.path
        )
    elif gap.stood_still and gap.is_instant and not (was_gaining or goes_on):
        # Something ran and came back here: a turn of this function's loop, or else its caller.
        users = last.instruction and last.instruction.users
        if common[-1].kind == "model":
            owner = common
        else:
            owner = _last_user_function(common, or_its_caller=not (users and is_in_a_loop(users)))
    elif changes == 1 and was_gaining != goes_on:
        gaining = first if was_gaining else last
        owner = gaining.path if gaining.instruction and gaining.path else common
    else:
        owner = common
    if owner and not owner[0].statement:
        return (owner[0]._replace(statement=first.statement), *owner[1:])
    return owner


def is_only_around(owner: Path, gap: Gap) -> bool:
    """Return whether the owner is a caller of the code that samples saw, and not that code."""
    seen = {without_lines(outline(each.path)) for each in gap.sightings if each.instruction}
    return without_lines(outline(owner)) not in seen


def _last_user_function(path: Path, *, or_its_caller: bool) -> Path:
    """Cut a path after its innermost function of the user's, or else just before that one."""
    depth = max(depth for depth, function in enumerate(path) if function.kind == "user")
    callers = path[: max(depth, 1)] if or_its_caller else path[: depth + 1]
    return (*callers[:-1], callers[-1]._replace(statement=0))
