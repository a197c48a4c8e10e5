"""The speed of an answer, from a card's rates or this CPU's, and from a profile to go by."""

import numpy as np

from llmprof_magic import dryrun
from llmprof_magic.analysis.estimate import recorded, speed
from llmprof_magic.analysis.estimate.answer import Answer
from llmprof_magic.analysis.findings import findings
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.api.profile import Profile, recording_of
from llmprof_magic.collect.system.environment import cpu_name, torch_threads
from llmprof_magic.data.devices import Device
from llmprof_magic.data.dry_runs import Outcome
from llmprof_magic.errors import LLMProfError, OptionError

_FEWEST_STEPS = 3


class Like:
    """The calls of a profile that calibrate the speed: those of the same shape as its last."""

    def __init__(self, profile: object) -> None:
        if not isinstance(profile, Profile):
            raise OptionError(f"like must be a Profile, not a {type(profile).__name__}.")
        recording = self._recording = recording_of(profile)
        calls = [
            call
            for call in recording.calls
            if call.status == "ok" and call.timing != "launch" and recorded.prompts_of(call)
            if len(call.step_ends_s) - call.traced_steps >= _FEWEST_STEPS
        ]
        if not calls or not (batch := recorded.prompts_of(last := calls[-1])):
            raise OptionError(
                f"like needs a profile in which a transformers model generated {_FEWEST_STEPS} "
                "tokens or more."
            )
        try:
            self._call = recorded.setup_of(recording, last), batch
        except LLMProfError as cause:
            raise OptionError(f"like cannot use this profile: {cause}.") from None
        shape = (last.model, last.rows, last.width)
        self._calls = [call for call in calls if (call.model, call.rows, call.width) == shape]
        self.card = recorded.card_of(recording, recording.models[last.model])
        self.threads: int | None = recording.environment.get("torch_threads")
        self.is_this_cpu = not self.card and recording.environment.get("cpu") == cpu_name()

    def measured(self) -> speed.Measured:
        calls = self._calls
        steps_s = [s for c in calls for s in np.diff(c.step_ends_s)[c.traced_steps :].tolist()]
        is_cold = "cold_start" in dict(findings(Analysis(self._recording)))
        warm = [call for call in calls if not (is_cold and call is self._recording.calls[0])]
        prefills_s = [
            call.step_ends_s[0]
            for call in warm
            if not call.traced_steps and not any(each.cached_tokens for each in call.requests)
        ]
        return speed.Measured(dryrun.dry_run(*self._call), prefills_s, steps_s)


def add_speed(answer: Answer, like: Like | None) -> None:
    question, outcome = answer.question, answer.outcome
    if outcome is None or question.too_long:
        return
    device, pace = question.device, speed.Pace()
    on_cpu = device.capability is None
    is_quantised = bool(question.quantize or question.model.is_quantised)
    timer: speed.Timer | None
    if on_cpu and is_quantised:
        answer.notes.append("Speed is not estimated for quantised weights on a CPU.")
        return
    if on_cpu:
        timer, pace = _on_this_cpu(outcome, like if like and like.is_this_cpu else None)
    elif not (timer := speed.card_timer(device)):
        answer.notes.append(
            f"Speed is not estimated: the bandwidth and FLOP/s of the {device.name} are not known."
        )
        return
    elif like:
        pace = _pace_on_a_card(like, device)
    if like and pace == speed.Pace():
        answer.notes.append(f"The profile in like= tells nothing of the speed of {device.name}.")
    answer.speed = speed.speed_of(outcome, timer, pace, on_cpu=on_cpu, is_quantised=is_quantised)


def _on_this_cpu(outcome: Outcome, like: Like | None) -> tuple[speed.Timer, speed.Pace]:
    run = like.measured() if like else None
    outcomes = [outcome, run.outcome] if run else [outcome]
    times = dryrun.time_on_cpu(outcomes, like.threads if like else torch_threads())
    timers = [speed.Timer(each.launch_s, each.operators.__getitem__) for each in times]
    return timers[0], speed.pace_of_cpu(run, timers[1]) if run else speed.Pace()


def _pace_on_a_card(like: Like, card: Device) -> speed.Pace:
    if like.card and (timer := speed.card_timer(like.card)):
        return speed.pace_of_card(like.measured(), timer, is_same_card=like.card.name == card.name)
    return speed.Pace()
