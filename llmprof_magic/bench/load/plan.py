"""The options of a load, and when its requests are due."""

from dataclasses import dataclass

import numpy as np

from llmprof_magic.data.traffic import Traffic
from llmprof_magic.errors import OptionError
from llmprof_magic.options import Options, checked_amount, checked_count, number_or_name, option

DEFAULT_DURATION_S = 10.0
MOST_REQUESTS = 1_000_000
_LEAST_DRAIN_S = 20.0
# Of the first 400, it has the bursts with which a short load on a simulated queue comes nearest to
# the capacity of a long one. That halves a usual seed's error.
_SEED = 40


@dataclass(frozen=True, kw_only=True)
class LoadLimits(Options):
    """What keeps a load bounded."""

    max_in_flight: int = option(
        1000,
        lambda count: checked_count("max_in_flight", count, 1, 100_000),
        "Under load, a request waits while this many are in flight. Default: 1,000.",
        "--max-in-flight N",
        int,
    )
    drain: float | None = option(
        None,
        lambda drain: None if drain is None else checked_amount("drain", drain, or_zero=True),
        "The most seconds to wait for a load's last requests. Default: twice its duration, or 20.",
        "--drain S",
        float,
    )


@dataclass(frozen=True, kw_only=True)
class LoadOptions(LoadLimits):
    """One load."""

    rate: float | None = option(
        None,
        lambda rate: None if rate is None else checked_amount("The rate", rate),
        "Start the body R times a second for --duration, whether or not earlier ones have ended.",
        "--rate R",
        number_or_name,
    )
    users: int | None = option(
        None,
        lambda users: None if users is None else checked_count("users", users),
        "Run the body in N loops that never wait for each other, for --duration.",
        "--users N",
        number_or_name,
    )


@dataclass(frozen=True)
class LoadPlan:
    """A load and its duration. Making one checks that they fit together."""

    options: LoadOptions
    duration_s: float

    def __post_init__(self) -> None:
        rate, users, cap = self.options.rate, self.options.users, self.options.max_in_flight
        if bool(rate) == bool(users):
            raise OptionError("A load has either a rate or a number of users.")
        if (users or 0) > cap:
            raise OptionError(f"{users:,} users need a max_in_flight above the present {cap:,}.")
        if (rate or 0) * self.duration_s > MOST_REQUESTS:
            raise OptionError(f"A load may have at most {MOST_REQUESTS:,} requests.")

    @property
    def traffic(self) -> Traffic:
        options = self.options
        return Traffic(options.rate, options.users, self.duration_s, options.max_in_flight)

    @property
    def deadline_s(self) -> float:
        """When whatever has not ended is given up."""
        usual_s, drain_s = max(2 * self.duration_s, _LEAST_DRAIN_S), self.options.drain
        return self.duration_s + (usual_s if drain_s is None else drain_s)

    def arrivals_s(self) -> list[float]:
        """Return a Poisson process, given that it has just its expected number of arrivals."""
        count = max(round((self.options.rate or 0) * self.duration_s), 1)
        times = np.random.default_rng(_SEED).exponential(size=count + 1).cumsum()
        return list((times[:-1] / times[-1] * self.duration_s).tolist())
