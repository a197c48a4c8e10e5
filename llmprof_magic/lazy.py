"""Importing large libraries late, in a way that an interrupt cannot break."""

import contextlib
import importlib
import threading

_imported: set[str] = set()


def import_whole(name: str) -> None:
    """Import a module on a thread, which goes on if the wait for it is interrupted.

    A library whose import was interrupted may never import again in that process.
    """

    def load() -> None:
        with contextlib.suppress(Exception):  # The caller's own import raises it.
            importlib.import_module(name)
            _imported.add(name)

    if name not in _imported:
        thread = threading.Thread(target=load, name="llmprof-import")
        with contextlib.suppress(RuntimeError):  # No thread can start, as when memory is short.
            thread.start()
            thread.join()
