"""Address space for finishing a run that has used up all the rest, as under `ulimit -v`."""

import contextlib
import mmap

_MIB = 2**20
_reserve: list[mmap.mmap] = []


def _mapped(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def has_room(size: int = 128 * _MIB) -> bool:
    """Return whether this many more bytes of address space can be had."""
    try:
        _mapped(size).close()
    except (OSError, MemoryError):
        return False
    return True


def reserve() -> None:
    """Reserve some address space. It is never touched, so it takes no RAM and is in no figure."""
    if not _reserve:
        with contextlib.suppress(OSError):
            _reserve.append(_mapped(32 * _MIB))


def release_if_short() -> None:
    """Give the reserve up if memory is short. Call this before anything that allocates."""
    if _reserve and not has_room():
        _reserve.pop().close()
