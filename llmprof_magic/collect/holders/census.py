"""Dividing the memory among its holders.

Memory belongs to the set of all roots that reach it, since it is freed only when they have all
gone. Each such set is a holder. So `Out[3]` and a variable with the same value are one row.
"""

import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llmprof_magic.collect.holders import buffers, garbage, labels
from llmprof_magic.collect.holders.roots import Root, roots_of
from llmprof_magic.collect.holders.walk import Graph
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.collect.system.resident import resident_bytes
from llmprof_magic.core.shell import current_shell
from llmprof_magic.data.holders import Holder, Source
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import MIB, listed, show

MAX_HOLDERS = 200
_SMALLEST_IN_RAM_BYTES = 256 * 1024
_MAX_NAMES = 6
_ABSENCE_NOTED_FROM_BYTES = 16 * MIB
_ESTIMATE_NOTED_FROM_BYTES = 24 * MIB
_MAX_OBJECTS_FOR_GARBAGE = 5_000_000
# A mask has a bit for each thing that reaches some memory.
_OUTSIDE = 0b01  # A library, or anything else that no name reaches.
_GARBAGE = 0b10
_FIRST_ROOT = 2  # The position of the first root's bit. The other roots follow.
_SOURCES: dict[int, Source] = {_OUTSIDE: "unnamed", _GARBAGE: "garbage"}


class Census(NamedTuple):
    holders: list[Holder]
    """The largest ones, largest first."""
    totals: Mapping[tuple[str, Source], int]
    """The bytes of all holders, by device and by "name", "unnamed" or "garbage"."""
    notes: list[Note]


class _Share:
    """The memory on one device that has the same mask."""

    def __init__(self) -> None:
        self.size = 0
        self.resident = 0


def take_census(namespace: Mapping[str, Any], error: BaseException | None = None) -> Census:
    """Call this on a thread of ours. `error` is about to become the last traceback."""
    was_enabled = gc.isenabled()
    gc.disable()  # A collection would run finalizers, and change what is being counted.
    try:
        with buffers.without_overrides():
            return _Counting(namespace, error).census()
    finally:
        if was_enabled:
            gc.enable()


