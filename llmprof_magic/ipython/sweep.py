"""The points of `--sweep`, and the driver that runs a cell at each."""

import ast
import functools
import itertools
import keyword
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from llmprof_magic.bench.driver import SweepDriver
from llmprof_magic.collect.program import Program
from llmprof_magic.data.recording import Value
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.ipython.execute import store
from llmprof_magic.ipython.options import MagicOptions
from llmprof_magic.options import split_key_value

_MAX_POINTS = 1000


class Setting(NamedTuple):
    """A swept variable with one of its values, and that value as it was typed."""

    name: str
    value: Any
    source: str

    @property
    def saved(self) -> Value:
        """The value for a result: a number or text as it is, and anything else as it was typed."""
        value = self.value
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
        return "".join(value) if isinstance(value, str) else self.source


class Point:
    """One combination of the swept variables. A cell with no sweep has a single empty point."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self.label = ", ".join(f"{each.name}={each.source}" for each in settings)
        self.values = {each.name: each.value for each in settings}
        self.saved = {each.name: each.saved for each in settings}

    def filled_in(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options, with each name of a swept variable replaced by its value."""
        for key, value in options.items():
            if isinstance(value, str) and value not in self.values:
                raise OptionError(f"--{key} takes a number or a swept variable, not {value!r}.")
        return {key: self.values.get(value, value) for key, value in options.items()}


def points_of(sweeps: Sequence[str], namespace: dict[str, Any]) -> list[Point]:
    """Return the grid, with the last variable changing fastest. Raises `OptionError`."""
    axes = [_axis(sweep, namespace) for sweep in sweeps]
    names = [axis[0].name for axis in axes]
    if twice := [name for name in names if names.count(name) > 1]:
        raise OptionError(f"{twice[0]} is swept twice.")
    if math.prod(map(len, axes)) > _MAX_POINTS:
        raise OptionError(f"A sweep may have at most {_MAX_POINTS:,} points.")
    return [Point(settings) for settings in itertools.product(*axes)]


def _axis(sweep: str, namespace: dict[str, Any]) -> list[Setting]:
    usage = "--sweep takes VAR=A,B,..."
    name, values = split_key_value(sweep, usage)
    if not name.isidentifier() or keyword.iskeyword(name) or not values:
        raise OptionError(f"{usage}, not {sweep!r}.")
    text = f"[{values}\n]"
    line = text.encode()  # The column offsets of syntax nodes count bytes.
    settings: list[Setting] = []
    try:
        tree = ast.parse(text, mode="eval").body
        for node in tree.elts if isinstance(tree, ast.List) else [ast.Starred(tree)]:
            inner = node.value if isinstance(node, ast.Starred) else node
            value = eval(compile(ast.Expression(inner), "--sweep", "eval"), namespace)
            if inner is node:
                source = line[node.col_offset : node.end_col_offset].decode()
                settings.append(Setting(name, value, source))
            else:
                items: Iterable[Any] = itertools.islice(value, _MAX_POINTS + 1)
                settings += [Setting(name, item, repr(item)[:40]) for item in items]
    except Exception as error:
        hint = " Text needs quotes." if isinstance(error, NameError | SyntaxError) else ""
        raise OptionError(f"Cannot sweep {name} over {values} ({describe(error)}).{hint}") from None
    if not settings:
        raise OptionError(f"The sweep of {name} has no values.")
    return settings


def driver_of(
    shell: Any, options: MagicOptions, default_label: str, program: Program | None = None
) -> SweepDriver:
    """Return a driver that shows and stores its result as the magic's options ask."""
    cell = options.cell
    live = cell.live and not cell.quiet
    return SweepDriver(
        options.sampling.label or default_label,
        cell.metric,
        progress=live,
        live=live,
        card=not cell.quiet,
        store=functools.partial(store, shell, options, program=program),
    )
