"""One measurement, from opening the sensors to a finished recording."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from typing import Any

from llmprof_magic.capture import endings, overhead, torch_cuda
from llmprof_magic.capture.activity import Activity
from llmprof_magic.capture.environment import describe_environment
from llmprof_magic.capture.hooks import HOOKS
from llmprof_magic.capture.limits import find_limits
from llmprof_magic.capture.peaks import RAM, Gauges
from llmprof_magic.capture.samplers import samplers_for
from llmprof_magic.capture.samplers.base import Sampler
from llmprof_magic.capture.samplers.host import CHORES_S
from llmprof_magic.capture.sensors.base import Context
from llmprof_magic.capture.settings import Settings
from llmprof_magic.capture.ticker import Latch, start_thread, tick_until
from llmprof_magic.capture.window import Window
from llmprof_magic.errors import describe
from llmprof_magic.recording.journal import Journal
from llmprof_magic.recording.model import Progress, Recording, Run


class Session:
    """Call `open`, `begin` and `end` in turn; `release` alone undoes a failed start."""

    def __init__(self, settings: Settings, journal: Journal | None = None) -> None:
        """A `journal` that is given outlasts this session, and its owner removes it."""
        self.settings = settings
        self._journal, self._owns_journal = journal or Journal(), journal is None
        self._limits = find_limits()
        self.recording = Recording(
            label=settings.label or "run",
            started_at="",
            status="ok",
            wall_s=0.0,
            ram_limit_bytes=self._limits.ram_bytes,
            cpu_limit_cores=self._limits.cpu_cores,
            pids=list(settings.pids),
            cpu_watts=settings.cpu_watts,
        )
        self._described: tuple[int, bool] | None = None
        self._environment: dict[str, Any] | None = None
        self._gauges = Gauges()
        self._begun = Latch()
        self._ending = Latch()
        self._samplers: list[Sampler] = []
        self._watchers: list[threading.Thread] = []
        self.activity = Activity(
            self.recording, self._gauges, named=bool(settings.label), keep_text=settings.keep_text
        )

    def open(self) -> None:
        """Open the sensors. Raises `OptionError` if one of them refuses the settings."""
        self._gauges.open()
        with self.faults_noted("Waiting for earlier GPU work"):
            torch_cuda.synchronize()
        context = Context(self.settings, self._limits, self._gauges, self.recording, self._ending)
        self._host, others = samplers_for(context)
        for sampler in (self._host, *others):
            self._samplers.append(sampler)
            sampler.open()
        for sampler in self._samplers:
            sampler.wait_until_open()
        HOOKS.acquire(self)
        if self.settings.journal:
            self.watch(self._journal.due_in_s(), self._write_journal, "journal")

    def _write_journal(self) -> float:
        if self._described != (known := (len(self.recording.models), bool(self.recording.calls))):
            self._described = known
            self._environment = describe_environment(self.recording, self._limits)
        self._gauges.read_all()  # So that it has the peaks from between samples.
        self._journal.write()
        return self._journal.due_in_s()

    def so_far(self) -> Progress:
        """Also brings the recording's tracks up to date."""
        self._host.catch_up()
        return self.activity.so_far()._replace(
            counters=self._window.so_far(), environment=self._environment
        )

    def watch(self, first_s: float, action: Callable[[], float], name: str = "live") -> None:
        """Run `action` on a thread until the window closes; it returns its next delay."""

        def run() -> None:
            self._begun.wait()
            if self._ending.is_set():
                return
            with self.faults_noted(f"The {name} thread"):
                wait_s = self._window.start + first_s - time.perf_counter()
                tick_until(self._ending, max(wait_s, 0.0), action)

        def start() -> bool:
            with self.faults_noted(f"The {name} thread"):
                self._watchers.append(start_thread(name, run))
            return True

        if first_s > CHORES_S:  # A short cell is spared the thread.
            self._host.chores.append(start)
        else:
            start()

    def begin(self, *, warm: bool = False) -> None:
        self.recording.started_at = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        self._ram_mark_reset = self.settings.reset_peaks and self._gauges.reset()
        for sampler in self._samplers:
            sampler.prime()
        self._window = Window(self._gauges)
        self.activity.begin(self._window.start)
        self._journal.add(self.recording, self.so_far, warm=warm)
        for sampler in self._samplers:
            sampler.begin(self._window.start)
        self._begun.set()

    @property
    def can_reset_ram_mark(self) -> bool:
        return self._gauges.can_reset_ram_mark

    def time_run(self, work: Callable[[], object]) -> Run:
        """One repeat of a benchmark, with the GPU work that it queued."""
        __tracebackhide__ = True
        cpu_s, start = time.process_time() - overhead.total_s(), time.perf_counter()
        work()
        torch_cuda.synchronize()
        duration_s = time.perf_counter() - start
        cpu_s = max(time.process_time() - overhead.total_s() - cpu_s, 0.0)
        return Run(start - self._window.start, duration_s, cpu_s)

    def end(self, error: BaseException | None = None) -> None:
        """Close the window. The recording is usable even if this is interrupted."""
        recording = self.recording
        status = recording.status = endings.status_after(error)
        # Only the error's type is kept: its message may quote a prompt.
        recording.error = type(error).__name__ if status == "error" else None
        recording.out_of_memory = error is not None and endings.is_out_of_memory(error)
        try:
            if status != "interrupted":
                with self.faults_noted("Waiting for the GPU to finish"):
                    torch_cuda.synchronize()
        except KeyboardInterrupt:
            recording.status = "interrupted"
            raise
        finally:
            try:
                self._close_window()
            finally:
                with overhead.charged():
                    self.release()
                    with self.faults_noted("Describing the machine"):
                        recording.environment = describe_environment(recording, self._limits)

    def _close_window(self) -> None:
        recording = self.recording
        self.activity.cut_short()
        recording.wall_s, recording.counters = self._window.close()
        self._ending.set()
        with self.faults_noted("Timing forward passes"), overhead.charged():
            self.activity.settle()
        hidden = self._window.peaks.hidden
        if not self._gauges.has_ram_mark:
            recording.note("Peak RAM is the highest sample: this system has no exact counter.")
        elif RAM in hidden and not self._ram_mark_reset:
            why = "could not be reset" if self.settings.reset_peaks else "was not reset"
            recording.note(f"Peak RAM is a lower bound: the system's peak counter {why}.")
        if hidden - {RAM} and not self.settings.reset_peaks:
            recording.note("torch's peak is a lower bound: its counter was not reset.")

    def release(self) -> None:
        """Take the hooks out, end every thread and close every file."""
        self._ending.set()
        self._begun.set()
        self.activity.leave()
        with contextlib.ExitStack() as stack:  # Runs them all, even through an interrupt.
            stack.callback(self._gauges.close)
            if self._owns_journal:
                stack.callback(self._journal.close)
            stack.callback(self._join_watchers)
            while self._samplers:
                stack.callback(self._samplers.pop().finish)
            stack.callback(HOOKS.release, self, self.recording)

    def _join_watchers(self) -> None:
        """After the host's thread has ended, since it may start one."""
        for thread in self._watchers:
            thread.join(2.0)

    @contextlib.contextmanager
    def faults_noted(self, doing: str) -> Iterator[None]:
        """A fault of ours becomes a note, never the user's exception."""
        try:
            yield
        except Exception as error:
            self.recording.note(f"{doing} failed ({describe(error)}).")
