"""Findings about the hardware: memory limits, device placement, threads and throttling."""

import itertools
import math

from llmprof_magic.analysis.findings.advice import (
    HALF,
    MOST,
    SOME,
    Advice,
    share_in_models,
    with_tune_hint,
)
from llmprof_magic.analysis.memory import out_of_memory
from llmprof_magic.analysis.memory.breakdown import breakdown
from llmprof_magic.analysis.metrics.cards import ran_on_cpu
from llmprof_magic.analysis.metrics.children import children_did_the_work, has_childrens_models
from llmprof_magic.analysis.metrics.gpu import GpuTotals
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.inference import TRANSFORMERS
from llmprof_magic.data.recording import Gpu
from llmprof_magic.data.units import GIB, counted, listed, show

_NEARLY_FULL = 0.9


def near_memory_limit(analysis: Analysis) -> Advice | None:
    recording = analysis.recording

    def remedy(limit_bytes: float | None) -> str:
        smaller = "Try a smaller batch, shorter sequences or a smaller dtype."
        room_bytes = int(round(_NEARLY_FULL * (limit_bytes or 0), -6))
        return with_tune_hint(recording, smaller, room_bytes) if room_bytes > 0 else smaller

    if recording.out_of_memory:
        general = remedy(breakdown(analysis).available_bytes)
        return Advice(out_of_memory.explained(analysis, general), math.inf)
    is_known = _uses_a_gpu(analysis) and not _may_reserve(analysis)
    for each in analysis.counted_gpus if is_known else ():
        if (share := GpuTotals([each]).need().get("vram_need_pct") or 0) >= 100 * _NEARLY_FULL:
            evidence = f"VRAM peaked at {share:.0f}% of the capacity of {each.gpu.title}."
            return Advice(f"{evidence} {remedy(each.gpu.vram_total_bytes)}", HALF)
    others = recording.others_ram_bytes or 0
    used = (analysis.summary["ram_peak_bytes"] or 0) + others
    if (limit := recording.ram_limit_bytes) and used >= _NEARLY_FULL * limit:
        return Advice(
            f"RAM peaked at {show('_bytes', used)} of {show('_bytes', limit)}, other processes "
            f"included. {remedy(limit - others)}",
            HALF,
        )
    return None


def cpu_with_idle_gpu(analysis: Analysis) -> Advice | None:
    if ran_on_cpu(analysis.recording):
        for each in analysis.gpus:
            busy_pct = each.util.mean(analysis.recording.wall_s)
            if busy_pct is not None and busy_pct < 10:
                return Advice(
                    f"The model ran on the CPU, while {each.gpu.title} was {busy_pct:.0f}% busy. "
                    'Try moving the model and its inputs there, by calling `.to("cuda")` on each.',
                    MOST * share_in_models(analysis),
                )
    return None


def offloaded(analysis: Analysis) -> Advice | None:
    memory = breakdown(analysis)
    if not memory.offloaded_bytes or not any(m.is_split for m in analysis.recording.models_run()):
        return None
    where = "disk" if "disk" in memory.weights_by_device else "the CPU"
    message = (
        f"{show('_bytes', memory.offloaded_bytes)} of {show('_bytes', memory.weights_bytes)} of "
        f"weights are offloaded to {where}, and fetched for every token. Try a quantised or "
        "smaller model that fits."
    )
    return Advice(with_tune_hint(analysis.recording, message), MOST * share_in_models(analysis))


def thread_oversubscription(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    whose = "children_" * has_childrens_models(recording)
    threads = recording.environment.get(f"{whose}torch_threads")
    cores = recording.cpu_limit_cores
    if not isinstance(threads, int) or not cores or not ran_on_cpu(recording):
        return None
    intervals = [
        (call.start_s, call.duration_s) for call in recording.calls if call.engine == TRANSFORMERS
    ]
    intervals += [s for p in recording.passes for s in zip(p.start_s, p.duration_s, strict=True)]
    edges = sorted(edge for t_s, d_s in intervals for edge in ((t_s, 1), (t_s + d_s - 1e-6, -1)))
    at_once = max(itertools.accumulate(step for _, step in edges), default=1)
    if at_once * threads < 1.5 * max(cores, 1):
        return None
    who = f"{at_once} calls ran at once, each with" if at_once > 1 else "torch ran"
    remedy = "one batched call instead of several threads"
    if threads > 1:
        remedy = f"`import torch; torch.set_num_threads({max(int(cores // at_once), 1)})`"
        remedy += " in each child process" if whose else ""
    return Advice(
        f"{who} {counted(threads, 'thread')} on {counted(cores, 'core')}. Try {remedy}.",
        HALF * share_in_models(analysis),
    )


def gpu_shared(analysis: Analysis) -> Advice | None:
    memory = breakdown(analysis)
    if memory.device != "VRAM":
        return None
    is_alone = not has_childrens_models(analysis.recording)
    for card in memory.by_device.values() or [memory]:
        others = card.other_processes_bytes or 0
        # Where the driver lists no processes, the rest may be our CUDA context, or our engine.
        is_in_torch = card.peak_bytes or analysis.recording.out_of_memory
        if not others and is_in_torch and not _may_reserve(analysis) and is_alone:
            others = (card.unattributed_bytes or 0) - round(1.5 * GIB)
        if others >= max(GIB, 0.1 * (card.limit_bytes or 0)):
            return Advice(
                f"Other processes hold {'' if card.other_processes_bytes else 'at least '}"
                f"{show('_bytes', others)} of {card.name}, and share its time and power. Run "
                "`nvidia-smi` to see which processes they are.",
                others / card.limit_bytes if card.limit_bytes else SOME,
            )
    return None


def throttled(analysis: Analysis) -> Advice | None:
    for each in analysis.counted_gpus if _uses_a_gpu(analysis) else ():
        share, reasons = each.throttling()
        if share and share >= 20:
            remedy = _power_remedy(each.gpu) if reasons == ["power cap"] else "Try better cooling."
            return Advice(
                f"GPU {each.gpu.index} was throttled by {listed(reasons)} in "
                f"{share:.0f}% of readings. {remedy}",
                SOME * share / 100,
            )
    return None


def _power_remedy(gpu: Gpu) -> str:
    less_work = "16-bit or quantised weights, or a larger batch, which take less energy per token"
    limit_w, highest_w = gpu.power_limit_w, gpu.highest_power_limit_w
    if not (limit_w and highest_w):
        return f"Try {less_work}."
    if highest_w <= limit_w:
        return f"Its limit of {limit_w:.0f} W is the most that this card allows. Try {less_work}."
    return (
        f"Try a higher power limit than {limit_w:.0f} W, if you are an administrator: "
        f"`nvidia-smi -i {gpu.index} -pl {highest_w:.0f}`."
    )


def _uses_a_gpu(analysis: Analysis) -> bool:
    return not (ran_on_cpu(analysis.recording) or analysis.cards.are_idle)


def _may_reserve(analysis: Analysis) -> bool:
    """Return whether an engine may have taken its memory in advance, whatever the batch needed."""
    recording = analysis.recording
    nearby = [call for call in recording.calls if call.origin != "remote"]
    is_unseen = children_did_the_work(recording) and not has_childrens_models(recording)
    if recording.pids or is_unseen or not all(call.engine.sees_sizes for call in nearby):
        return True
    imported = recording.environment.get("vllm") or recording.environment.get("unhooked_engines")
    return bool(imported and not (nearby or recording.passes))
