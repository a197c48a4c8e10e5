"""Reading facts about any object, without running its class's or its metaclass's code."""

import contextlib
import sys
import types
from collections.abc import Mapping
from typing import Any

_TYPE = vars(type)
_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time.
# Their own `__sizeof__` is safe for a subclass's instance too.
_SIZED = (dict, list, tuple, set, frozenset, str, bytes, bytearray, int)


def is_a(thing: object, *kinds: type) -> bool:
    return any(type.__subclasscheck__(kind, type(thing)) for kind in kinds)


def loaded_class(module: str, name: str) -> Any:
    """Return a library's class if the user has imported it, else one that nothing belongs to."""
    found = sys.modules.get(module)
    return vars(found).get(name, _Absent) if type(found) is types.ModuleType else _Absent


class _Absent:
    pass


def name_of(kind: type) -> str:
    return str(_TYPE["__name__"].__get__(kind))


def members_of(kind: type) -> Mapping[str, Any]:
    members: Mapping[str, Any] = _TYPE["__dict__"].__get__(kind)
    return members


def bases_of(kind: type) -> tuple[type, ...]:
    return tuple(_TYPE["__mro__"].__get__(kind))


def module_of(kind: type) -> str:
    module = members_of(kind).get("__module__")
    if type(module) is not str and not _TYPE["__flags__"].__get__(kind) & _HEAP_TYPE:
        module = _TYPE["__module__"].__get__(kind)  # A class written in C has it in its name.
    return module if type(module) is str else ""


def attributes_of(thing: object) -> Mapping[str, Any]:
    """Return what an object, a class or a module stores under names, slots included."""
    if is_a(thing, type):
        return members_of(thing)  # type: ignore[arg-type]
    found: dict[str, Any] = {}
    for base in bases_of(type(thing)):
        for name, member in members_of(base).items():
            is_slot = type(member) is types.MemberDescriptorType
            if is_slot or (name == "__dict__" and type(member) is types.GetSetDescriptorType):
                with contextlib.suppress(AttributeError, TypeError):
                    value = member.__get__(thing)
                    found |= dict.items(value) if name == "__dict__" else {name: value}
    return found


def size_of(thing: object) -> int:
    """Return the memory of an object alone, as Python's allocator rounds it."""
    kind = type(thing)
    if kind is dict or kind is list or kind is tuple or kind is str or kind is int or kind is float:
        size = sys.getsizeof(thing)
    else:
        base: Any = next((each for each in _SIZED if type.__subclasscheck__(each, kind)), None)
        size = 16 + (base.__sizeof__(thing) if base else _TYPE["__basicsize__"].__get__(kind))
    return (size + 15) // 16 * 16
