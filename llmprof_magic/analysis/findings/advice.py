"""What a rule finds, how its gain is judged, and the remedies that several rules share.

Code in a message is in backticks. A statement must run in a kernel that has done no more than
`%load_ext llmprof_magic`, so it imports what else it needs, and assumes no variable's name.
"""

import json
from typing import NamedTuple

from llmprof_magic.analysis.metrics.intervals import Interval, covered_s
from llmprof_magic.analysis.metrics.tokens import intervals_of
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.recording import Recording

# Where a gain cannot be measured, one of these shares is assumed. They only rank, and are never
# shown.
MOST = 0.9
HALF = 0.5
SOME = 0.2
LITTLE = 0.02

FIND_HOLDER = "`%llmprof_memory` or `llmprof_magic.holders()` names what holds it."
WARM_UP = "Try a warm-up call first, or start the cell with `%%llmprof --warmup 1`."
LOWER_THE_LOAD = "Try a lower load."

_LONGEST_NAME = 300


class Advice(NamedTuple):
    message: str
    gain: float
    """The share of the run's time, or of the memory's limit, that its remedy could save."""


def share_of_run(analysis: Analysis, duration_s: float) -> float:
    return min(duration_s / (analysis.recording.wall_s or 1.0), 1.0)


def share_in_models(analysis: Analysis) -> float:
    """Return the share of the run in which a request or a forward pass was running."""
    recording = analysis.recording
    intervals = [*map(Interval.of, recording.calls), *intervals_of(recording.passes)]
    return share_of_run(analysis, covered_s(intervals))


def share_in_phase(analysis: Analysis, phase: str) -> float:
    rows = (row for row in analysis.phase_rows if row["name"] == phase)
    return share_of_run(analysis, sum(row["duration_s"] for row in rows))


def with_tune_hint(
    recording: Recording, message: str, memory_limit_bytes: int | None = None
) -> str:
    """Add the call that tunes the run's model, if another process could load that model."""
    call = max(recording.calls, key=lambda call: call.duration_s, default=None)
    if call is None or (call.rows and not call.width):  # A search sends only text.
        return message
    model = recording.models[call.model]
    name = json.dumps(model.name, ensure_ascii=False)
    is_plain = name.isprintable() and "`" not in name and len(name) <= _LONGEST_NAME
    if not (is_plain and model.has_checkpoint and (model.dtype or "").isidentifier()):
        return message
    arguments = [name, f'dtype="{model.dtype}"']
    if call.batch_size > 1:
        arguments.append(f"batch_size={call.batch_size}")
    if memory_limit_bytes:
        arguments.append(f"memory_limit_bytes={memory_limit_bytes:_}")
    code = f"`llmprof_magic.tune({', '.join(arguments)})`"
    if memory_limit_bytes or model.is_split:
        return (
            f"{message} {code} looks for a set-up that fits. It loads the model again, so free "
            "this copy first, and pass it your longest `prompts`."
        )
    return f"{message} {code} tries the remedies that suit this machine, on a copy of the model."
