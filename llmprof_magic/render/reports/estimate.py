"""An estimate, several of them, or a forecast, as a card."""

from collections.abc import Mapping, Sequence
from typing import Any

from llmprof_magic.analysis.estimate.answer import Answer, Question
from llmprof_magic.analysis.estimate.fit import CONTEXT_BYTES
from llmprof_magic.analysis.estimate.speed import Duration
from llmprof_magic.data.metrics import heading_of, title_of
from llmprof_magic.data.units import UNKNOWN, counted, scale_for, show
from llmprof_magic.render.spec.memory import Bar, MemoryChart, Part, known_parts
from llmprof_magic.render.spec.plots import BLUE, GREEN, OLIVE, ORANGE, RED, SKY
from llmprof_magic.render.spec.report import Card, Cell, Table, Tile, Verdict, joined

_VERDICTS = {True: "✓ Fits", False: "✗ Does not fit", None: "? Too close to call"}
_FORECASTS = {True: "It should fit", False: "It does not fit", None: "Whether it fits is unknown"}
_COLOURS = {True: GREEN, False: RED, None: OLIVE}
_BOUNDS = {
    "host": "limited by the host",
    "memory": "limited by bandwidth",
    "compute": "limited by arithmetic",
}
_SPEED_KEYS = ("ttft_s", "tpot_s")
# The title and the detail of each.
_FORECAST_TILES = {
    "kv_cache_bytes": ("KV cache", "exact"),
    "peak_bytes": ("Peak", "an estimate"),
    "available_bytes": ("Available", ""),
}
_MAX_BARS = 6
_LARGE_SCORES_SHARE = 0.1  # Of the peak, from which a kernel that holds every score is mentioned.


def figures_of(answer: Answer) -> dict[str, Any]:
    question, outcome, speed = answer.question, answer.outcome, answer.speed
    in_torch = outcome and sum(outcome.peak_bytes)
    first, later = speed or (None, None)
    return {
        "model": question.name,
        "gpu": question.device.name,
        "gpus": len(question.room_bytes),
        "dtype": question.dtype,
        "quantize": question.quantize,
        "attention": outcome and outcome.attention,
        "fits": answer.fits,
        "reason": answer.reason,
        "weights_bytes": outcome and outcome.weights_bytes,
        "kv_cache_bytes": outcome and outcome.cache_bytes,
        "activations_bytes": _activations_bytes(answer) if outcome else None,
        "torch_peak_bytes": in_torch,
        "peak_bytes": outcome and sum(need.peak_bytes for need in answer.needs),
        "peak_by_card_bytes": [need.peak_bytes for need in answer.needs],
        "available_bytes": sum(question.room_bytes),
        "max_batch_size": answer.max_batch_size,
        "max_prompt_tokens": answer.max_prompt_tokens,
        "change": answer.change and answer.change.arguments,
        "ttft_s": first and first.seconds,
        "ttft_range_s": first and (first.low_s, first.high_s),
        "tpot_s": later and later.seconds,
        "tpot_range_s": later and (later.low_s, later.high_s),
        "bound": first and (later or first).bound,
        "notes": _notes(answer),
    }


def _activations_bytes(answer: Answer) -> int:
    assert answer.outcome
    peak = sum(answer.outcome.peak_bytes)
    return max(peak - answer.outcome.weights_bytes - answer.outcome.cache_bytes, 0)


def card_of(answer: Answer, *, is_pending: bool = False) -> Card:
    """With `is_pending`, the limits are still being searched for."""
    question, missing = answer.question, "…" if is_pending else UNKNOWN
    rows, prompt, _ = question.batch
    tiles = [
        Tile("Largest batch", _count(answer.max_batch_size, missing), f"at {prompt:,} tokens"),
        Tile("Longest prompt", _count(answer.max_prompt_tokens, missing), f"at batch {rows:,}"),
    ]
    for key, duration in zip(_SPEED_KEYS, _shown_speed(answer), strict=True):
        if duration:
            tiles.append(Tile(title_of(key), _range(duration), _BOUNDS[duration.bound]))
    words = f"{_VERDICTS[answer.fits]} on {question.place}"
    cards = range(len(answer.needs))
    scale = max((max(each.peak_bytes, each.available_bytes) for each in answer.needs), default=0)
    bars = [_bar(answer, card, scale) for card in cards]
    summed = "All cards together:" if cards[1:] else ""
    return Card(
        question.name,
        "estimate",
        subtitle=joined(_batch(question), question.precision),
        verdict=Verdict(
            words, _COLOURS[answer.fits], joined(answer.reason, _advice(answer), by=" ")
        ),
        tiles=tiles,
        memory=MemoryChart("", bars, _parts(answer, cards), summed) if bars else None,
        notes_below=_notes(answer),
    )


