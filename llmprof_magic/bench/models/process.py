"""Running a job in fresh processes, and surviving their deaths."""

import contextlib
import json
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple, cast

from llmprof_magic.bench.models.job import Job
from llmprof_magic.data import storage
from llmprof_magic.data.recording import Recording, Status
from llmprof_magic.display.progress import Update
from llmprof_magic.errors import OptionError

# multiprocessing would import the user's script again, and a Dask worker may not use it at all.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from llmprof_magic.bench.models.worker import main; main()"
)


class Measured(NamedTuple):
    batch_size: int
    recording: Recording
    texts: tuple[str, ...] = ()
    """The first outputs, decoded."""


def failed(size: int, cause: str, status: Status = "error", host: str | None = None) -> Measured:
    return Measured(
        size, Recording("", "", status, 0.0, cause, runs=[], environment={"host": host})
    )


class JobRunner:
    """Starts and watches the worker processes. `cancel` may be called from any thread."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        if process := self._process:
            process.kill()

    def events(self, job: Job) -> Iterator[Update | Measured]:
        """Yield updates, and a row for each batch size. A missing device is an `OptionError`."""
        waiting = sorted(job.options.batch_sizes)
        while waiting and not self.cancelled:
            with tempfile.TemporaryFile() as log:
                rest = replace(job, options=job.options.replace(batch_sizes=waiting))
                yield from self._one_process(rest, waiting, log)

    def _one_process(
        self, job: Job, waiting: list[int], log: IO[bytes]
    ) -> Iterator[Update | Measured]:
        loaded, cause = False, None
        with self._started(job, log) as process:
            for event in _events_of(process):
                if "update" in event:
                    loaded = True
                    yield Update(*event["update"])
                elif "row" in event:
                    waiting.remove(event["size"])
                    recording = cast(Recording, storage.from_document(event["row"]))
                    yield Measured(event["size"], recording, tuple(event["texts"]))
                    if not waiting:
                        return
                    _send(process, b".")
                elif event["refusal"]:
                    raise OptionError(event["failure"])
                else:
                    cause = event["failure"]
                    break
            else:
                process.wait()
        if not self.cancelled:
            # A crash while measuring loses that row alone. One while loading would only recur.
            lost = waiting[:1] if loaded and not cause else list(waiting)
            status: Status = "error" if cause else "crashed"
            for size in lost:
                waiting.remove(size)
                yield failed(size, cause or _death(process, log), status, platform.node())

    @contextlib.contextmanager
    def _started(self, job: Job, log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
        # In a session of its own, so that interrupting another cell does not reach it.
        process = self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
        with contextlib.suppress(BrokenPipeError), process:
            try:
                if self.cancelled:
                    process.kill()
                _send(process, pickle.dumps(job))
                yield process
            finally:
                process.kill()


def _send(process: subprocess.Popen[bytes], content: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(OSError):  # It has died, which reading from it will show.
        process.stdin.write(content)
        process.stdin.flush()


def _events_of(process: subprocess.Popen[bytes]) -> Iterator[dict[str, Any]]:
    for line in process.stdout or ():
        # A start-up file may have printed before the worker took over, and a crash cuts a line.
        if line.startswith(b'{"') and line.endswith(b"\n"):
            yield json.loads(line)


def _death(process: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    code = process.returncode
    if code == -9:
        return "Its process was killed, as happens when memory runs out."
    log.seek(max(log.seek(0, 2) - 1000, 0))
    last = log.read().decode(errors="replace").strip().splitlines()[-1:]
    how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return f"Its process died ({': '.join([str(how), *last])[:200]})."


def run_whole(job: Job) -> list[tuple[int, dict[str, Any]]]:
    """Run a job for an executor, and return every row at once as plain data."""
    try:
        rows = [event for event in JobRunner().events(job) if isinstance(event, Measured)]
    except OptionError as error:
        rows = [failed(size, str(error), host=platform.node()) for size in job.options.batch_sizes]
    return [(row.batch_size, storage.to_document(row.recording)) for row in rows]
