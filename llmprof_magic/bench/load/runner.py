"""Measuring loads one after another, each in a session of its own."""

from collections.abc import Callable, Mapping

from llmprof_magic.bench.driver import SweepDriver
from llmprof_magic.bench.load.body import Body
from llmprof_magic.bench.load.loops import Host, is_of_another_loop, run_with_host
from llmprof_magic.bench.load.plan import LoadPlan
from llmprof_magic.bench.load.sender import Sender
from llmprof_magic.bench.pool import Pool
from llmprof_magic.bench.repeat.trial import collect_if_due
from llmprof_magic.collect.events.body_hooks import watch_bodies
from llmprof_magic.collect.session import Session
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.patches import Patches
from llmprof_magic.core.threads import Flag
from llmprof_magic.data.recording import Recording, Value
from llmprof_magic.data.units import counted
from llmprof_magic.display.output import FIRST_REDRAW_S
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.errors import OptionError
from llmprof_magic.options import SamplingOptions

# Clients keep up to a hundred idle connections, which another loop may have opened.
_MAX_STALE_CONNECTIONS = 128
_BOUND_ELSEWHERE = (
    "The function uses an object that is bound to another event loop. Create it again, or use "
    "`%%llmprof --sweep r=1,2,4 --rate r`, whose body awaits on the kernel's own loop."
)


def load_experiment(
    driver: SweepDriver, body: Body, run_loads: Callable[["LoadRunner"], None]
) -> Callable[[Progress], None]:
    """Return an experiment for the driver, which calls `run_loads` on a thread of ours."""

    def experiment(progress: Progress) -> None:
        __tracebackhide__ = True
        run_with_host(lambda host: run_loads(LoadRunner(driver, body, host, progress)))

    return experiment


class LoadRunner:
    """Makes each load a row of the driver. It is never used on the user's thread."""

    def __init__(self, driver: SweepDriver, body: Body, host: Host, progress: Progress) -> None:
        self._driver = driver
        self._body = body
        self._host = host
        self._progress = progress
        self._journal = driver.new_journal()
        self._is_warm_up_stuck = False

    def warm_up(self, count: int, limit_s: float) -> float | None:
        """Run the body `count` times in turn. Return the last latency, or None if that failed."""
        __tracebackhide__ = True
        latencies_s: list[float | None] = []
        stopped = Flag()

        async def in_turn() -> None:
            stale = 0
            while len(latencies_s) < count and not stopped.is_set():
                start = Clock.now()
                try:
                    await self._body.run(next(self._body.numbers), pool, lambda: None)
                    latencies_s.append(Clock.now() - start)
                except BaseException as error:
                    if is_of_another_loop(error):  # The client drops that connection: try again.
                        if (stale := stale + 1) > _MAX_STALE_CONNECTIONS:
                            raise OptionError(_BOUND_ELSEWHERE) from None
                    elif not stopped.is_set():
                        latencies_s.append(None)
                        self._body.report_failure(error)

        if count:
            self._host.raise_if_interrupted()
            self._progress.update(Update("warming up", 0))
            pool = Pool()
            try:
                has_ended = self._host.run(in_turn(), count * limit_s, lambda _: stopped.set())
            finally:
                stuck = pool.close()
            self._is_warm_up_stuck = bool(stuck) or not has_ended
        return latencies_s[-1] if latencies_s else None

    def measure(
        self, plan: LoadPlan, sampling: SamplingOptions, variables: Mapping[str, Value]
    ) -> None:
        __tracebackhide__ = True
        collect_if_due()
        self._host.raise_if_interrupted()
        recordings: list[Recording] = []
        pool = Pool()

        def show_progress() -> float:
            elapsed_s = Clock.now() - log.origin
            text = f"{plan.traffic}: {log.open_count:,} in flight"
            text += f", {log.failed:,} failed" if log.failed else ""
            left_s = plan.duration_s - elapsed_s
            update = Update(
                text, min(elapsed_s / plan.duration_s, 1), left_s if left_s > 0 else None
            )
            return self._progress.follow(session.snapshot, update)

        def finish() -> Recording | None:
            stuck = pool.close() + sender.running
            if not recordings:
                return None
            if stuck:
                message = f"{counted(stuck, 'request')} could not be stopped, and may still run."
                recordings[0].note("requests_stuck", message)
            if self._is_warm_up_stuck:
                message = "A warm-up request could not be stopped, and may still run."
                recordings[0].note("requests_stuck", message)
                self._is_warm_up_stuck = False
            return recordings[0]

        def send() -> None:
            __tracebackhide__ = True
            patches = Patches()
            try:
                watch_bodies(patches)
                self._host.run(sender.send(), plan.deadline_s, sender.stop)
            finally:
                patches.undo()

        session = Session(
            sampling.replace(functions=False),  # Sampling stacks would delay the sender.
            self._journal,
            on_open=lambda opened: opened.run_periodically("live", FIRST_REDRAW_S, show_progress),
            on_stop=recordings.append,
        )
        log = session.executions
        log.data.traffic = plan.traffic
        sender = Sender(self._body, plan, log, pool)
        self._driver.begin_row(finish, variables)
        session.run(send)
        self._driver.end_row()
