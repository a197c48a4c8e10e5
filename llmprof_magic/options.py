"""Options as dataclasses. A field is at once a keyword argument, a flag, its check and its help."""

import argparse
import copy
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn, TypeVar

import psutil

from llmprof_magic.data.traffic import SLO_KEYS
from llmprof_magic.data.units import listed
from llmprof_magic.errors import OptionError

MAX_RUNS = 100_000
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.005, 60.0

OptionsT = TypeVar("OptionsT", bound="Options")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def option(
    default: Any,
    check: Callable[[Any], Any],
    help: str,
    usage: str = "",
    parse: Callable[[str], Any] = str,
    *,
    many: bool = False,
) -> Any:
    """Declare a field. `check` returns the clean value, and `usage` is its flags and their value.

    A flag with no value turns the default round. With `many`, it may be given again and again.
    """
    flags = [word for word in usage.split() if word.startswith("--")]
    how: dict[str, Any] = {"action": "store_false" if default else "store_true", "help": help}
    for value in set(usage.split()) - set(flags):
        how |= {"action": "append" if many else "store", "metavar": value, "type": parse}
    return field(default=default, metadata={"check": check, "flags": flags, "how": how})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. Making one checks every value, and raises `OptionError`."""

    def __post_init__(self) -> None:
        self._set(vars(self))

    def _set(self, values: Mapping[str, Any]) -> None:
        for each in fields(self):
            if each.name in values:
                object.__setattr__(self, each.name, each.metadata["check"](values[each.name]))

    def replace(self: OptionsT, **changes: Any) -> OptionsT:
        """Return a copy. Only the changes are checked, as a watched process may have ended."""
        changed = copy.copy(self)
        changed._set(changes)
        return changed

    @classmethod
    def pick(cls: type[OptionsT], given: Mapping[str, Any]) -> OptionsT:
        """Make this group from keywords or parsed flags that may hold other groups' too."""
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        """Add each field's flag. One that is not given stays out of the parsed namespace."""
        for each in fields(cls):
            if flags := each.metadata["flags"]:
                how = each.metadata["how"]
                parser.add_argument(*flags, dest=each.name, default=argparse.SUPPRESS, **how)


def refuse_unknown(given: Iterable[str], *groups: type[Options]) -> None:
    known = {each.name for group in groups for each in fields(group)}
    for name in sorted(set(given) - known):
        raise OptionError(f"There is no option {name!r}.")


def takes(*groups: type[Options]) -> Callable[[FunctionT], FunctionT]:
    """Spell a function's `**options` out in its signature and its docstring."""

    def decorate(function: FunctionT) -> FunctionT:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = [inspect.getdoc(function) or "", "", "Options:"]
        for each in (each for group in groups for each in fields(group)):
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(each.name, kind, default=each.default))
            name = f"{each.name}=False" if each.default is True else each.name
            lines.append(f"    {name}: {each.metadata['how']['help']}")
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


class Parser(argparse.ArgumentParser):
    """An argument parser whose complaints are one-line `OptionError`s."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:]}.")


def as_list(given: object) -> list[Any]:
    """Return the items of an iterable, or a bare value in a list."""
    bare = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    return [given] if bare else [*given]  # type: ignore[misc]


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _as_float(value: object) -> float:
    """Return a real number as a float, and anything else as NaN, which no range holds."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return float(value) if real else math.nan  # type: ignore[arg-type]


def checked_count(name: str, count: Any, least: int = 1, most: int = 10**9) -> int:
    if _is_integer(count) and least <= count <= most:
        return int(count)
    bounds = f"from {least} to {most:,}" if most < 10**9 else f"of {least} or more"
    raise OptionError(f"{name} must be a whole number {bounds}, not {count!r}.")


def checked_amount(name: str, amount: object, *, or_zero: bool = False) -> float:
    value = _as_float(amount)
    if 0 < value < math.inf or (or_zero and value == 0):
        return value
    bound = "of 0 or more" if or_zero else "above 0"
    raise OptionError(f"{name} must be a number {bound}, not {amount!r}.")


def _label(label: object) -> str | None:
    if label is not None and (not isinstance(label, str) or not label.strip()):
        raise OptionError(f"The label must be text that is not empty, not {label!r}.")
    return label


def _interval(interval: object) -> float:
    if not _MIN_INTERVAL_S <= _as_float(interval) <= _MAX_INTERVAL_S:
        bounds = f"from {_MIN_INTERVAL_S:g} to {_MAX_INTERVAL_S:g} seconds"
        raise OptionError(f"The interval must be {bounds}, not {interval!r}.")
    return _as_float(interval)


def _gpus(gpus: object) -> tuple[int, ...] | None:
    if gpus is None:
        return None
    indexes = as_list(gpus)
    for index in indexes:
        if not _is_integer(index) or index < 0:
            raise OptionError(f"A GPU is chosen by its index in nvidia-smi, not by {index!r}.")
    return tuple(sorted(set(map(int, indexes))))


def _pids(pids: object) -> tuple[int, ...]:
    found = [] if pids is None else [checked_count("A pid", pid) for pid in as_list(pids)]
    for pid in found:
        if not psutil.pid_exists(pid):
            raise OptionError(f"There is no process {pid} on this machine.")
    return tuple(dict.fromkeys(found))


def _watts(watts: object) -> float | None:
    if watts is not None and not 0 < _as_float(watts) <= 1e5:
        raise OptionError(f"The CPU's power at full load must be a number of watts, not {watts!r}.")
    return None if watts is None else _as_float(watts)


