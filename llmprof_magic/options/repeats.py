"""The options of a benchmark's repeated runs."""

from dataclasses import dataclass

from llmprof_magic.options.checks import checked_amount, checked_count, number_or_name, optional
from llmprof_magic.options.fields import Options, option

MAX_RUNS = 100_000
_DEFAULT_RUNS = 5
_MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class RepeatOptions(Options):
    """How many times to run, and on how many threads."""

    repeat: int | None = option(
        None,
        optional(lambda count: checked_count("repeat", count, 1, MAX_RUNS)),
        "The number of measured runs.",
        "--repeat N",
        int,
    )
    warmup: int = option(
        1,
        lambda count: checked_count("warmup", count, 0, MAX_RUNS),
        "The number of warm-up runs, which are left out of the figures.",
        "--warmup N",
        int,
    )
    duration: float | None = option(
        None,
        optional(lambda seconds: checked_amount("The duration, in seconds,", seconds)),
        "Repeat until the measured runs have taken this many seconds.",
        "--duration S",
        float,
    )
    threads: int = option(
        1,
        lambda count: checked_count("threads", count, 1, _MAX_THREADS),
        "Run on this many threads at once. A run ends when all have returned.",
        "--threads N",
        number_or_name,
    )

    @property
    def min_runs(self) -> int:
        return self.repeat or (1 if self.duration else _DEFAULT_RUNS)

    def is_met(self, runs: int, measured_s: float) -> bool:
        return runs >= MAX_RUNS or (runs >= self.min_runs and measured_s >= (self.duration or 0))
