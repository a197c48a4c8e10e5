"""The helper: one small process that reads the sensors while a sampler thread cannot run.

This is the side of the profiled process; `helper_process.py` is the other. Each sampler writes the
time of its latest sample into shared memory, and the helper reads only while that time is old. On
Linux the sampler also puts off an alarm, so that the helper need not even wake up to look.
"""

import contextlib
import itertools
import math
import mmap
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections import defaultdict, deque
from pathlib import Path
from typing import NamedTuple

from llmprof_magic.collect.collector import Context
from llmprof_magic.collect.sensors.base import Sensor
from llmprof_magic.collect.system.alarms import Alarm
from llmprof_magic.collect.system.limits import Limits
from llmprof_magic.core.clock import Clock, timestamp
from llmprof_magic.data import late_samples
from llmprof_magic.data.journal_reader import GrowingFile
from llmprof_magic.data.late_samples import LATE_INTERVALS, LateSample
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.track import Track
from llmprof_magic.errors import describe
from llmprof_magic.options import SamplingOptions
from llmprof_magic.workers.parent import last_line_of, launch_detached

# The shared memory is floats. The first is the helper's pid, once it is ready. Then each sampler
# has a slot with the number of its order, the origin of its times, and the time of its last sample.
PID = 0
NUMBER = 0
ORIGIN = 1
BEAT = 2
SLOT_LENGTH = 3
_MAX_SAMPLERS = 128
_SLOTS = range(1, 1 + _MAX_SAMPLERS * SLOT_LENGTH, SLOT_LENGTH)
_ALARMS = 4  # For the first slots: the host and the GPUs, in two nested profiles.
SHARED_BYTES = 4096
JITTER = 0.1
"""The allowance, in intervals, before the helper takes a sampler to be late."""
_PROGRAM = (
    "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv[2:]]; "
    "from llmprof_magic.collect.sensors.helper_process import main; main(int(sys.argv[1]))"
)


class Order(NamedTuple):
    """What the helper needs to cover for one sampler."""

    sensors: list[type[Sensor]]
    interval_s: float
    options: SamplingOptions
    limits: Limits
    outline: Recording
    position: dict[str, int]
    """Which part of the journal the run is."""
    path: Path
    slot: int
    number: int
    alarm: int | None
    """The descriptor of the slot's alarm, if it has one."""


