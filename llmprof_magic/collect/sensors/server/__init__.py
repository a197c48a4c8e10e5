"""The sensor of `--server-metrics`: a model server's queue and caches, as it reports them."""

from collections.abc import Iterator

from llmprof_magic.collect.collector import Context
from llmprof_magic.collect.sensors.base import Reading, Sensor
from llmprof_magic.core.clock import Clock
from llmprof_magic.data.recording import Measurements

_RETRY_S = 1.0  # The pause after a reading that failed.


class ServerSensor(Sensor):
    title = "server"
    thread = "server"
    min_interval_s = 0.25
    patience_s = 0.4

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if url := context.options.server_metrics:  # Other runs need not wait for these imports.
            from llmprof_magic.collect.sensors.server import endpoint, figures

            self._endpoint = endpoint.Endpoint(url)
            self._figures = figures.Figures()
            self._failure = endpoint.Failure

    def is_wanted(self) -> bool:
        return self.context.options.server_metrics is not None

    def open(self) -> None:
        self._attempts = self._failures = 0
        self._problem = ""
        self._has_failed = self._has_given_up = False

    def read(self) -> Iterator[Reading]:
        if self._has_given_up:
            return
        clock, rows = Clock.now(), []
        self._attempts += 1
        try:
            rows = self._figures.rows_of(self._endpoint.get())
        except self._failure as failure:
            self._failures += 1
            self._problem = self._problem or str(failure)
            self._has_given_up = failure.is_lasting
        self._has_failed = not rows
        if self._failures < self._attempts:  # From the first answer on, a failure is a gap.
            yield from (Reading("server", clock, values) for values in rows or [{}])

    def next_read_in_s(self) -> float:
        return max(self.interval_s, _RETRY_S) if self._has_failed else self.interval_s

    def interrupt(self) -> None:
        self._endpoint.interrupt()

    def describe(self) -> Measurements:
        data = Measurements()
        if self.context.stopping.is_set() and self._failures == self._attempts:
            data.note("server_metrics", f"There are no figures from the server: {self._problem}.")
        elif self.context.stopping.is_set() and self._failures:
            data.note(
                "server_metrics",
                f"{self._failures:,} of {self._attempts:,} readings of the server's figures "
                f"failed: {self._problem}.",
            )
        return data