def _price(price: object) -> float | None:
    return None if price is None else checked_amount("The price per hour", price, or_zero=True)


def _tags(tags: object) -> dict[str, Any]:
    """Check a mapping, or the KEY=VALUE words of a flag."""
    if not isinstance(tags, Mapping):
        words = [] if tags is None else as_list(tags)
        for word in words:
            if not isinstance(word, str) or "=" not in word:
                raise OptionError(f"A tag is KEY=VALUE, not {word!r}.")
        tags = dict(word.split("=", 1) for word in words)
    plain: dict[str, Any] = {}
    for key, value in tags.items():
        if not isinstance(key, str) or not key.strip():
            raise OptionError(f"A tag's key must be text that is not empty, not {key!r}.")
        if value is None or isinstance(value, bool):
            plain[key] = value
        elif isinstance(value, str):
            plain[key] = "".join(value)  # A subclass, such as torch's version, would not save.
        elif math.isfinite(_as_float(value)):
            plain[key] = int(value) if _is_integer(value) else float(value)
        else:
            raise OptionError(f"The tag {key} must be text or a finite number, not {value!r:.40}.")
    return plain


def _slo(slo: object) -> dict[str, float]:
    """Check a mapping, or the KEY=LIMIT words of a flag."""
    if not isinstance(slo, Mapping):
        words = [part for word in as_list(slo or ()) for part in str(word).split(",")]
        slo = {key: number_or_name(limit) for key, _, limit in (w.partition("=") for w in words)}
    for key in slo:
        if key not in SLO_KEYS:
            raise OptionError(f"A limit is on {listed([*SLO_KEYS], 'or')}, not on {key!r:.40}.")
    return {key: checked_amount(f"The limit on {key}, in seconds,", slo[key]) for key in slo}


def number_or_name(word: str) -> float | str:
    """Parse a flag's value that the magic may take from a swept variable."""
    if re.fullmatch(r"-?\d{1,9}", word):
        return int(word)
    return float(word) if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", word) else word


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """What to measure, and how often."""

    label: str | None = option(None, _label, "The name in charts and tables.", "--label TEXT")
    interval: float = option(
        0.1,
        _interval,
        "Seconds between samples, 0.005 to 60; GPUs at most every 0.05. Default: 0.1.",
        "--interval S",
        float,
    )
    gpus: tuple[int, ...] | None = option(
        None,
        _gpus,
        "A GPU's index in nvidia-smi, or several. Default: all that the process can see.",
        "--gpu --device-index I",
        int,
        many=True,
    )
    pids: tuple[int, ...] = option(
        None,
        _pids,
        "Also watch a process and its children, such as a model server; or several.",
        "--pid PID",
        int,
        many=True,
    )
    cpu_watts: float | None = option(
        None,
        _watts,
        "Where no sensor exists, estimate CPU power from this figure for full load.",
        "--cpu-watts W",
        float,
    )
    price_per_hour: float | None = option(
        None,
        _price,
        "What the machine costs, in any currency. It gives the cost of a million tokens.",
        "--price-per-hour P",
        float,
    )
    tags: Mapping[str, Any] | None = option(
        None,
        _tags,
        "Facts to keep with the result, such as a commit. They are columns of a comparison.",
        "--tag KEY=VALUE",
        many=True,
    )
    slo: Mapping[str, float] | None = option(
        None,
        _slo,
        "A limit in seconds on ttft_s, tpot_s or latency_s, or several. It gives the goodput.",
        "--slo KEY=LIMIT",
        many=True,
    )
    keep_text: bool = option(
        True, bool, "Keep no generated tokens and no code. Prompts are never kept.", "--no-text"
    )
    deep: bool = option(
        False, bool, "Also trace a few steps of each model, by layer and operator.", "--deep"
    )
    reset_peaks: bool = option(
        True,
        bool,
        "Leave torch's and the system's peak counters alone; peaks may be lower bounds.",
        "--no-reset-peaks",
    )


def _repeat(repeat: object) -> int | None:
    return None if repeat is None else checked_count("repeat", repeat, 1, MAX_RUNS)


def _duration(duration: object) -> float | None:
    if duration is not None and not 0 < _as_float(duration) < math.inf:
        raise OptionError(f"The duration must be above 0 seconds, not {duration!r}.")
    return None if duration is None else _as_float(duration)


@dataclass(frozen=True, kw_only=True)
class RepeatOptions(Options):
    """How often to run."""

    repeat: int | None = option(None, _repeat, "The number of measured runs.", "--repeat N", int)
    warmup: int = option(
        1,
        lambda count: checked_count("warmup", count, 0, MAX_RUNS),
        "The number of runs before them, which stay out of the figures.",
        "--warmup N",
        int,
    )
    duration: float | None = option(
        None,
        _duration,
        "Repeat until the measured runs have taken this many seconds.",
        "--duration S",
        float,
    )
    threads: int = option(
        1,
        lambda count: checked_count("threads", count, 1, 1024),
        "Run on this many threads at once. A run ends when all have returned.",
        "--threads N",
        number_or_name,
    )

    @property
    def min_runs(self) -> int:
        return self.repeat or (1 if self.duration else 5)

    def is_met(self, runs: int, measured_s: float) -> bool:
        return runs >= MAX_RUNS or (runs >= self.min_runs and measured_s >= (self.duration or 0))