class _Counting:
    def __init__(self, namespace: Mapping[str, Any], error: BaseException | None) -> None:
        self._notes: list[Note] = []
        self._roots, stops = roots_of(namespace, current_shell())
        if error is not None:
            self._roots.append(Root("the error", "error", [error], kind="traceback"))
        graph = self._graph = Graph(stops)
        self._starts = []
        for root in self._roots:
            self._starts.append(graph.add(root.objects))
            root.objects.clear()
        del stops
        graph.join_borrowed_blocks()
        dead = graph.add_all(self._garbage())
        tensors = [each for each in buffers.all_tensors() if graph.place_of(each) is None]
        unreached = graph.add_all(tensors)
        del tensors
        graph.join_borrowed_blocks()
        outside = [unreached, *graph.held_from_outside()]
        self._masks = graph.reached_by([outside, [dead], *([each] for each in self._starts)])
        self._shares = self._add_up()

    def _garbage(self) -> list[Any]:
        """Return the garbage. Finding it is slow, so first see whether it could hold much."""
        graph = self._graph
        if (count := sys.getallocatedblocks()) > _MAX_OBJECTS_FOR_GARBAGE:
            message = f"The search for garbage was cut short, as there are {count:,} objects."
            self._notes.append(Note("cut_short", message))
            return []
        is_held = graph.reached_by([graph.held_from_outside()])
        unexplained = sum(block.size_bytes for n, block in graph.blocks.items() if is_held[n])
        unexplained += sum(
            buffers.bytes_of(t) for t in buffers.all_tensors() if not graph.place_of(t)
        )
        things = garbage.all_objects()
        if unexplained < MIB and all(map(graph.place_of, garbage.large_arrays(things))):
            return []
        return garbage.garbage_among(things)

    def _add_up(self) -> dict[tuple[str, int], _Share]:
        graph = self._graph
        in_ram = {place: block for place, block in graph.blocks.items() if block.device == "cpu"}
        ranges = [(block.address, block.size_bytes) for block in in_ram.values()]
        resident = dict(zip(in_ram, resident_bytes(ranges), strict=True))
        allocated = torch_cuda.block_sizes()
        shares: dict[tuple[str, int], _Share] = defaultdict(_Share)
        for place, (mask, size) in enumerate(zip(self._masks, graph.sizes, strict=True)):
            block = graph.blocks.get(place)
            if block is None and _owners(mask) == _OUTSIDE:
                continue  # A library's small objects are part of the library.
            if block and block.device != "cpu":
                size = allocated.get((block.device, block.address), size)
            share = shares[block.device if block else "cpu", mask]
            share.size += size
            # A block in a sample stands for several.
            share.resident += (
                size * resident[place] // (block.size_bytes or 1)
                if block and place in resident
                else size
            )
        return shares

    def census(self) -> Census:
        own: Counter[tuple[str, int]] = Counter()
        sizes: Counter[tuple[str, int]] = Counter()
        totals: Counter[tuple[str, Source]] = Counter()
        for (device, mask), share in self._shares.items():
            key = device, _owners(mask)
            own[key] += share.resident
            sizes[key] += share.size
            totals[device, _SOURCES.get(key[1], "name")] += share.resident
        large = [
            (device, owners)
            for (device, owners), size in sizes.most_common()
            if device != "cpu" or size >= _SMALLEST_IN_RAM_BYTES
        ]
        holders = [self._holder(*key, own[key]) for key in large[:MAX_HOLDERS]]
        holders.sort(key=lambda holder: -holder.size_bytes)
        if len(large) > MAX_HOLDERS:
            message = f"These are the {MAX_HOLDERS} largest of {len(large):,} holders."
            self._notes.append(Note("cut_short", message))
        if (absent := sizes.total() - own.total()) > _ABSENCE_NOTED_FROM_BYTES:
            message = (
                f"{show('_bytes', absent)} of this memory is not in RAM, since it has never been "
                "written to, or read from its file. Dropping that part frees nothing."
            )
            self._notes.append(Note("not_resident", message))
        has_unnamed = any(size >= MIB for (_, owners), size in sizes.items() if owners == _OUTSIDE)
        self._note_what_was_cut_short(0 if has_unnamed else _ESTIMATE_NOTED_FROM_BYTES)
        return Census(holders, totals, self._notes)

    def _holder(self, device: str, owners: int, own_bytes: int) -> Holder:
        shares = {mask: share for (on, mask), share in self._shares.items() if on == device}
        if owners in _SOURCES:
            size = sum(share.size for mask, share in shares.items() if _owners(mask) == owners)
            if owners == _OUTSIDE:
                names = "tensors that no name reaches"
                return Holder(names, "held by a library", device, "unnamed", size, own_bytes, None)
            figures = (size, own_bytes, own_bytes)
            return Holder("garbage", "cycles", device, "garbage", *figures)
        freed = {m: s for m, s in shares.items() if m & owners and not m & ~(owners | _GARBAGE)}
        frees_bytes = sum(share.resident for share in freed.values())
        bits = [bit for bit in range(len(self._roots)) if owners >> (bit + _FIRST_ROOT) & 1]
        roots = [self._roots[bit] for bit in bits]
        names, kind = self._describe(bits, owners)
        if frees_bytes < own_bytes / 2:
            kind += ", also held by a library or a running function"
        return Holder(
            names,
            kind,
            device,
            min(
                (root.source for root in roots), key=("error", "traceback", "name", "output").index
            ),
            size_bytes=sum(share.size for mask, share in shares.items() if mask & owners),
            own_bytes=own_bytes,
            frees_bytes=frees_bytes,
            variables=tuple(root.variable for root in roots if root.variable),
            statements=tuple(root.statement for root in roots if root.statement),
            records=tuple(root.record for root in roots if root.record),
        )

    def _describe(self, bits: Sequence[int], owners: int) -> tuple[str, str]:
        """Return all its names as text, nearest first, and the kind of what the nearest holds."""
        graph, found = self._graph, []
        for bit in bits[: 2 * _MAX_NAMES]:
            path = labels.path_to(
                graph, self._starts[bit], lambda n: _owners(self._masks[n]) == owners
            )
            found.append((self._roots[bit], path))
        found.sort(key=lambda each: (each[0].source != "name", bool(each[0].kind), len(each[1])))
        names = [_name_of(root, path) for root, path in found[:_MAX_NAMES]]
        if len(bits) > _MAX_NAMES:
            names.append(f"and {len(bits) - _MAX_NAMES:,} more")
        root, path = found[0]
        return ", ".join(names), root.kind or (labels.kind_at_the_end_of(path) if path else "data")

    def _note_what_was_cut_short(self, least_bytes: int) -> None:
        """A small estimate, as of a tokenizer's vocabulary, is not worth a note."""
        large = {mask for (_, mask), share in self._shares.items() if share.size >= least_bytes}
        masks = large.intersection(self._masks[place] for place in self._graph.sampled)
        names = [
            root.name
            for bit, root in enumerate(self._roots)
            if any(mask >> (bit + _FIRST_ROOT) & 1 for mask in masks)
        ]
        if names:
            message = (
                f"The search of {listed(names[:_MAX_NAMES])} was cut short: its small objects are "
                "estimated from a sample, and tensors nested in them may appear under no name."
            )
            self._notes.append(Note("cut_short", message))
        pairs = zip(self._roots, self._starts, strict=True)
        if names := [root.name for root, start in pairs if start in self._graph.unfinished]:
            message = (
                f"The search of {listed(names[:_MAX_NAMES])} was cut short: its size is too low, "
                "and tensors in it may appear under no name."
            )
            self._notes.append(Note("cut_short", message))


def _owners(mask: int) -> int:
    """Return the roots in a mask, or else whichever of the first two bits keeps it alive."""
    return mask & ~(_OUTSIDE | _GARBAGE) or mask & _OUTSIDE or _GARBAGE


def _name_of(root: Root, path: list[Any]) -> str:
    is_one_name = not root.kind and ", " not in root.name
    return root.name + (labels.path_in_words(path) if is_one_name else "")
