"""A slider that steps through one request, and shows its text, cache size and readings."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from llmprof_magic.analysis.memory import sizes
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.recording import Snapshot
from llmprof_magic.data.units import counted, show
from llmprof_magic.errors import LLMProfError, OptionError
from llmprof_magic.render import js
from llmprof_magic.render.backends import drawing, html
from llmprof_magic.render.charts.frames import frame_of
from llmprof_magic.render.charts.timeline import Timeline, panel
from llmprof_magic.render.reports.tokens import check_tokenizer, local_tokenizer, pieces
from llmprof_magic.render.spec.plots import ORANGE, Line
from llmprof_magic.render.spec.totals import summed_title

_MAX_TOKENS = 2000


class ReplayView:
    """The data and the HTML of a replay. `words`, if given, is the text of each token."""

    def __init__(
        self,
        analysis: Analysis,
        request: int | None = None,
        tokenizer: Any = None,
        words: list[str] | None = None,
    ) -> None:
        check_tokenizer(tokenizer, " To choose a request, pass `request=1`.")
        rows = analysis.tokens.requests
        usable = [number for number, row in enumerate(rows) if row.request.output_tokens]
        if not usable:
            raise LLMProfError("This run generated no tokens, so there is nothing to replay.")
        if request is not None and request not in usable:
            raise OptionError(
                f"Request {request!r} has no tokens. The last one with tokens is {usable[-1]}."
            )
        self.analysis = analysis
        self.number = usable[0] if request is None else int(request)
        self._row = rows[self.number]
        self.title = f"Replay of request {self.number}: "
        self.title += counted(self._row.request.output_tokens, "token")
        self._notes: list[str] = []
        count = min(self._row.request.output_tokens, _MAX_TOKENS)
        if count < self._row.request.output_tokens:
            self._notes.append(f"The replay stops after {_MAX_TOKENS:,} tokens.")
        call = self._row.call
        self._steps = np.searchsorted(call.step_lengths, np.arange(1, count + 1))
        self._t_s = call.start_s + np.array(call.step_ends_s)[self._steps]
        self.words = words or self._words_of(count, tokenizer)
        self._cache_bytes = self._cache_sizes()
        self._cache_title = "KV cache"
        if (call.rows or 1) > 1:
            self._cache_title += f" of all {call.rows} rows"
        if len(call.requests) > 1:
            self._notes.append(
                f"This is one of {len(call.requests)} requests in a batch. Only the text is its "
                "own: the steps, the cache and the curves are the whole batch's."
            )

    def _words_of(self, count: int, tokenizer: Any) -> list[str]:
        """Return, for each token, the text that it completes."""
        ids = list(self._row.request.token_ids or ())[:count]
        name = self.analysis.recording.models[self._row.call.model].name
        tokenizer = tokenizer.get(name) if isinstance(tokenizer, Mapping) else tokenizer
        if ids and tokenizer is None:
            with contextlib.suppress(Exception):  # Without a tokenizer, the page shows token ids.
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
        cache = call.cache
        batch = call.batch
        if not (cache and batch and sizes.follows_formula(call)):
            self._notes.append("The cache's size at each token is not known.")
            return None
        moments = (batch._replace(new_tokens=call.step_lengths[step]) for step in self._steps)
        return [sizes.cache_after(cache, moment, cache.reserved_tokens) for moment in moments]

    def _readings(self) -> dict[str, list[str]]:
        analysis = self.analysis
        call = self._row.call
        steps_s = np.diff(call.step_ends_s, prepend=0)[self._steps]
        columns: dict[str, tuple[str, Any]] = {
            "Since the call": ("_s", self._t_s - call.start_s),
            "This step": ("_s", steps_s),
        }
        if self._cache_bytes:
            columns[self._cache_title] = ("_bytes", self._cache_bytes)
        for title, key, series in (
            (summed_title(analysis, "vram_bytes", "VRAM"), "_bytes", analysis.gpu_totals.vram),
            (summed_title(analysis, "gpu_power_w", "GPU power"), "_w", analysis.gpu_totals.power),
            ("CPU", "_pct", analysis.series("cpu_pct")),
            ("RAM", "_bytes", analysis.series("ram_bytes")),
        ):
            if series:
                columns[title] = (key, series.at(self._t_s))
        return {title: [show(key, v) for v in values] for title, (key, values) in columns.items()}

    def html(self) -> Markup:
        extra = []
        if self._cache_bytes:
            line = Line(self._t_s, np.array(self._cache_bytes, float), ORANGE, label="cache")
            extra.append(panel("cache", self._cache_title, "_bytes", [line]))
        grid = Timeline(300).update(Snapshot(self.analysis.recording), finished=True, extra=extra)
        data = {"frame": frame_of(grid), "words": self.words, "readings": self._readings()}
        data["t_s"] = self._t_s.round(6).tolist()
        values = {"title": self.title, "notes": self._notes, "data": data}
        picture = drawing.card_pictures(None, grid, 1.5).chart
        script = Markup(js.linked("replay.js"))
        return html.render("replay", picture=picture, script=script, **values)
