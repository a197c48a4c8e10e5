"""A slider that steps through one request, with the text, the cache and the curves in step."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llmprof_magic.analysis import sizes
from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.series import Series
from llmprof_magic.analysis.tokens import Timed
from llmprof_magic.errors import FileError, LLMProfError, OptionError
from llmprof_magic.recording.files import write_atomically
from llmprof_magic.recording.units import counted, scale_for, show
from llmprof_magic.views import chart, markup
from llmprof_magic.views.chart import Line, Panel
from llmprof_magic.views.export import checked_target
from llmprof_magic.views.frames import frame_of
from llmprof_magic.views.panels import chart_of
from llmprof_magic.views.runtime import REPLAY_TAG, pack
from llmprof_magic.views.token_text import local_tokenizer, pieces

_MOST_TOKENS = 2000


class Replay:
    """A notebook shows it, and `save` writes it as a page that needs no kernel."""

    def __init__(
        self, analysis: Analysis, request: int | None = None, tokenizer: Any = None
    ) -> None:
        rows = analysis.tokens.requests
        usable = [number for number, row in enumerate(rows) if row.request.output_tokens]
        if not usable:
            raise LLMProfError("This run generated no tokens, so there is nothing to replay.")
        if request is not None and request not in usable:
            raise OptionError(
                f"Request {request!r} has no tokens; the last that has is {usable[-1]}."
            )
        self._analysis = analysis
        self._number = usable[0] if request is None else int(request)
        self._row: Timed = rows[self._number]
        self._notes: list[str] = []
        count = min(self._row.request.output_tokens, _MOST_TOKENS)
        if count < self._row.request.output_tokens:
            self._notes.append(f"It stops after {_MOST_TOKENS:,} tokens.")
        call = self._row.call
        self._steps = np.searchsorted(call.step_lengths, np.arange(1, count + 1))
        self._t_s = call.start_s + np.array(call.step_ends_s)[self._steps]
        self._words = self._words_of(count, tokenizer)
        self._cache_bytes = self._cache_sizes()

    def _words_of(self, count: int, tokenizer: Any) -> list[str]:
        """For each token, the text that it completes."""
        ids = list(self._row.request.token_ids or ())[:count]
        name = self._analysis.recording.models[self._row.call.model].name
        tokenizer = tokenizer.get(name) if isinstance(tokenizer, Mapping) else tokenizer
        if ids and tokenizer is None:
            with contextlib.suppress(Exception):  # A page must be saved even so.
                found = local_tokenizer(name)
                found.decode(ids)
                tokenizer = found
        if not ids or tokenizer is None:
            why = "its tokenizer is not on this machine" if ids else "the run kept no tokens"
            self._notes.append(f"There is no text: {why}.")
            return [f"[{token}] " for token in ids] or ["• "] * count
        words = [""] * count
        for text, _, end in pieces(tokenizer, ids):
            words[end - 1] = text
        return words

    def _cache_sizes(self) -> list[int] | None:
        call = self._row.call
        cache, batch = call.cache, sizes.Batch.of(call)
        if not (cache and batch and sizes.follows_formula(call)):
            self._notes.append("The cache's size at each token is not known.")
            return None
        moments = (batch._replace(new_tokens=call.step_lengths[step]) for step in self._steps)
        return [sizes.cache_after(cache, moment, cache.reserved_tokens) for moment in moments]

    def _readings(self) -> dict[str, list[str]]:
        analysis, call = self._analysis, self._row.call
        steps_s = np.diff(call.step_ends_s, prepend=0)[self._steps]
        columns: dict[str, tuple[str, Any]] = {
            "Since the call": ("_s", self._t_s - call.start_s),
            "This step": ("_s", steps_s),
        }
        if self._cache_bytes:
            columns["KV cache"] = ("_bytes", self._cache_bytes)
        gpus = [card.gpu.prefix for card in analysis.gpu.cards]
        for title, name, owners in (
            ("VRAM", "vram_bytes", gpus),
            ("GPU power", "power_w", gpus),
            ("CPU", "cpu_pct", [""]),
            ("RAM", "ram_bytes", [""]),
        ):
            if total := Series.total([Series.of(analysis.recording, o + name) for o in owners]):
                columns[title] = (name, np.interp(self._t_s, total.t_s, total.values))
        return {title: [show(key, v) for v in values] for title, (key, values) in columns.items()}

    def html(self) -> str:
        from llmprof_magic.views.picture import WIDTH, card_pictures

        drawn = chart_of(self._analysis.recording, 300)
        if self._cache_bytes:
            size, unit = scale_for("_bytes", max(self._cache_bytes)) or (1, "")
            line = Line("cache", self._t_s, np.array(self._cache_bytes) / size, chart.ORANGE)
            top = 1.1 * float(line.values.max())
            drawn.panels.insert(
                1, Panel("cache", f"KV cache ({unit.strip()})", unit.strip(), top, [line])
            )
        data = {"frame": frame_of(drawn), "words": self._words, "readings": self._readings()}
        packed = pack(json.dumps(data | {"t_s": self._t_s.round(6).tolist()}))
        picture = base64.b64encode(card_pictures(self._analysis, drawn, 1.0).chart).decode()
        return (
            f'<div class="llmprof-replay" style="{markup.FRAME_STYLE}">{markup.title(repr(self))}'
            f'<{REPLAY_TAG} data-replay="{packed}">'
            f"<div>{markup.text(''.join(self._words), 2000)}</div>"
            f'<img alt="The run over time" width="{WIDTH}" style="max-width:100%" '
            f'src="data:image/png;base64,{picture}"></{REPLAY_TAG}>{markup.lines(self._notes)}</div>'
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write this replay alone, as .html."""
        from llmprof_magic.views.page import document

        if not os.fspath(path).lower().endswith(".html"):
            raise FileError(f"Cannot save {os.fspath(path)!r}: a replay is saved as .html.")
        target = checked_target(path)
        write_atomically(target, document(self._analysis.recording.label, self.html(), {}).encode())
        return target

    def __repr__(self) -> str:
        return (
            f"Replay of request {self._number}: {counted(self._row.request.output_tokens, 'token')}"
        )

    def _repr_mimebundle_(self, **_: Any) -> Any:
        from llmprof_magic.views.output import bring_runtime

        bring_runtime()
        return {"text/html": self.html(), "text/plain": repr(self)}
