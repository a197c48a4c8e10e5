"""What to sample and how often, checked before anything runs."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from llmprof_magic.errors import OptionError

DEFAULT_INTERVAL_S = 0.1
MIN_INTERVAL_S = 0.005
MAX_INTERVAL_S = 60.0


@dataclass(frozen=True)
class Settings:
    label: str | None = None
    interval_s: float = DEFAULT_INTERVAL_S
    gpus: tuple[int, ...] | None = None
    reset_peaks: bool = True
    keep_text: bool = True
    pids: tuple[int, ...] = ()
    cpu_watts: float | None = None
    journal: bool = True


def checked_label(label: object) -> str | None:
    if label is not None and (not isinstance(label, str) or not label.strip()):
        raise OptionError(f"The label must be text that is not empty, not {label!r}.")
    return label


def checked_interval(interval: object) -> float:
    if isinstance(interval, numbers.Real) and not isinstance(interval, bool):
        seconds = float(interval)
        if MIN_INTERVAL_S <= seconds <= MAX_INTERVAL_S:
            return seconds
    raise OptionError(
        f"The interval must be from {MIN_INTERVAL_S:g} to {MAX_INTERVAL_S:g} seconds, "
        f"not {interval!r}."
    )


def checked_gpus(gpus: object) -> tuple[int, ...] | None:
    if gpus is None:
        return None
    indexes = set()
    for index in gpus if isinstance(gpus, Iterable) and not isinstance(gpus, str) else [gpus]:
        if not isinstance(index, numbers.Integral) or isinstance(index, bool) or int(index) < 0:
            raise OptionError(f"A GPU is chosen by its index in nvidia-smi, not by {index!r}.")
        indexes.add(int(index))
    return tuple(sorted(indexes))


def checked_pids(pids: object) -> tuple[int, ...]:
    given = pids if isinstance(pids, Iterable) and not isinstance(pids, str) else [pids]
    found = [checked_count("A pid", pid) for pid in (() if pids is None else given)]
    for pid in found:
        if not psutil.pid_exists(pid):
            raise OptionError(f"There is no process {pid} on this machine.")
    return tuple(dict.fromkeys(found))


def checked_watts(watts: object) -> float | None:
    if watts is None:
        return None
    if isinstance(watts, numbers.Real) and not isinstance(watts, bool) and 0 < float(watts) <= 1e5:
        return float(watts)
    raise OptionError(f"The CPU's power at full load must be a number of watts, not {watts!r}.")


def checked(
    *,
    label: object = None,
    interval: object = DEFAULT_INTERVAL_S,
    gpus: object = None,
    pids: object = None,
    cpu_watts: object = None,
    keep_text: object = True,
    reset_peaks: object = True,
    **unknown: object,
) -> Settings:
    """From the sampling options, under the names that users give them."""
    for name in unknown:
        raise OptionError(f"There is no option {name!r}.")
    return Settings(
        label=checked_label(label),
        interval_s=checked_interval(interval),
        gpus=checked_gpus(gpus),
        reset_peaks=bool(reset_peaks),
        keep_text=bool(keep_text),
        pids=checked_pids(pids),
        cpu_watts=checked_watts(cpu_watts),
    )


def checked_count(name: str, count: object, least: int = 1, most: int = 10**9) -> int:
    if (
        isinstance(count, numbers.Integral)
        and not isinstance(count, bool)
        and least <= int(count) <= most
    ):
        return int(count)
    bounds = f"from {least} to {most:,}" if most < 10**9 else f"of {least} or more"
    raise OptionError(f"{name} must be a whole number {bounds}, not {count!r}.")