def card_of_several(answers: Sequence[Answer]) -> Card:
    first = answers[0].question
    header = ["On", "Precision", "Verdict", "Needs", "Available", "Largest batch"]
    header += ["Longest prompt", *map(heading_of, _SPEED_KEYS)]
    labels = [joined(each.question.place, each.question.precision) for each in answers]
    sizes = [(need.peak_bytes, need.available_bytes) for each in answers for need in each.needs]
    scale = max(map(max, sizes), default=0)
    bars = [
        _bar(answer, card, scale, label)._replace(has_legend=True)
        for label, answer in zip(labels, answers, strict=True)
        for card in range(len(answer.needs))
    ]
    advice = [
        f"{label}: {words}"
        for label, each in zip(labels, answers, strict=True)
        if (words := joined(each.question.too_long, _advice(each), by=" "))
    ]
    notes = dict.fromkeys(note for each in answers for note in _notes(each))
    return Card(
        first.name,
        "estimate",
        subtitle=_batch(first),
        table_above=Table.of(header, map(_cells, answers), words=3),
        findings=advice[:_MAX_BARS],
        memory=MemoryChart("", bars) if 0 < len(bars) <= _MAX_BARS else None,
        notes_below=list(notes),
    )


def _cells(answer: Answer) -> list[str | Cell]:
    figures = figures_of(answer)
    return [
        answer.question.place,
        answer.question.precision,
        Cell(_VERDICTS[answer.fits], colour=_COLOURS[answer.fits]),
        *(show(key, figures[key]) for key in ("peak_bytes", "available_bytes")),
        *(_count(limit, UNKNOWN) for limit in (answer.max_batch_size, answer.max_prompt_tokens)),
        *(_range(each) if each else UNKNOWN for each in _shown_speed(answer)),
    ]


def _shown_speed(answer: Answer) -> tuple[Duration | None, Duration | None]:
    """Return the TTFT and the TPOT, unless the call does not fit."""
    return answer.speed if answer.speed and answer.fits is not False else (None, None)


def _batch(question: Question) -> str:
    rows, prompt, new = question.batch
    return f"batch {rows:,} · {counted(prompt, 'prompt token')} and {new:,} new"


def _count(count: int | None, missing: str) -> str:
    return missing if count is None else f"{count:,}" if count else "none"


def _range(duration: Duration) -> str:
    """Return both ends to two significant digits, since an estimate is no more precise."""
    size, unit = scale_for("_s", duration.high_s)
    ends = (float(f"{end / size:.2g}") for end in (duration.low_s, duration.high_s))
    return "{:,g}–{:,g}".format(*ends) + unit  # noqa: RUF001


def _advice(answer: Answer) -> str:
    if not answer.change:
        return ""
    arguments = ", ".join(f"{key}={value!r}" for key, value in answer.change.arguments.items())
    return f"It would fit {answer.change.words} (`{arguments}`)."


def _parts(answer: Answer, cards: Sequence[int]) -> list[Part]:
    """Return the parts of the peak on these cards. The cache is split in the weights' ratio."""
    outcome = answer.outcome
    assert outcome
    share = sum(outcome.loaded_bytes[card] for card in cards) / sum(outcome.loaded_bytes)
    weights = round(share * outcome.weights_bytes)
    rest = sum(outcome.peak_bytes[card] for card in cards) - weights
    cache = min(round(share * outcome.cache_bytes), rest)
    context = "CUDA context" if answer.question.device.capability else "Python and libraries"
    return known_parts(
        ("weights", weights, BLUE),
        ("KV cache", cache, ORANGE),
        ("activations", rest - cache, GREEN),
        (context, CONTEXT_BYTES * len(cards), SKY),
    )


def _bar(answer: Answer, card: int, scale: int, label: str = "") -> Bar:
    need = answer.needs[card]
    caption = f"Needs {show('_bytes', need.peak_bytes)}"
    caption = joined(label, f"Card {card}" if answer.needs[1:] else "", caption)
    return Bar(caption, _parts(answer, [card]), scale, limit=need.available_bytes)


def _notes(answer: Answer) -> list[str]:
    notes, outcome, question = list(answer.notes), answer.outcome, answer.question
    if (
        outcome
        and outcome.attention == "math"
        and _activations_bytes(answer) > _LARGE_SCORES_SHARE * sum(outcome.peak_bytes)
    ):
        notes.append(
            f"On the {question.device.name}, torch has no fused attention for this model in "
            f"{question.dtype}, so it holds a score for every pair of tokens."
        )
    return notes


def forecast_card(figures: Mapping[str, Any], batch: str) -> Card:
    tiles = [
        Tile(title, show(key, figures[key]), detail)
        for key, (title, detail) in _FORECAST_TILES.items()
        if figures[key] is not None
    ]
    fits = figures["fits"]
    return Card(
        "Forecast",
        "forecast",
        subtitle=batch,
        verdict=Verdict(_FORECASTS[fits], _COLOURS[fits], figures["reason"] or ""),
        tiles=tiles,
    )
