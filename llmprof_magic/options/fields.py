"""Declaring options. One field defines a keyword argument, its flag, its check and its help."""

import argparse
import copy
import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn, TypeVar

from llmprof_magic.errors import OptionError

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
    """Declare a field. `check` validates a value and returns it in its normal form.

    `usage` is the flags and the name of their value, such as "--repeat N". A flag that takes no
    value inverts the default. With `many`, the flag may be repeated.
    """
    flags = [word for word in usage.split() if word.startswith("--")]
    argument: dict[str, Any]
    if metavar := next((word for word in usage.split() if word not in flags), None):
        argument = {"action": "append" if many else "store", "metavar": metavar, "type": parse}
    else:
        argument = {"action": "store_false" if default else "store_true"}
    metadata = {"check": check, "help": help, "flags": flags, "argument": argument}
    return field(default=default, metadata=metadata)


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
        """Make this group from keywords or parsed flags, ignoring those of other groups."""
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        """Add each field's flag. A flag that is not given is absent from the parsed namespace."""
        for each in fields(cls):
            if flags := each.metadata["flags"]:
                # argparse treats help text as a format string.
                how = each.metadata["argument"] | {"help": each.metadata["help"].replace("%", "%%")}
                parser.add_argument(*flags, dest=each.name, default=argparse.SUPPRESS, **how)


def refuse_unknown(given: Iterable[str], *groups: type[Options]) -> None:
    """Raise `OptionError` for a keyword that is in none of the groups."""
    known = {each.name for group in groups for each in fields(group)}
    if unknown := sorted(set(given) - known):
        nearest = difflib.get_close_matches(unknown[0], known, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise OptionError(f"There is no option {unknown[0]!r}.{hint}")


def takes(*groups: type[Options]) -> Callable[[FunctionT], FunctionT]:
    """List the groups' options in a function's signature and docstring, for its `**options`."""

    def decorate(function: FunctionT) -> FunctionT:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = [inspect.getdoc(function) or "", "", "Options:"]
        for each in (each for group in groups for each in fields(group)):
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(each.name, kind, default=each.default))
            name = f"{each.name}=False" if each.default is True else each.name
            lines.append(f"    {name}: {each.metadata['help']}")
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line `OptionError` instead of exiting."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:]}.")
