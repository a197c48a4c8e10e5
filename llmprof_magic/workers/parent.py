"""The parent's side: starting a worker, following its events, and ending it.

A thread of ours owns the process and its pipes. The caller's thread only takes messages from a
queue, so an interrupt there cannot leave a process or a descriptor behind.
"""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import IO, Any, Literal, NamedTuple

from llmprof_magic.core.clock import Clock
from llmprof_magic.core.threads import Task, start_thread, with_cleanup
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.workers.child import START_MARKER, Event, Finished, kill_tree

# multiprocessing would import the user's script again, and a Dask worker may not use it at all.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from llmprof_magic.workers.child import main; main(*sys.argv[1:4])"
)
_PYTHON_LAUNCHER = (
    "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=0, stdout=1, stderr=2)"
)
# A shell takes a millisecond to start, and Python some tens of them.
_LAUNCHER = (
    ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh"]
    if os.name == "posix"
    else [sys.executable, "-I", "-S", "-c", _PYTHON_LAUNCHER]
)
CHILDREN_VARIABLE = "LLMPROF_CHILDREN"
"""While it is set, new Python processes report to the profiles that it names."""
_POLL_S = 0.1  # How soon a cancel, the deadline or (on Windows) an interrupt is noticed.
_KILLED = -9  # SIGKILL, which Linux sends when memory runs out.

Pipes = subprocess.Popen[bytes]


class Failure(NamedTuple):
    """Why a worker's function did not return."""

    kind: Literal["raised", "died", "timed out", "cancelled"]
    cause: str


class Worker:
    """Runs functions one at a time, each in a fresh process that never outlives this one."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment
        self._deadline = math.inf
        self.cancelled = False

    def cancel(self) -> None:
        """End the current run, and skip all later ones. Any thread may call this."""
        self.cancelled = True

    def time_out_in(self, seconds: float) -> None:
        """End any run that is going on that long from now. This replaces an earlier deadline."""
        self._deadline = Clock.monotonic() + seconds

    def run(
        self, function: str, argument: object, on_event: Callable[[Any], object]
    ) -> Failure | None:
        """Call "module:function" with the argument and a `Parent`. Return None if it returned.

        `on_event` is called on this thread with each event. An `OptionError` in the worker is
        raised here. However this ends, the process and its descendants are killed first.
        """
        process = self._new_call(function, pickle.dumps(argument))
        return with_cleanup(lambda: self._follow(process, on_event), process.stop)

    def _new_call(self, function: str, argument: bytes) -> "Call":
        return Call(function, argument, self._environment)

    def _follow(self, process: "Call", on_event: Callable[[Any], object]) -> Failure | None:
        while not self.cancelled:
            if Clock.monotonic() >= self._deadline:
                return Failure("timed out", "The worker process did not finish in time.")
            match process.next_message():
                case Event(content, needs_reply):
                    on_event(content)
                    if needs_reply:
                        process.reply()
                case Finished(OptionError() as error):
                    raise error
                case Finished(error):
                    return None if error is None else Failure("raised", str(error))
                case Failure() as failure:
                    return failure
        return Failure("cancelled", "The worker process was cancelled.")


class Call:
    """One call of a function, in a process that starts when its first message is asked for."""

    def __init__(self, function: str, argument: bytes, env: Mapping[str, str] | None) -> None:
        self._function = function
        self._argument = argument
        self._environment = env
        self._messages: SimpleQueue[Event | Finished | Failure] = SimpleQueue()
        self._orders: SimpleQueue[Literal["reply", "stop"]] = SimpleQueue()
        self._has_finished = False
        self._task = Task("worker", self._supervise)

    def next_message(self) -> Event | Finished | Failure | None:
        self._task.start()
        with contextlib.suppress(Empty):
            return self._messages.get(timeout=_POLL_S)
        return None

    def reply(self) -> None:
        self._orders.put("reply")

    def stop(self) -> None:
        self._orders.put("stop")
        self._task.finish()

    def _supervise(self) -> None:
        if not self._orders.empty():  # It was stopped before it started.
            return
        try:
            cause = self._run_until_stopped()
        except Exception as error:
            cause = f"The worker process could not be run ({describe(error)})."
        self._messages.put(Failure("died", cause))

    def _run_until_stopped(self) -> str:
        """Return how the process ended, in case that was before its function did."""
        with tempfile.TemporaryFile() as log:
            process = launch(command_for(self._function), log, env=self._environment)
            # Closing the pipe to a dead process raises EPIPE, or EINVAL on Windows.
            with contextlib.suppress(OSError), process:
                try:
                    reader = self._follow_orders(process, self._argument, is_new=True)
                finally:
                    kill_tree(process.pid)
                reader.join()
            return cause_of_death(process.returncode, log)

    def _follow_orders(self, process: Pipes, sent: bytes, *, is_new: bool) -> threading.Thread:
        """Pass messages and replies on until told to stop. Return the thread that reads."""
        reader = start_thread("worker-reader", lambda: self._read(process, sent, is_new))
        while self._orders.get() == "reply":
            _write(process, b".")
        return reader

    def _read(self, process: Pipes, sent: bytes, is_new: bool) -> None:
        assert process.stdout
        _write(process, sent)
        try:
            if is_new:
                read_pid(process)
            while not self._has_finished:
                message = pickle.load(process.stdout)
                self._has_finished = isinstance(message, Finished)
                self._messages.put(message)
        except (EOFError, OSError, pickle.UnpicklingError):
            pass  # It has died, perhaps in the middle of a message.
        except Exception as error:
            self._messages.put(Finished(f"Its event cannot be unpickled ({describe(error)})."))
        self._orders.put("stop")


def command_for(function: str, stay_s: float = math.inf) -> list[str]:
    arguments = (function, os.getpid(), stay_s, *sys.path)
    return [sys.executable, "-c", _PROGRAM, *map(str, arguments)]


def launch(command: list[str], log: IO[bytes], **settings: Any) -> Pipes:
    """Start a process of ours. `settings` are those of `Popen`; its streams default to pipes."""
    environment = dict(settings.pop("env", None) or os.environ)
    environment.pop(CHILDREN_VARIABLE, None)  # It is not the user's, so no profile follows it.
    streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    # In a session of its own, so that interrupting another cell does not reach it.
    return subprocess.Popen(command, env=environment, start_new_session=True, **streams | settings)


def launch_detached(command: list[str], log: IO[bytes], **settings: Any) -> Pipes:
    """Like `launch`, through a launcher that exits at once. So the process is no child of ours."""
    launcher = launch([*_LAUNCHER, *command], log, **settings)
    launcher.wait()
    return launcher


def read_pid(process: Pipes) -> int:
    """Read up to a new worker's first message. Raises `EOFError` if it has died."""
    assert process.stdout
    for line in process.stdout:
        if line.endswith(START_MARKER):
            break
    return int(pickle.load(process.stdout))


def _write(process: Pipes, content: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(OSError):  # It has died, which reading from it will show.
        process.stdin.write(content)
        process.stdin.flush()


def last_line_of(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - 1000, 0))
    return "".join(log.read().decode(errors="replace").strip().splitlines()[-1:])[:200]


def cause_of_death(status: int | None, log: IO[bytes]) -> str:
    if status == _KILLED:
        return "The worker process was killed, as happens when memory runs out."
    # A resident worker is no child of ours, so its status is unknown.
    how: str | None = "perhaps killed for lack of memory"
    if status is not None:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"The worker process died ({': '.join(filter(None, [how, last_line_of(log)]))[:200]})."
