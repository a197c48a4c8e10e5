"""The profiler inside a child process, under `--children`.

A fork has this code already, and any other Python process gets it through `llmprof_magic.pth`. It
records requests, spans and models in a journal that the parent reads, and samples nothing.
"""

import atexit
import contextlib
import multiprocessing.connection
import os
import shutil
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmprof_magic.collect.children import invitation
from llmprof_magic.collect.children.invitation import Invitation
from llmprof_magic.collect.children.report import Following
from llmprof_magic.collect.collector import Parent
from llmprof_magic.collect.session import Session
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.collect.system.environment import torch_threads
from llmprof_magic.collect.system.identity import this_one
from llmprof_magic.collect.timers import NEVER
from llmprof_magic.core import faults
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.core.script_imports import ScriptImports
from llmprof_magic.core.threads import Flag
from llmprof_magic.data.journal import NEW, WRITE_EVERY_S, JournalWriter
from llmprof_magic.data.recording import Recording, Snapshot
from llmprof_magic.options import SamplingOptions

_FIRST_WRITES_S = 0.25
_WRITE_SHARE_OF_AGE = 0.05  # Writes become rarer as a process grows older.
# The child's own thread waits for a write after each request or span, since a pool's workers are
# killed without notice. It spends at most this much on that, and this share of its time.
_FREE_WAITING_S = 0.05
_WAITING_SHARE = 0.02
_LONGEST_WAIT_S = 2.0
_LAST_WAIT_S = 0.01  # With less than this left to spend, the present wait may be the last.
_BUSY_CPU_S = 0.02  # A process that has used less since its last write has nothing to add.

_followed: list["_Followed"] = []
_folders_at_fork: list[Path] = []


