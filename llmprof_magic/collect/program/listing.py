"""Code as a list of logical lines, without its comments.

Strings hold prompts and keys, so they are hidden in a listing that may be stored.
"""

import ast
import contextlib
import re
import tokenize
from collections.abc import Iterator, Sequence

from llmprof_magic.data.lines import SourceLine
from llmprof_magic.data.units import printable

_LONGEST = 200
_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)
# What IPython turns magics and shell commands into.
_CALL_OF_IPYTHON = re.compile(
    r"get_ipython\(\)\.(run_line_magic|run_cell_magic|system|getoutput)\(.*", re.DOTALL
)
_ESCAPES = {"run_line_magic": "%", "run_cell_magic": "%%", "system": "!", "getoutput": "!"}


def listing_of(text: Sequence[str], *, with_strings: bool = False) -> Iterator[SourceLine]:
    """Yield each logical line. Where the text stops being Python, the listing ends."""
    tokens: list[tokenize.TokenInfo] = []
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        for token in tokenize.generate_tokens(iter(text).__next__):
            if token.type == tokenize.NEWLINE and tokens:
                row, indent = tokens[0].start
                yield SourceLine(
                    row, indent, printable(_line(tokens, text, with_strings), _LONGEST)
                )
                tokens.clear()
            elif token.type not in (*_LAYOUT, tokenize.NEWLINE):
                tokens.append(token)


def _line(tokens: Sequence[tokenize.TokenInfo], text: Sequence[str], with_strings: bool) -> str:
    pieces = list(_pieces(tokens, text))
    typed = "".join(piece for piece, _ in pieces)
    hidden = "".join('"…"' if is_string else piece for piece, is_string in pieces)
    line = typed if with_strings else hidden
    # Searching the hidden form first keeps a string that quotes such a call from matching.
    if _CALL_OF_IPYTHON.search(hidden) and (call := _CALL_OF_IPYTHON.search(typed)):
        with contextlib.suppress(SyntaxError, TypeError, ValueError):  # The user wrote the call.
            escaped = _escaped(call, with_strings)
            return _CALL_OF_IPYTHON.sub(lambda _: escaped, line)
    return line


def _pieces(
    tokens: Sequence[tokenize.TokenInfo], text: Sequence[str]
) -> Iterator[tuple[str, bool]]:
    """Yield the tokens and the spaces between them, each with whether it is a string."""
    depth, previous, start = 0, tokens[0], tokens[0].start
    for token in tokens:
        if not depth:
            start = token.start
            wrapped = token.start[0] > previous.end[0]
            tight = wrapped and (previous.string in "([{" or token.string in ")]}")
            if token.start > previous.end and not tight:
                yield " ", False
        # From Python 3.12, an f-string is many tokens between a start and an end.
        kind = tokenize.tok_name[token.type]
        depth += kind.endswith("STRING_START") - kind.endswith("STRING_END")
        if not depth:
            is_whole = start == token.start
            yield token.string if is_whole else _between(text, start, token.end), "STRING" in kind
        previous = token


def _between(text: Sequence[str], start: tuple[int, int], end: tuple[int, int]) -> str:
    *first, last = text[start[0] - 1 : end[0]]
    return "".join([*first, last[: end[1]]])[start[1] :]


def _escaped(call: re.Match[str], with_strings: bool) -> str:
    """Return a magic or a shell command as it was typed, from the call that IPython made of it."""
    method = call[1]
    arguments = ast.literal_eval(f"({call[0][call.end(1) - call.start() + 1 : -1]},)")
    if not all(isinstance(each, str) for each in arguments):
        raise ValueError("IPython passes only strings.")
    name = arguments[:1] if method.endswith("magic") else ()
    if name and not name[0].isidentifier():
        raise ValueError("That is not the name of a magic.")
    rest = arguments[len(name) :] if with_strings else ("…",)
    return _ESCAPES[method] + " ".join([*name, *rest]).strip()
