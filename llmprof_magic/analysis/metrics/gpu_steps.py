"""The share of a decoding step in which the GPU was busy."""

import statistics

from llmprof_magic.analysis.metrics.tokens import gaps_s
from llmprof_magic.data.metrics import Metrics
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.traces import Step, covered_length

LAUNCH_BOUND_BELOW_PCT = 50
LAUNCH_REMEDY = (
    'Try a larger batch, or CUDA graphs: pass `cache_implementation="static"` to generate, or '
    'compile the model with `mode="reduce-overhead"`.'
)
# Kernels take longer as the cache grows, so the steps that are compared must be close together.
_NEXT_STEPS = 16


def step_metrics(recording: Recording) -> Metrics:
    """Return the figures of the traced call that took longest.

    Tracing slows the host far more than the device, so the kernels' time is compared with the
    untraced steps that follow.
    """
    traced = [call for call in recording.calls if call.traced_steps]
    for call in sorted(traced, key=lambda call: -call.duration_s):
        steps = [
            step
            for trace in recording.traces
            if trace.start_s <= call.start_s < trace.start_s + trace.duration_s
            for step in trace.steps
            if step.phase == "decode" and step.device
        ]
        if steps:
            busy_us = statistics.median(map(_busy_us, steps))
            untraced_s = gaps_s(call)[:_NEXT_STEPS].tolist()
            step_us = 1e6 * statistics.median(untraced_s or [0])
            return {
                "gpu_busy_pct": min(100 * busy_us / step_us, 100.0) if step_us else None,
                "kernels_per_step": statistics.median_low(step.kernels for step in steps),
            }
    return {}


def _busy_us(step: Step) -> float:
    return covered_length((work.start_us, work.start_us + work.duration_us) for work in step.device)
