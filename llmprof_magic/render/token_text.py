"""Turning kept token ids back into text, piece by piece."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llmprof_magic.errors import LLMProfError, describe

_CONTEXT = 4
_LONGEST_LETTER = 8
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")


def local_tokenizer(name: str) -> Any:
    """Open a tokenizer from a folder or the hub's cache. By its id, it might go online."""
    remedy = "Pass it: show_tokens(tokenizer)."
    try:
        folder = _folder_of(name)
        if folder:
            auto = importlib.import_module("transformers").AutoTokenizer
            return auto.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:
        problem = describe(error)
        raise LLMProfError(f"Cannot open the tokenizer of {name} ({problem}). {remedy}") from None
    raise LLMProfError(f"The tokenizer of {name} is not on this machine. {remedy}")


def _folder_of(name: str) -> str | None:
    if Path(name).is_dir():
        return name if any((Path(name) / file).exists() for file in _TOKENIZER_FILES) else None
    hub = importlib.import_module("huggingface_hub")
    found = (hub.try_to_load_from_cache(name, file) for file in _TOKENIZER_FILES)
    return next((str(Path(path).parent) for path in found if isinstance(path, str)), None)


def pieces(tokenizer: Any, ids: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """Yield each piece of text, with the range of tokens that made it.

    A token's text depends on those before it, and one letter may take several tokens.
    """

    def text_of(start: int, end: int) -> str:
        return str(tokenizer.decode(list(ids[start:end]), clean_up_tokenization_spaces=False))

    starts = [0]
    for end in range(1, len(ids) + 1):
        context, start = starts[-_CONTEXT:][0], starts[-1]
        before, text = text_of(context, start), text_of(context, end)
        partial = text.endswith("\N{REPLACEMENT CHARACTER}") and end - start < _LONGEST_LETTER
        if not partial or end == len(ids):
            yield (
                text[len(before) :] if text.startswith(before) else text_of(start, end),
                start,
                end,
            )
            starts.append(end)
