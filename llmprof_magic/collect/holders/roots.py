"""Where a walk starts: the user's names, IPython's outputs, and the last traceback."""

import contextlib
import functools
import gc
import keyword
import os
import site
import sys
import sysconfig
import types
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmprof_magic.collect.holders.objects import attributes_of, is_a, members_of, module_of
from llmprof_magic.data.holders import Source

TRACEBACK = "traceback"
_UNDERSCORES = ("_", "__", "___")
_LAST_ERROR = ("last_exc", "last_value", "last_traceback", "last_type")
_CACHE = functools._lru_cache_wrapper
_MOST_MODULES = 100  # A larger package is a library, wherever it is installed.


@dataclass(eq=False)
class Root:
    """References that one piece of code drops together. Each is in `objects` once."""

    name: str
    source: Source
    objects: list[Any] = field(default_factory=list)
    variable: str = ""
    statement: str = ""
    record: str = ""
    kind: str = ""


class Slot:
    """A place where IPython or Python keeps a reference."""

    def __init__(self, table: dict[Any, Any], key: Any, label: str = "") -> None:
        self.table = table
        self.key = key
        self.label = label

    @property
    def value(self) -> Any:
        return self.table.get(self.key)


def output_slots(shell: Any) -> dict[str, list[Slot]]:
    """Return the places of each of IPython's outputs, by the name that `release` takes."""
    if shell is None:
        return {}
    names, hidden, hook = shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)
    outputs = shell.history_manager.output_hist if shell.history_manager else {}
    slots = [Slot(outputs, number, f"Out[{number}]") for number in list(outputs)]
    for name in list(hidden):
        if name in _UNDERSCORES or (name[:1] == "_" and name[1:].isdecimal()):
            slots.append(Slot(hidden, name))
            if name in names and names[name] is hidden[name]:  # Otherwise the user has set it.
                slots.append(Slot(names, name, name))
    slots += [Slot(hook, name) for name in _UNDERSCORES]
    if last := shell.last_execution_result:
        slots.append(Slot(vars(last), "result"))
    by_value: dict[int, list[Slot]] = {}
    for slot in slots:
        if slot.value is not None and not (type(slot.value) is str and not slot.value):
            by_value.setdefault(id(slot.value), []).append(slot)
    found: dict[str, list[Slot]] = {}
    for own in by_value.values():
        own.sort(key=lambda slot: (not slot.label, slot.label in _UNDERSCORES))
        found.setdefault(own[0].label or "Out", []).extend(own)
    return found


def traceback_slots(shell: Any) -> list[Slot]:
    slots = [Slot(vars(sys), name) for name in _LAST_ERROR]
    if shell is not None:
        slots.append(Slot(vars(shell.InteractiveTB), "tb"))
        if last := shell.last_execution_result:
            slots += [Slot(vars(last), "error_in_exec"), Slot(vars(last), "error_before_exec")]
    return [slot for slot in slots if slot.value is not None]


def shells_own(shell: Any) -> list[Any]:
    """Return the objects through which a walk would reach everything."""
    if shell is None:
        return []
    history = shell.history_manager
    own = [shell, shell.user_ns, shell.user_global_ns, shell.user_ns_hidden, shell.displayhook]
    own += [shell.InteractiveTB, history, history and history.output_hist]
    return [*own, shell.last_execution_result, vars(shell).get("kernel"), shell.parent]