class _Followed:
    """This process's part in one profile."""

    def __init__(self, invited: Invitation) -> None:
        self._may_lag = self._had_time = False
        self._invited = invited
        self._journal = JournalWriter(invited.folder / f"{os.getpid()}-{uuid.uuid4().hex}{NEW}")
        self._patches = Patches()
        self._ended = Flag()
        self._rank: int | None = None
        self._threads: int | None = None
        self._start_up_s = self._waited_s = self._written_cpu_s = 0.0
        self._latest_work = self._written_work = object()
        self._is_at_work = True
        options = SamplingOptions(keep_text=invited.keep_text, functions=False, reset_peaks=False)
        self._session = Session(
            options,
            parent=Parent(invited.salt, self._after_work),
            on_open=self._opened,
            on_stop=self._stopped,
            on_cancel=self._close,
        )
        self._session.start()
        self._start_up_s = Clock.process_cpu()  # In a fork too, it counts from 0.

    @property
    def _has_news(self) -> bool:
        return self._latest_work is not self._written_work

    @property
    def _waiting_left_s(self) -> float:
        age_s = Clock.now() - self._session.origin
        return _FREE_WAITING_S + _WAITING_SHARE * age_s - self._waited_s

    # These run on the child's own threads.

    def _after_work(self, *, is_pass: bool) -> None:
        self._latest_work, self._threads = object(), torch_threads()
        self._note_rank()
        has_time = self._waiting_left_s > 0
        # If the time ran out with no warning in the journal, one more write gives that warning.
        if not is_pass and (has_time or (self._had_time and not self._may_lag)):
            self._had_time = has_time
            self._write_now()

    def _write_now(self, *, is_sending: bool = False) -> None:
        def write() -> float:
            try:
                self._write(is_sending=is_sending)
            finally:
                done.set()
            return NEVER

        if self._session.is_running:
            start, done = Clock.now(), Flag()
            self._session.timers.add(0, write)
            done.wait(_LONGEST_WAIT_S)
            self._waited_s += Clock.now() - start

    def _before_sending(self, send: Function) -> Function:
        """A parent that has its result may kill this process at once."""

        def sending(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if self._has_news or self._may_lag:
                self._write_now(is_sending=True)
            return send(*arguments, **keywords)

        return sending

    def _before_exit(self, leave: Function) -> Function:
        """`os._exit` runs no exit handlers, and it is how multiprocessing ends a fork."""

        def leaving(*arguments: Any, **keywords: Any) -> Any:
            with contextlib.suppress(BaseException):
                self.end()
            return leave(*arguments, **keywords)

        return leaving

    def end(self) -> None:
        if self._session.is_running:
            self._session.end_soon()
            self._ended.wait(_LONGEST_WAIT_S)

    def _note_rank(self) -> None:
        """Keep the rank, which a launcher may take away again before the process ends."""
        rank = this_one().rank
        # Until torch has been imported whole, or where it has no distributed part, this fails.
        with contextlib.suppress(Exception):
            if (distributed := vars(sys.modules["torch.distributed"]))["is_initialized"]():
                rank = distributed["get_rank"]()
        self._rank = self._rank if rank is None else rank

    # The rest runs on the session's thread.

    def _opened(self, session: Session) -> None:
        self._invited.announce(self._patches)
        self._patches.wrap(os, "_exit", self._before_exit)
        os._exit.__module__ = "os"  # This is where pickle finds the wrapper.
        for name in ("send", "send_bytes"):
            connection = multiprocessing.connection._ConnectionBase
            self._patches.wrap(connection, name, self._before_sending)
        self._journal.add_part(self._snapshot, warmup=False)
        session.timers.add(_FIRST_WRITES_S, self._keep_up)

    def _snapshot(self) -> Snapshot:
        recording, unfinished = self._session.snapshot()
        self._note_rank()
        uuids = torch_cuda.uuids()
        own = replace(
            this_one(),
            rank=self._rank,
            is_new=True,
            cpu_s=Clock.process_cpu(),
            ram_peak_bytes=recording.counters.ram_peak_bytes,
            torch_peak_bytes=recording.counters.torch_peak_bytes,
            cards=tuple(uuids[index] for index in torch_cuda.allocators() if uuids),
            followed=True,
        )
        environment = recording.environment | {"torch_threads": self._threads}
        recording = replace(recording, processes=[own], environment=environment)
        cost_s = self._start_up_s + self._waited_s
        following = Following(self._session.origin, cost_s, self._may_lag)
        self._is_at_work = bool(unfinished.calls or unfinished.spans)
        return Snapshot(following.add_to(recording), unfinished)

    def _write(self, *, is_sending: bool = False) -> None:
        latest = self._latest_work
        self._may_lag = self._has_news and not is_sending and self._waiting_left_s < _LAST_WAIT_S
        self._journal.write()
        self._written_work, self._written_cpu_s = latest, Clock.process_cpu()

    def _keep_up(self) -> float:
        if not self._invited.still_holds:
            # If the parent was killed, the folder is still there.
            shutil.rmtree(self._invited.folder, ignore_errors=True)
            self._session.end_soon()
            return NEVER
        is_busy = Clock.process_cpu() - self._written_cpu_s > _BUSY_CPU_S
        if self._has_news or self._is_at_work or is_busy:
            self._write()
        age_s = Clock.now() - self._session.origin
        return min(max(_WRITE_SHARE_OF_AGE * age_s, _FIRST_WRITES_S), WRITE_EVERY_S)

    def _stopped(self, recording: Recording) -> None:
        try:
            self._journal.end_result()
        finally:
            self._close()

    def _close(self) -> None:
        self._patches.undo()
        self._ended.set()


def _follow(folders: list[Path]) -> None:
    _followed.clear()
    for folder in folders:
        try:
            if (invited := Invitation.read(folder)).still_holds:
                _followed.append(_Followed(invited))
        except FileNotFoundError:
            pass  # That run has ended.
        except Exception as error:
            faults.report("Following this process", error)


def at_start_up() -> None:
    """Follow a process that Python has just started. `llmprof_magic.pth` calls this."""
    if _followed:  # In a virtual environment, Python may read that file twice.
        return
    _follow(invitation.listed())
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        is_script = sys.argv[0] not in ("", "-", "-c", "-m")
        ScriptImports(Path(sys.argv[0]).resolve().parent if is_script else Path()).hide_ours()


@atexit.register
def _at_exit() -> None:
    for each in list(_followed):
        each.end()


def _before_fork() -> None:
    _folders_at_fork[:] = invitation.listed()  # In the child, the undo stack removes the variable.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=lambda: _follow(_folders_at_fork))
