"""Noticing that a cell has cleared its output. Before ipykernel 6.18, no display hook sees that."""

from typing import Any

_cleared: dict[object, bool] = {}


def watch(publisher: Any, watcher: object) -> None:
    if not _cleared:
        original = publisher.clear_output

        def clear_output(*args: Any, **kwargs: Any) -> Any:
            _cleared.update(dict.fromkeys(_cleared, True))
            return original(*args, **kwargs)

        publisher.clear_output = clear_output
    _cleared[watcher] = False


def stop_watching(publisher: Any, watcher: object) -> bool:
    """Return whether the output was cleared since `watch`."""
    cleared = _cleared.pop(watcher, True)
    if not _cleared:
        vars(publisher).pop("clear_output", None)
    return cleared
