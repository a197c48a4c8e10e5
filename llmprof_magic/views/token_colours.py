"""The generated text, coloured by how long each token took."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.tokens import Timed
from llmprof_magic.errors import LLMProfError, OptionError
from llmprof_magic.recording.track import Floats
from llmprof_magic.recording.units import counted, show
from llmprof_magic.views import markup
from llmprof_magic.views.token_text import local_tokenizer, pieces

MOST_TOKENS = 2000


@dataclass(frozen=True, repr=False)
class ColouredText:
    """A notebook shows `html`; elsewhere it prints as `text`."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "".join(c if c.isprintable() or c in "\n\t" else " " for c in self.text)


def token_latencies_s(row: Timed) -> Floats:
    """A step's time goes to the tokens that it added, in equal shares."""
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
    scale = _Scale([token_latencies_s(row) for _, row in rows])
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
        words = "".join(
            scale.word(text, start, latencies_s[start:end]) for text, start, end in parts
        )
        blocks.append(f'{markup.lines([heading])}<div style="{_TEXT_STYLE}">{words}</div>')
        texts.append("".join(text for text, _, _ in parts))
    rest = (
        [f"The first {shown:,} of {kept:,} tokens; limit=None shows all."] if shown < kept else []
    )
    html = f"{scale.key()}{''.join(blocks)}{markup.lines(rest)}"
    return ColouredText(
        f'<div class="llmprof-tokens" style="{markup.FRAME_STYLE}">{html}</div>',
        "\n\n".join(texts + rest),
    )


_TEXT_STYLE = "white-space:pre-wrap;font-size:16px;line-height:1.9;margin-bottom:10px"


class _Scale:
    """One hue, so that it reads without colour vision. It reaches at least twice the median, so
    that an even pace looks even."""

    def __init__(self, latencies_s: list[Floats]) -> None:
        later = np.concatenate([each[1:] for each in latencies_s])
        pool = later if len(later) else np.concatenate(latencies_s)
        self._fast_s = float(pool.min())
        self._slow_s = float(max(2 * np.median(pool), np.percentile(pool, 99), self._fast_s + 1e-6))

    def _colour(self, share: float) -> str:
        return f"background-color:rgba(230,120,0,{0.08 + 0.67 * min(max(share, 0), 1):.2f})"

    def word(self, text: str, position: int, latencies_s: Floats) -> str:
        share = (latencies_s.mean() - self._fast_s) / (self._slow_s - self._fast_s)
        times = ", ".join(show("_s", seconds) for seconds in latencies_s)
        letters = (
            c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text
        )
        visible = escape("".join(letters)).replace("\n", "↵\n") or "·"
        return (
            f'<span title="token {position + 1}: {times}" '
            f'style="{self._colour(share)};padding:2px 0;margin-right:1px">'
            f"{markup.without_maths(visible)}</span>"
        )

    def key(self) -> str:
        swatches = "".join(
            f'<span style="{self._colour(step / 5)};padding:0 9px">&nbsp;</span>'
            for step in range(6)
        )
        return (
            f'<div style="font-size:12px;margin:4px 0 8px"><b>Time per token</b> &nbsp; '
            f"{show('_s', self._fast_s)} {swatches} {show('_s', self._slow_s)} or more "
            "&nbsp; (point at a token for its time)</div>"
        )
