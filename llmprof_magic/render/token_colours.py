"""The generated text, coloured by how long each token took."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from llmprof_magic.analysis.run import Analysis
from llmprof_magic.analysis.tokens import TimedRequest
from llmprof_magic.data.track import Floats
from llmprof_magic.data.units import counted, show
from llmprof_magic.errors import LLMProfError, OptionError
from llmprof_magic.render import html
from llmprof_magic.render.token_text import local_tokenizer, pieces

MOST_TOKENS = 2000


@dataclass(frozen=True, repr=False)
class ColouredText:
    """The generated text. A notebook shows `html`; elsewhere it prints as `text`."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "".join(c if c.isprintable() or c in "\n\t" else " " for c in self.text)


class _Word(NamedTuple):
    text: str
    tip: str
    share: float
    """Its place on the colour scale, from 0 to 1."""


def token_latencies_s(row: TimedRequest) -> Floats:
    """Return each token's time: an equal share of the step that added it."""
    lengths = np.minimum(row.call.step_lengths, row.request.output_tokens)
    added = np.diff(lengths, prepend=0)
    return np.repeat(np.diff(row.call.step_ends_s, prepend=0) / np.maximum(added, 1), added)


def coloured_text(analysis: Analysis, tokenizer: Any, limit: int | None) -> ColouredText:
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise OptionError(f"The limit must be a number of tokens or None, not {limit!r}.")
    rows = [(n, row) for n, row in enumerate(analysis.tokens.requests) if row.request.token_ids]
    if not rows:
        if analysis.summary["output_tokens"]:
            raise LLMProfError("This run kept no tokens: it had --no-text, or ended mid-search.")
        raise LLMProfError("This run generated no tokens.")
    fast_s, slow_s = _colour_scale([token_latencies_s(row) for _, row in rows])
    tokenizers = dict(tokenizer) if isinstance(tokenizer, Mapping) else {}
    for_all = None if isinstance(tokenizer, Mapping) else tokenizer
    kept = sum(row.request.output_tokens for _, row in rows)
    room = shown = kept if limit is None else min(limit, kept)
    blocks, texts = [], []
    for number, row in rows:
        if room <= 0:
            break
        model = analysis.recording.models[row.call.model]
        if model.name not in tokenizers:
            tokenizers[model.name] = local_tokenizer(model.name) if for_all is None else for_all
        ids, latencies_s = list(row.request.token_ids or ())[:room], token_latencies_s(row)
        room -= len(ids)
        parts = list(pieces(tokenizers[model.name], ids))
        heading = (
            f"Request {number} · {model.short_name} · {counted(len(latencies_s), 'token')} · "
            f"first after {show('_s', row.ttft_s)}"
        )
        words = [
            _word(text, start, latencies_s[start:end], fast_s, slow_s) for text, start, end in parts
        ]
        blocks.append((heading, words))
        texts.append("".join(text for text, _, _ in parts))
    notes = []
    if shown < kept:
        notes.append(f"The first {shown:,} of {kept:,} tokens; limit=None shows all.")
    markup = html.render("tokens", blocks=blocks, notes=notes, fast_s=fast_s, slow_s=slow_s)
    return ColouredText(str(markup), "\n\n".join(texts + notes))


def _colour_scale(latencies_s: list[Floats]) -> tuple[float, float]:
    """Return its two ends. It reaches at least twice the median, so that an even run looks even."""
    later = np.concatenate([each[1:] for each in latencies_s])
    pool = later if len(later) else np.concatenate(latencies_s)
    fast_s = float(pool.min())
    return fast_s, float(max(2 * np.median(pool), np.percentile(pool, 99), fast_s + 1e-6))


def _word(text: str, position: int, latencies_s: Floats, fast_s: float, slow_s: float) -> _Word:
    letters = (c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text)
    times = ", ".join(show("_s", seconds) for seconds in latencies_s)
    share = float(np.clip((latencies_s.mean() - fast_s) / (slow_s - fast_s), 0, 1))
    return _Word(
        "".join(letters).replace("\n", "↵\n") or "·", f"token {position + 1}: {times}", share
    )
