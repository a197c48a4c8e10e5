"""The generated text, rebuilt from its token ids and coloured by how long each token took."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llmprof_magic.analysis.metrics.tokens import TimedRequest
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.core.threads import uninterrupted
from llmprof_magic.data.track import Floats
from llmprof_magic.data.units import counted, show
from llmprof_magic.errors import LLMProfError, OptionError, describe
from llmprof_magic.render.backends import html

MAX_TOKENS = 2000
_CONTEXT_PIECES = 4  # A token's text depends on the tokens before it, so these are decoded with it.
_MAX_TOKENS_PER_LETTER = 8
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")


@dataclass(frozen=True, repr=False)
class ColouredText:
    """The generated text. A notebook shows `html`; elsewhere it prints as `text`."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return _without_controls(self.text, " ")


def _without_controls(text: str, substitute: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else substitute for c in text)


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


def check_tokenizer(tokenizer: Any, hint: str) -> None:
    for each in tokenizer.values() if isinstance(tokenizer, Mapping) else [tokenizer]:
        if each is not None and (isinstance(each, bytes) or not hasattr(each, "decode")):
            kind = type(each).__name__
            raise OptionError(f"The first argument must be a tokenizer, not {kind}.{hint}")


def coloured_text(analysis: Analysis, tokenizer: Any, limit: int | None) -> ColouredText:
    check_tokenizer(tokenizer, " To show fewer tokens, pass `limit=100`.")
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise OptionError(f"The limit must be a number of tokens or None, not {limit!r}.")
    rows = [(n, row) for n, row in enumerate(analysis.tokens.requests) if row.request.token_ids]
    if not rows:
        if analysis.summary["output_tokens"]:
            raise LLMProfError(
                "This run kept no tokens: it had `--no-text`, or stopped during a beam search."
            )
        raise LLMProfError("This run generated no tokens.")
    fast_s, slow_s = _colour_scale([token_latencies_s(row) for _, row in rows])
    tokenizers = dict(tokenizer) if isinstance(tokenizer, Mapping) else {}
    for_all = None if isinstance(tokenizer, Mapping) else tokenizer
    kept = sum(row.request.output_tokens for _, row in rows)
    room = shown = kept if limit is None else min(limit, kept)
    blocks = []
    texts = []
    for number, row in rows:
        if room <= 0:
            break
        model = analysis.recording.models[row.call.model]
        if model.name not in tokenizers:
            tokenizers[model.name] = local_tokenizer(model.name) if for_all is None else for_all
        ids = list(row.request.token_ids or ())[:room]
        latencies_s = token_latencies_s(row)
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
        notes.append(f"The first {shown:,} of {kept:,} tokens; `limit=None` shows all.")
    markup = html.render("tokens", blocks=blocks, notes=notes, fast_s=fast_s, slow_s=slow_s)
    return ColouredText(str(markup), "\n\n".join(texts + notes))


def _colour_scale(latencies_s: list[Floats]) -> tuple[float, float]:
    """Return the scale's ends. The top is at least twice the median, so a steady run looks even."""
    later = np.concatenate([each[1:] for each in latencies_s])
    pool = later if len(later) else np.concatenate(latencies_s)
    fast_s = float(pool.min())
    return fast_s, float(max(2 * np.median(pool), np.percentile(pool, 99), fast_s + 1e-6))


def _word(text: str, position: int, latencies_s: Floats, fast_s: float, slow_s: float) -> _Word:
    shown = _without_controls(text, "\N{REPLACEMENT CHARACTER}").replace("\n", "↵\n")
    times = ", ".join(show("_s", seconds) for seconds in latencies_s)
    share = float(np.clip((latencies_s.mean() - fast_s) / (slow_s - fast_s), 0, 1))
    return _Word(shown or "·", f"token {position + 1}: {times}", share)


def local_tokenizer(name: str) -> Any:
    """Open a tokenizer from a folder or the hub's cache. Opening it by id might go online."""
    remedy = "Pass the tokenizer to `.show_tokens` as its first argument."
    try:
        if (tokenizer := uninterrupted(lambda: _open_tokenizer(name))) is not None:
            return tokenizer
    except Exception as error:
        problem = describe(error)
        raise LLMProfError(f"Cannot open the tokenizer of {name} ({problem}). {remedy}") from None
    raise LLMProfError(f"The tokenizer of {name} is not on this machine. {remedy}")


def _open_tokenizer(name: str) -> Any:
    if (folder := _folder_of(name)) is None:
        return None
    auto = importlib.import_module("transformers").AutoTokenizer
    return auto.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _folder_of(name: str) -> str | None:
    if Path(name).is_dir():
        return name if any((Path(name) / file).exists() for file in _TOKENIZER_FILES) else None
    hub = importlib.import_module("huggingface_hub")
    found = (hub.try_to_load_from_cache(name, file) for file in _TOKENIZER_FILES)
    return next((str(Path(path).parent) for path in found if isinstance(path, str)), None)


def pieces(tokenizer: Any, ids: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """Yield each piece of text with its range of tokens. One letter may take several tokens."""

    def text_of(start: int, end: int) -> str:
        return str(tokenizer.decode(list(ids[start:end]), clean_up_tokenization_spaces=False))

    starts = [0]
    for end in range(1, len(ids) + 1):
        context = starts[-_CONTEXT_PIECES:][0]
        start = starts[-1]
        before, text = text_of(context, start), text_of(context, end)
        mid_letter = text.endswith("\N{REPLACEMENT CHARACTER}")
        if not mid_letter or end - start >= _MAX_TOKENS_PER_LETTER or end == len(ids):
            piece = text[len(before) :] if text.startswith(before) else text_of(start, end)
            yield piece, start, end
            starts.append(end)
