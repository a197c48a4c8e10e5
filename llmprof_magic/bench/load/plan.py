"""The options of a load, and when its requests are due."""

from dataclasses import dataclass

import numpy as np

from llmprof_magic.data.load import Traffic
from llmprof_magic.errors import OptionError
from llmprof_magic.options import (
    Options,
    checked_amount,
    checked_count,
    number_or_name,
    option,
    optional,
)

DEFAULT_DURATION_S = 10.0
MAX_REQUESTS = 1_000_000
_MIN_DRAIN_S = 20.0


@dataclass(frozen=True, kw_only=True)
class LoadLimits(Options):
    """Limits on a load's concurrency and on the wait for its end."""

    max_in_flight: int = option(
        1000,
        lambda count: checked_count("max_in_flight", count, 1, 100_000),
        "Under load, a request waits while this many are in flight. Default: 1,000.",
        "--max-in-flight N",
        int,
    )
    drain: float | None = option(
        None,
        optional(lambda drain: checked_amount("drain", drain, or_zero=True)),
        "The most seconds to wait for a load's last requests. "
        "Default: twice its duration, and at least 20.",
        "--drain S",
        float,
    )


@dataclass(frozen=True, kw_only=True)
class LoadOptions(LoadLimits):
    """One load."""

    rate: float | None = option(
        None,
        optional(lambda rate: checked_amount("The rate", rate)),
        "Start the body R times a second for --duration, whether or not earlier ones have ended.",
        "--rate R",
        number_or_name,
    )
    users: int | None = option(
        None,
        optional(lambda users: checked_count("users", users)),
        "Run the body in N loops that never wait for each other, for --duration.",
        "--users N",
        number_or_name,
    )


@dataclass(frozen=True)
class LoadPlan:
    """A load and its duration. Creating one checks that its options are compatible."""

    options: LoadOptions
    duration_s: float

    def __post_init__(self) -> None:
        rate = self.options.rate
        users = self.options.users
        if bool(rate) == bool(users):
            raise OptionError("A load has either a rate or a number of users.")
        if (users or 0) > (cap := self.options.max_in_flight):
            raise OptionError(f"{users:,} users are more than max_in_flight, which is {cap:,}.")
        if (rate or 0) * self.duration_s > MAX_REQUESTS:
            raise OptionError(f"A load may have at most {MAX_REQUESTS:,} requests.")

    @property
    def traffic(self) -> Traffic:
        options = self.options
        return Traffic(options.rate, options.users, self.duration_s, options.max_in_flight)

    @property
    def deadline_s(self) -> float:
        """The time after which unfinished requests are abandoned."""
        if self.options.drain is not None:
            return self.duration_s + self.options.drain
        return self.duration_s + max(2 * self.duration_s, _MIN_DRAIN_S)

    def arrivals_s(self) -> list[float]:
        """Return the times of a Poisson process, scaled to hold exactly rate * duration of them.

        The load itself is the seed, so two servers get the same arrivals and two rates do not.
        """
        count = max(round((self.options.rate or 0) * self.duration_s), 1)
        generator = np.random.default_rng([count, round(1000 * self.duration_s)])
        times = generator.exponential(size=count + 1).cumsum()
        return list((times[:-1] / times[-1] * self.duration_s).tolist())
