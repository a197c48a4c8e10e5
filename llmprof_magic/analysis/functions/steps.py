"""Naming the step of a run that took the most time, and the one that took the most memory."""

from llmprof_magic.analysis.functions.tree import Branch, Functions
from llmprof_magic.analysis.metrics.intervals import covered_s
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.units import MIB, show

NOTABLE_BYTES = 16 * MIB
_NOTABLE_PCT = 3.0
_SHORTEST_S = 0.1  # A shorter run has too few samples to rank its functions.
_NEARLY_ALL = 0.85
_MOST = 0.6
_KINDS_OF_MEMORY = {"torch_increase_bytes": "VRAM", "ram_increase_bytes": "RAM"}


def largest_steps(analysis: Analysis, functions: Functions) -> str:
    """Return a sentence or two, or nothing if the run is no more than a model's call."""
    root = max(functions.roots, key=_seconds, default=None)
    if root is None or _seconds(root) < _SHORTEST_S:
        return ""
    pipeline = root
    while len(steps := _notable(pipeline.callees)) == 1 and _is_nearly_all(steps[0], pipeline):
        if not _notable(steps[0].callees):
            break
        pipeline = steps[0]
    has_users = any(each.function.kind == "user" for each in _notable([*root.walk()][1:]))
    only_generates = _generating_share(analysis) > _NEARLY_ALL
    if not steps or (len(steps) == 1 and (only_generates or not has_users)):
        return ""
    steps = list(map(_unwrapped, steps))
    # An engine's own threads, or other processes, may work while a function waits for them.
    elsewhere_s = (analysis.summary["cpu_s"] or 0) - _seconds(root) + (root.row["waiting_s"] or 0)
    return " ".join(
        filter(None, [_about_time(pipeline, steps, elsewhere_s), _about_memory(pipeline, steps)])
    )


def _unwrapped(step: Branch) -> Branch:
    """Return the user's function that a framework's step only runs, or else the step itself."""
    wrapped = (
        each
        for each in step.walk()
        if each.function.kind == "user"
        and _is_nearly_all(each, step)
        and most_bytes(each) >= _NEARLY_ALL * most_bytes(step) - NOTABLE_BYTES
    )
    return next(wrapped, step)


def minor_generation(analysis: Analysis) -> str:
    """Return a warning for advice on generating, if most of the run was something else."""
    loading_s = 0.0 if analysis.load else analysis.summary["load_s"] or 0.0  # It is paid only once.
    busy_s = covered_s(analysis.tokens.busy)
    if analysis.recording.traffic or not 0 < 2 * busy_s < analysis.recording.wall_s - loading_s:
        return ""
    return f"Generating took only {_generating_share(analysis):.0%} of this run."


def _generating_share(analysis: Analysis) -> float:
    """Return the share of the run in which a request was being served."""
    return covered_s(analysis.tokens.busy) / (analysis.recording.wall_s or 1.0)


def _name(branch: Branch) -> str:
    return f"`{branch.function.short_name}`"


def _seconds(branch: Branch) -> float:
    return float(branch.row["duration_s"])


def most_bytes(branch: Branch) -> int:
    return int(max(branch.row[key] or 0 for key in _KINDS_OF_MEMORY))


def _notable(branches: list[Branch]) -> list[Branch]:
    return [
        each
        for each in branches
        if (each.row["share_pct"] or 0) >= _NOTABLE_PCT or most_bytes(each) >= NOTABLE_BYTES
    ]


def _is_nearly_all(callee: Branch, caller: Branch) -> bool:
    return _seconds(callee) >= _NEARLY_ALL * _seconds(caller)


def _is_a_decorator(branch: Branch) -> bool:
    """Python 3.10 records no enclosing function, so torch's `no_grad` is known by its name."""
    function = branch.function
    is_inner = "<locals>" in function.name or function.name == "decorate_context"
    return is_inner and function.kind != "user"


def _mostly_in(step: Branch, key: str) -> Branch:
    """Return the innermost callee that has most of a step's figure. The user's code comes first."""
    least = _MOST * step.row[key]
    holders = [
        each
        for each in step.walk()
        if (each.row[key] or 0) >= least and (each is step or not _is_a_decorator(each))
    ]
    users = [each for each in holders[1:] if each.function.kind == "user"]
    return max(users or holders, key=lambda each: each.depth)


def _about_time(pipeline: Branch, steps: list[Branch], elsewhere_s: float) -> str:
    step = max(steps, key=_seconds)
    if pipeline.self_s > _seconds(step):
        if not pipeline.depth:
            return ""  # The listing shows which line it was.
        share_pct = pipeline.row["share_pct"] * pipeline.self_s / _seconds(pipeline)
        time = f"{show('_s', pipeline.self_s)} ({share_pct:.0f}%)"
        return f"The code of {_name(pipeline)} itself took the most time: {time}."
    time = f"{show('_s', _seconds(step))} ({step.row['share_pct']:.0f}%)"
    inner = _mostly_in(step, "duration_s")
    is_on_gpu = inner.function.kind == "model" or step.row["torch_increase_bytes"]
    idle_s = (step.row["waiting_s"] or 0) - max(elsewhere_s, 0)
    how = " waiting" * (not is_on_gpu and idle_s > _MOST * _seconds(step))
    how += f" in {_name(inner)}" * (inner is not step)
    return f"{_name(step)} took the most time: {time}{how and ', mostly' + how}."


def _about_memory(pipeline: Branch, steps: list[Branch]) -> str:
    for key, kind in _KINDS_OF_MEMORY.items():
        step = max(steps, key=lambda each: each.row[key] or 0)
        size = step.row[key] or 0
        # What no step was seen to take may be more than any of them took.
        unowned = (pipeline.row[key] or 0) - sum(each.row[key] or 0 for each in steps)
        if size >= max(NOTABLE_BYTES, unowned):
            inner = _mostly_in(step, key)
            is_worth_naming = inner is not step and inner.function.kind == "user"
            where = f", mostly in {_name(inner)}" * is_worth_naming
            is_longest = step is max(steps, key=_seconds) and _seconds(step) >= pipeline.self_s
            subject = "It also" if is_longest else _name(step)
            return f"{subject} took the most memory: {show(key, size)} of {kind}{where}."
    return ""