class _Helper:
    """The process. It is no child of this one, and it exits when its input is closed."""

    def __init__(self) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to start")
        package = Path(__file__).parents[3]  # With -S, an editable installation is not found.
        folders = [str(package), *(str(Path(each).absolute()) for each in sys.path if each)]
        command = [sys.executable, "-S", "-c", _PROGRAM, str(os.getpid()), *folders]
        with contextlib.ExitStack() as temporary, contextlib.ExitStack() as on_failure:
            page, log = (temporary.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            os.write(page.fileno(), bytes(SHARED_BYTES))
            self.shared = memoryview(mmap.mmap(page.fileno(), SHARED_BYTES)).cast("d")
            # Plain descriptors, since Python would warn at exit of a file that is still open.
            their_end, self._input = os.pipe()
            temporary.callback(os.close, their_end)
            on_failure.callback(os.close, self._input)
            self.alarms = dict(zip(_SLOTS, Alarm.several(_ALARMS), strict=False))
            passed = [alarm.descriptor for alarm in self.alarms.values()]
            for descriptor in passed:
                on_failure.callback(os.close, descriptor)
            streams = {"stdin": their_end, "stdout": page, "pass_fds": passed}
            launch_detached(command, log, cwd=package.anchor, **streams)
            self._log = os.dup(log.fileno())
            on_failure.pop_all()
        with contextlib.suppress(AttributeError):  # Windows has it from Python 3.12.
            os.set_blocking(self._input, False)

    def send(self, order: Order | None) -> bool:
        """Return False if it has died, or has stopped reading."""
        if hasattr(signal, "pthread_sigmask"):  # A script may have made SIGPIPE fatal again.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        content = pickle.dumps(order)
        try:
            return os.write(self._input, content) == len(content)
        except OSError:
            return False

    def cause_of_death(self) -> str:
        with os.fdopen(self._log, "rb", closefd=False) as log:
            return f"It ended at once ({last_line_of(log) or 'with no message'})."

    def close(self) -> None:
        alarms = [alarm.descriptor for alarm in self.alarms.values()]
        for alarm in self.alarms.values():
            alarm.descriptor = -1  # A run that is still open must not set a reused number.
        for descriptor in (self._input, self._log, *alarms):
            with contextlib.suppress(OSError):
                os.close(descriptor)


_lock = threading.RLock()  # The user's thread never takes it.
_numbers = itertools.count(1)
_helper: _Helper | None = None
_problem: str | None = None
"""Why no helper could start. It is not tried again."""


def start() -> None:
    """Start the helper, unless it runs, and do not wait for it. Call this on a thread of ours."""
    global _helper, _problem
    with _lock:
        if not (_helper or _problem):
            try:
                _helper = _Helper()
            except Exception as error:
                _problem = f"{describe(error)}."


def stop() -> None:
    """End the helper. A later run starts another."""
    global _helper, _problem
    with _lock:
        if _helper:
            _helper.close()
        _helper = _problem = None


def pid() -> int | None:
    """Return the helper's pid. Where this process adopts orphans, the helper is its child."""
    return round(helper.shared[PID]) if (helper := _helper) else None


def problem() -> str | None:
    """Return a sentence on why the helper could not start, if it could not."""
    with _lock:
        if _helper and not _helper.shared[PID]:
            _send(None)
        return _problem


def _send(order: Order | None) -> bool:
    global _problem
    assert _helper
    if not (is_sent := _helper.send(order)):
        cause = None if _helper.shared[PID] else _helper.cause_of_death()
        stop()  # One that was killed after it had started is replaced.
        _problem = cause
    return is_sent


def watch(context: Context, sensors: list[type[Sensor]], interval_s: float) -> "Watch | None":
    """Have the helper cover for a sampler from now on. Only a run with a journal is covered."""
    if not (journal := context.journal):
        return None
    number, given, limits = next(_numbers), context.options, context.limits
    path = late_samples.path_for(journal.path, number)
    outline = Recording(
        label=given.label or "run",
        started_at=timestamp(),
        status="ok",
        wall_s=0.0,
        ram_limit_bytes=limits.ram_bytes,
        cpu_limit_cores=limits.cpu_cores,
        gpus=list(context.gpus),
    )
    gpus = [gpu.index for gpu in context.gpus]
    options = given.replace(gpus=gpus, tags=None, server_metrics=None)  # It needs no secrets.
    with _lock:
        for _ in range(2):  # The first attempt may find that the helper has been killed.
            start()
            helper = _helper
            if helper and (slot := next((s for s in _SLOTS if not helper.shared[s + NUMBER]), 0)):
                alarm = helper.alarms.get(slot)
                what = (sensors, interval_s, options, limits, outline, journal.position, path)
                order = Order(*what, slot, number, alarm.descriptor if alarm else None)
                made = Watch(order, helper.shared[slot : slot + SLOT_LENGTH], alarm)
                if _send(order):
                    return made
    return None


class Watch:
    """The helper's cover for one sampler, and the samples that come of it."""

    def __init__(self, order: Order, slot: "memoryview[float]", alarm: Alarm | None) -> None:
        self._slot = slot
        self._alarm = alarm
        self._when_late = Alarm.after((LATE_INTERVALS + JITTER) * order.interval_s)
        self._file = GrowingFile(order.path)
        self._waiting: dict[str, deque[LateSample]] = defaultdict(deque)
        self.beat()
        slot[ORIGIN], slot[NUMBER] = math.nan, order.number

    def start(self, origin: float) -> None:
        self._slot[ORIGIN] = origin

    def beat(self) -> None:
        """Say that the sampler is on time."""
        self._slot[BEAT] = Clock.now()
        if self._alarm:
            self._alarm.set(self._when_late)

    def fill(self, name: str, track: Track, until_s: float) -> LateSample | None:
        """Append the helper's samples from before `until_s`, and return the last of them."""
        for entry in self._file.new_entries():
            if "late" in entry:
                sample = LateSample(*entry["late"])
                self._waiting[sample.track].append(sample)
        waiting, last = self._waiting[name], None
        while waiting and waiting[0].t_s < until_s:
            sample = waiting.popleft()
            if sample.add_to(track):
                last = sample
        return last

    def end(self) -> None:
        """The slot is freed first, so that the helper removes a file which it makes after this."""
        with _lock:
            self._slot[NUMBER] = 0
            if self._alarm:
                self._alarm.set(Alarm.after(0))
        with contextlib.suppress(OSError):
            self._file.path.unlink()


def _after_fork() -> None:
    """The helper is the parent's, and must not be kept alive by a fork."""
    global _lock
    _lock = threading.RLock()
    stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
