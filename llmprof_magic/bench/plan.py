"""How often to run, checked before anything does."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from llmprof_magic.capture.settings import checked_count
from llmprof_magic.errors import OptionError

MOST_RUNS = 100_000
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Plan:
    repeat: int = 1
    warmup: int = 0
    duration_s: float = 0.0
    threads: int = 1

    @classmethod
    def checked(
        cls, repeat: object, warmup: object, duration: object, threads: object, *, usual: int = 5
    ) -> Plan:
        """With no `repeat`, there are `usual` runs, or as many as `duration` takes."""
        seconds = float(duration) if isinstance(duration, numbers.Real) else math.nan
        if duration is not None and not 0 < seconds < math.inf:
            raise OptionError(f"The duration must be above 0 seconds, not {duration!r}.")
        if repeat is None:
            repeat = usual if duration is None else 1
        return cls(
            repeat=checked_count("repeat", repeat, 1, MOST_RUNS),
            warmup=checked_count("warmup", warmup, 0, MOST_RUNS),
            duration_s=0.0 if duration is None else seconds,
            threads=checked_count("threads", threads, 1, _MOST_THREADS),
        )

    def is_met(self, runs: int, spent_s: float) -> bool:
        return runs >= MOST_RUNS or (runs >= self.repeat and spent_s >= self.duration_s)
