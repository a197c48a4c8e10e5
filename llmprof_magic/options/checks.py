"""Checking and parsing the values of options. A wrong value raises `OptionError`."""

import math
import numbers
import re
from collections.abc import Callable
from typing import Any

from llmprof_magic.errors import OptionError

_LARGEST_COUNT = 10**9


def split_key_value(text: object, usage: str, *, strip: bool = True) -> tuple[str, str]:
    """Split "KEY=VALUE" at its first equals sign. `usage` begins the message if there is none."""
    if not isinstance(text, str) or "=" not in text:
        raise OptionError(f"{usage}, not {text!r}.")
    key, _, value = text.partition("=")
    return (key.strip(), value.strip()) if strip else (key, value)


def optional(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a check that also accepts None."""
    return lambda value: None if value is None else check(value)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_float(value: object) -> float:
    """Return a real number as a float, and anything else as NaN, which fails every range check."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return float(value) if real else math.nan  # type: ignore[arg-type]


def checked_count(name: str, count: Any, least: int = 1, most: int = _LARGEST_COUNT) -> int:
    if is_integer(count) and least <= count <= most:
        return int(count)
    names_most = most < _LARGEST_COUNT or (is_integer(count) and count > most)
    bounds = f"from {least} to {most:,}" if names_most else f"of {least} or more"
    raise OptionError(f"{name} must be a whole number {bounds}, not {count!r}.")


def checked_amount(name: str, amount: object, *, or_zero: bool = False) -> float:
    value = as_float(amount)
    if 0 < value < math.inf or (or_zero and value == 0):
        return value
    bound = "of 0 or more" if or_zero else "above 0"
    raise OptionError(f"{name} must be a number {bound}, not {amount!r}.")


def number_or_name(word: str) -> float | str:
    """Parse a flag's value as a number. Other text is kept, as it may name a swept variable."""
    if re.fullmatch(r"-?\d{1,9}", word):
        return int(word)
    return float(word) if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", word) else word
