"""The graph of what the roots reach, and for each object, which roots reach it."""

import bisect
import gc
import heapq
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llmprof_magic.collect.holders import buffers
from llmprof_magic.collect.holders.buffers import Block, Reader
from llmprof_magic.collect.holders.objects import is_a, module_of, size_of
from llmprof_magic.collect.holders.roots import is_users
from llmprof_magic.core.clock import Clock

# One root may take this long. Once all have taken the total, each further one gets very little.
_SECONDS_FOR_ONE = 0.5
_SECONDS_IN_ALL = 1.0
_SECONDS_AFTER_THAT = 0.01
_LARGE_CONTAINER = 20_000  # Of more items than this, only a sample is followed.
_HUGE_CONTAINER = 1_000_000
_SAMPLE = 2_000
_SMALL_BYTES = 4096  # A smaller number or string is no node: it counts towards its container.
_ATOMS = {id(kind) for kind in (int, float, complex, str, bytes, bool, type(None))}
_NEVER_ENTERED = (types.ModuleType, types.CodeType)


class Graph:
    """Nodes are numbered as they are found. A node is an object, or a block that objects share."""

    def __init__(self, stops: Iterable[object]) -> None:
        self.objects: list[Any] = []
        """Each node's object, or its `Block`. This is our only reference to it."""
        self.children: list[list[int]] = []
        self.sizes: list[int] = []
        """The bytes of RAM that an object takes, or those of a block."""
        self.blocks: dict[int, Block] = {}
        self.sampled: list[int] = []
        """The containers of which only a sample was followed."""
        self.unfinished: set[int] = set()
        """The roots for which time ran out."""
        self._references: list[float] = []
        """How many of each object's references the graph explains."""
        self._weights: dict[int, float] = {}
        """For an object in a sample, how many objects it stands for."""
        self._places: dict[object, int] = {}
        self._queue: deque[int] = deque()
        self._readers: dict[int, Reader | None] = {}
        modules = (each for each in list(sys.modules.values()) if is_a(each, types.ModuleType))
        self._stops = {*map(id, stops), *map(id, gc.get_referents(*modules))} - {id(None)}
        self._began = Clock.monotonic()

    def place_of(self, thing: object) -> int | None:
        return self._places.get(id(thing))

    def add(self, things: Sequence[Any]) -> int:
        """Add a root's references and all that they reach, and return its node."""
        self._link(holder := self._new_node(None, 0), things)
        left_s = min(self._began + _SECONDS_IN_ALL - Clock.monotonic(), _SECONDS_FOR_ONE)
        return self._follow(holder, max(left_s, _SECONDS_AFTER_THAT))

    def add_all(self, things: Sequence[Any]) -> int:
        """Add objects that we found ourselves, with no sampling, and return a node for them."""
        self._link_each(holder := self._new_node(None, 0), things, 1.0, counted=False)
        return self._follow(holder, _SECONDS_IN_ALL)

    def _follow(self, holder: int, seconds: float) -> int:
        deadline = Clock.monotonic() + seconds
        while self._queue:
            place = self._queue.popleft()
            if Clock.monotonic() < deadline or self._reader_of(self.objects[place]):
                self._expand(place)
            else:
                self.unfinished.add(holder)
        return holder

    def _new_node(self, thing: object, size: int) -> int:
        self.objects.append(thing)
        self.children.append([])
        self.sizes.append(size)
        self._references.append(0)
        return len(self.sizes) - 1

    def _link(self, parent: int, things: Sequence[Any], *, counted: bool = True) -> None:
        weight = self._weights.get(parent, 1.0)
        if len(things) <= _LARGE_CONTAINER:
            self._link_each(parent, things, weight, counted=counted)
            return
        self._link_each(parent, self._buffers_among(parent, things), weight, counted=counted)
        step = len(things) // _SAMPLE | 1  # An odd step meets a dict's keys and its values.
        sample = [each for each in things[::step] if not self._reader_of(each)]
        self._link_each(parent, sample, weight * step, counted=counted, lists=2)

    def _buffers_among(self, parent: int, things: Sequence[Any]) -> list[Any]:
        """Return a large container's tensors and arrays, and note if a sample may miss much."""

        def kinds_of_all() -> Iterator[int]:
            return map(id, map(type, things))

        present = set(kinds_of_all())
        examples = (things[operator.indexOf(kinds_of_all(), kind)] for kind in present)
        kinds = {id(type(example)) for example in examples if self._reader_of(example)}
        if present - kinds - _ATOMS or len(things) > _HUGE_CONTAINER:
            self.sampled.append(parent)
        is_wanted = map(kinds.__contains__, kinds_of_all())
        return list(itertools.compress(things, is_wanted)) if kinds else []

    def _link_each(
        self, parent: int, things: Sequence[Any], weight: float, *, counted: bool, lists: int = 1
    ) -> None:
        """Each thing stands for `weight` objects. `lists` is how many lists of ours hold it."""
        children, places = self.children[parent], self._places
        for thing in things:
            place = places.get(id(thing))
            if place is None:
                size = size_of(thing)
                # Its container has one reference, and the loop and the call have one each.
                is_unshared = sys.getrefcount(thing) <= 3 + lists
                if id(type(thing)) in _ATOMS and size < _SMALL_BYTES:
                    if is_unshared:
                        self.sizes[parent] += round(weight * size)
                    continue
                if not self._may_enter(thing):
                    continue
                place = places[id(thing)] = self._new_node(thing, size)
                if weight > 1 and is_unshared:
                    self._weights[place] = weight
                    self.sizes[place] = round(weight * size)
                self._queue.append(place)
            children.append(place)
            if counted:
                self._references[place] += 1
            elif not is_a(thing, buffers.tensor_class()):
                self._references[place] = float("inf")

    def _may_enter(self, thing: object) -> bool:
        if id(thing) in self._stops or is_a(thing, *_NEVER_ENTERED):
            return False
        return not is_a(thing, type) or is_users(module_of(thing))  # type: ignore[arg-type]

    def _reader_of(self, thing: object) -> Reader | None:
        if (key := id(type(thing))) not in self._readers:
            self._readers[key] = buffers.reader_for(thing)
        return self._readers[key]

    def _expand(self, place: int) -> None:
        thing = self.objects[place]
        reader = self._reader_of(thing)
        if type(thing) is types.FunctionType:
            self._stops.add(id(thing.__globals__))
        elif type(thing) is types.FrameType:
            self._stops.add(id(thing.f_globals))
        self._link(place, gc.get_referents(thing))
        if reader:
            hidden = reader(thing)
            self._link(place, hidden.counted)
            self._link(place, hidden.uncounted, counted=False)
            self.children[place] += (own := [*map(self._node_of_block, hidden.blocks)])
            if place in self._weights and not is_a(thing, buffers.tensor_class()):
                for block in own:  # The tensors outside a sample are found, but not the arrays.
                    self.sizes[block] = round(self._weights[place] * self.blocks[block].size_bytes)

    def _node_of_block(self, block: Block) -> int:
        if block not in self._places:
            place = self._places[block] = self._new_node(None, block.size_bytes)
            self.blocks[place] = block
        return self._places[block]

    def join_borrowed_blocks(self) -> None:
        """Count memory once where a tensor or a table borrows it from an array."""
        parents = {child: place for place, own in enumerate(self.children) for child in own}
        owned = sorted(
            (block.address, place)
            for place, block in self.blocks.items()
            if block.device == "cpu" and not block.is_borrowed
        )
        for place, block in list(self.blocks.items()):
            before = bisect.bisect(owned, (block.address, len(self.sizes))) - 1
            if block.is_borrowed and block.device == "cpu" and before >= 0:
                address, owner = owned[before]
                if block.address < address + self.blocks[owner].size_bytes:
                    del self.blocks[place]
                    self.sizes[place] = 0
                    self.children[place].append(parents[owner])
                    self._references[parents[owner]] += 1

    def held_from_outside(self) -> list[int]:
        """Return the objects with references that the graph does not explain, as from a library."""
        self.objects.append([])  # Nothing refers to it, so it shows how many references are ours.
        *counts, ours = map(sys.getrefcount, self.objects)
        self.objects.pop()
        return [
            place
            for place, count in enumerate(counts)
            if (extra := count - ours - self._references[place]) > 0
            and self.objects[place] is not None
            and extra > buffers.references_from_cpp(self.objects[place])
        ]

    def reached_by(self, starts: Sequence[Sequence[int]]) -> list[int]:
        """Return for each node a mask, whose bit n says whether `starts[n]` reaches it."""
        masks = [0] * len(self.sizes)
        for bit, places in enumerate(starts):
            for place in places:
                masks[place] |= 1 << bit
        waiting = [place for place, mask in enumerate(masks) if mask]
        is_waiting = set(waiting)
        while waiting:  # Early nodes first, so that most are visited once.
            is_waiting.remove(place := heapq.heappop(waiting))
            mask = masks[place]
            for child in self.children[place]:
                if mask & ~masks[child]:
                    masks[child] |= mask
                    if child not in is_waiting:
                        is_waiting.add(child)
                        heapq.heappush(waiting, child)
        return masks
