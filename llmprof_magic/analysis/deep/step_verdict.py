"""Saying in a sentence or two where a traced step's time goes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from llmprof_magic.analysis.deep.layers import BETWEEN_NAME, TypicalStep, typical_steps
from llmprof_magic.analysis.metrics.gpu_steps import LAUNCH_BOUND_BELOW_PCT, LAUNCH_REMEDY
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.units import show


def main_step(analysis: Analysis, phase: str | None = None) -> TypicalStep | None:
    """Return the first traced model's step of a phase, by default the one that took longest."""
    lengths_s = {row["name"]: row["duration_s"] for row in analysis.phase_rows}
    steps = typical_steps(analysis.recording)
    return max(steps, key=lambda s: (s.phase == phase, lengths_s.get(s.phase, 0)), default=None)


def seconds_by_category(operators: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Return the categories, longest first."""
    seconds: Counter[str] = Counter()
    for row in operators:
        is_python = row["name"] == BETWEEN_NAME
        seconds[BETWEEN_NAME if is_python else row["category"]] += row["duration_s"]
    return dict(seconds.most_common())


def verdict_on_step(analysis: Analysis, step: TypicalStep, *, advises: bool = False) -> str:
    """Describe a step. A card leaves `advises` off, since its findings give the remedy."""
    sentences = []
    summary = analysis.summary
    if step.phase == "decode" and (busy_pct := summary["gpu_busy_pct"]) is not None:
        kernels = f"{summary['kernels_per_step']:,} kernels"
        if busy_pct < LAUNCH_BOUND_BELOW_PCT:
            waited = f"The GPU waited for Python {100 - busy_pct:.0f}% of the time"
            sentences.append(f"{waited}, between the {kernels} of a step.")
            sentences += [LAUNCH_REMEDY] if advises else []
        else:
            sentences.append(f"The GPU worked for {busy_pct:.0f}% of a step, in {kernels}.")
    if step.layers:
        row = max(step.layers, key=lambda row: row["duration_s"])
        roof = f", at {row['roof_pct']:.0f}% of the roofline" if row["roof_pct"] else ""
        sentences.append(
            f"The largest part of a {step.phase} step is {row['module'] or 'the model itself'}: "
            f"{show('_s', row['duration_s'])}, or {show('_pct', row['share_pct'])}{roof}."
        )
    if straggler := step.straggler():
        name, extra_s = straggler
        sentences.append(
            f"{name} takes {show('_s', extra_s)} more than the same module in other layers."
        )
    if not step.on_gpu and (share_pct := step.between_operators_pct()):
        sentences.append(
            f"Up to {share_pct:.0f}% of the step is spent in Python between operators."
        )
    return " ".join(sentences)
