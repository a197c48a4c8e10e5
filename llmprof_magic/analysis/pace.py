"""Tokens per second against time, summed over everything that ran at once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from llmprof_magic.analysis.tokens import gained
from llmprof_magic.recording.inference import UNCOUNTED, Call, Passes
from llmprof_magic.recording.track import Floats

# For each step: its start, its end and its tokens.
Steps = tuple[Floats, Floats, Floats]


def generated(call: Call) -> Steps:
    edges_s = call.start_s + np.concatenate([[0], call.step_ends_s])
    return edges_s[:-1], edges_s[1:], gained(call)


def read_by(passes: Passes) -> Steps:
    tokens = np.array(passes.tokens, dtype=float)
    counted = tokens != UNCOUNTED
    start_s = np.array(passes.start_s)[counted]
    return start_s, start_s + np.array(passes.duration_s)[counted], tokens[counted]


def pace(parts: Sequence[Steps], end_s: float, points: int) -> tuple[Floats, Floats] | None:
    """The mean rate in each of at most `points` slices, with a step's tokens spread over it.

    Slices are powers of two wide, so that a live curve holds still as it grows.
    """
    if not parts or end_s <= 0:
        return None
    starts_s, ends_s, tokens = (np.concatenate(column) for column in zip(*parts, strict=True))
    if not tokens.any():
        return None
    width_s = 2.0 ** math.ceil(math.log2(end_s / points))
    edges_s = np.append(np.arange(0, max(end_s - width_s / 2, width_s / 2), width_s), end_s)
    ends_s = np.maximum(ends_s, starts_s + 1e-6)
    rates = tokens / (ends_s - starts_s)
    turns_s, changes = np.concatenate([starts_s, ends_s]), np.concatenate([rates, -rates])
    order = turns_s.argsort()
    turns_s, levels = turns_s[order], changes[order].cumsum()
    so_far = np.concatenate([[0], (levels[:-1] * np.diff(turns_s)).cumsum()])
    means = np.diff(np.interp(edges_s, turns_s, so_far)) / np.diff(edges_s)
    return (edges_s[:-1] + edges_s[1:]) / 2, means.round(6).clip(0)