def roots_of(namespace: Mapping[str, Any], shell: Any) -> tuple[list[Root], list[Any]]:
    """Return the roots, and the objects that stand behind them and are not to be entered."""
    roots: list[Root] = []
    outputs = output_slots(shell)
    for record, slots in outputs.items():
        name = ", ".join(slot.label for slot in slots if slot.label) or "an earlier output"
        roots.append(Root(name, "output", [slot.value for slot in slots], record=record))
    errors = [slot.value for slot in traceback_slots(shell)]
    roots.append(Root("the last traceback", "traceback", errors, record=TRACEBACK, kind=TRACEBACK))
    taken = {slot.key for own in outputs.values() for slot in own if slot.table is namespace}
    hidden = shell.user_ns_hidden if shell and namespace is shell.user_ns else {}
    stops = [namespace, *shells_own(shell)]
    seen: set[int] = set()
    for name, value in list(namespace.items()):
        if type(name) is not str or name in taken or (name in hidden and hidden[name] is value):
            continue
        if name.startswith("__") and name.endswith("__") and name.strip("_"):
            continue
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        variable = name if is_plain else f"globals()[{name!r}]"
        if type(value) is not _CACHE and not is_a(value, types.ModuleType):
            roots.append(Root(name, "name", [value], variable=variable))
        elif type(value) is _CACHE and type(method := value.__wrapped__) is types.MethodType:
            # A cache refers twice to what it wraps.
            roots.append(Root(name, "name", [method, method], variable=variable))
        roots += _roots_inside(name, variable, value, stops, seen)
    if namespace.get("__name__") == "__main__":
        for name, module in _users_modules().items():
            code = f'__import__("sys").modules["{name}"]'
            roots += _roots_inside(name, code, module, stops, seen)
    return roots, stops


def _users_modules() -> dict[str, types.ModuleType]:
    """Return the user's imported modules. No variable names one after `from rag import answer`."""
    found = {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and _is_users_file(name, vars(module).get("__file__"))
        if module is not sys.modules.get("__main__") and name.replace(".", "").isidentifier()
    }
    sizes = Counter(name.partition(".")[0] for name in found)
    return {n: m for n, m in found.items() if sizes[n.partition(".")[0]] <= _MOST_MODULES}


def _roots_inside(
    name: str, code: str, value: Any, stops: list[Any], seen: set[int]
) -> Iterator[Root]:
    """Yield a function's cache, the caches of a class's methods, or a module's variables."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if type(value) is _CACHE:
        stops.append(value)
        own = (value.__wrapped__, vars(value), _CACHE)
        entries = [each for each in gc.get_referents(value) if all(each is not o for o in own)]
        yield Root(name, "name", entries, statement=f"{code}.cache_clear()", kind="function cache")
    elif is_a(value, type) and is_users(module_of(value)):
        for key, member in members_of(value).items():
            if type(member) is _CACHE:
                yield from _roots_inside(f"{name}.{key}", f"{code}.{key}", member, stops, seen)
    elif type(value) is types.ModuleType and is_users(value.__name__):
        for key, member in attributes_of(value).items():
            path = f"{code}.{key}"
            is_code = is_a(member, type, types.FunctionType, types.ModuleType)
            if type(member) is _CACHE:
                yield from _roots_inside(f"{name}.{key}", path, member, stops, seen)
            elif key.isidentifier() and not (key.startswith("__") or is_code):
                yield _root_in_module(f"{name}.{key}", path, member, stops)


def _root_in_module(name: str, code: str, value: Any, stops: list[Any]) -> Root:
    """The module's own code may still use a container, so that is emptied and not replaced."""
    if not any(type(value) is kind for kind in (dict, list, set)):
        return Root(name, "name", [value], statement=f"{code} = None")
    stops.append(value)
    items = gc.get_referents(value)
    return Root(name, "name", items, statement=f"{code}.clear()", kind=type(value).__name__)


def is_users(module_name: str) -> bool:
    """Return whether a module is the notebook's or the user's own, and not an installed library."""
    module = sys.modules.get(module_name)
    if module_name == "__main__" or module is None:
        return module_name not in ("", "builtins")
    return _is_users_file(module_name, attributes_of(module).get("__file__"))


def _is_users_file(module_name: str, file: object) -> bool:
    is_ours = module_name.partition(".")[0] == __name__.partition(".")[0]
    return type(file) is str and not is_ours and not file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    on_path = (*sys.path, site.getusersitepackages(), *site.getsitepackages())
    folders = [path for path in on_path if path.endswith(("site-packages", "dist-packages"))]
    folders.append(sysconfig.get_path("stdlib"))
    # A project may lie inside the prefix, as /usr/src/app does.
    with contextlib.suppress(OSError):  # The working folder may have been deleted.
        if not Path.cwd().is_relative_to(sys.prefix):
            folders.append(sys.prefix)
    return tuple(folder.rstrip(os.sep) + os.sep for folder in folders)
