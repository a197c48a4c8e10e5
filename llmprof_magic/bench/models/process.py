"""Running a job in fresh processes, and surviving their deaths."""

import contextlib
import json
import os
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple, cast

import msgspec
import psutil

from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.quality import Reference
from llmprof_magic.data import storage
from llmprof_magic.data.comparison import ComparisonData, Quality, Row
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
    row: Row


class Scored(NamedTuple):
    quality: Quality
    reference: Reference | None = None
    gain_of_compiling: float | None = None


def failed(size: int, cause: str, status: Status = "error", host: str | None = None) -> Measured:
    recording = Recording("", "", status, 0.0, cause, runs=[], environment={"host": host})
    return Measured(size, Row("", recording))


class JobRunner:
    """Starts and watches the worker processes. `cancel` may be called from any thread."""

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        if process := self._process:
            _kill(process)

    def events(self, job: Job) -> Iterator[Update | Measured | Scored]:
        """Yield updates, a row for each batch size, and the quality if the job asks for it.

        A missing device is an `OptionError`.
        """
        waiting, measured = sorted(job.batch_sizes), False
        while not self.cancelled and (waiting or (job.scored and measured)):
            for event in self._one_process(replace(job, batch_sizes=tuple(waiting))):
                if isinstance(event, Measured):
                    waiting.remove(event.batch_size)
                    measured |= event.row.recording.status == "ok"
                elif isinstance(event, Scored):
                    job = replace(job, scored=False)
                yield event

    def _one_process(self, job: Job) -> Iterator[Update | Measured | Scored]:
        waiting, loaded, cause = sorted(job.batch_sizes), False, None
        with tempfile.TemporaryFile() as log:
            with self._started(job, log) as process:
                for event in _events_of(process):
                    if "update" in event:
                        loaded = True
                        yield Update(*event["update"])
                    elif "row" in event:
                        waiting.remove(event["size"])
                        yield Measured(event["size"], _row_in(event["row"]))
                        if not (waiting or job.scored):
                            return
                        _send(process, b".")
                    elif "scored" in event:
                        yield msgspec.convert(event["scored"], Scored)
                        return
                    elif event["refusal"]:
                        raise OptionError(event["failure"])
                    else:
                        cause = event["failure"]
                        break
                else:
                    process.wait()
            if self.cancelled:
                return
            status: Status = "error" if cause else "crashed"
            # A crash while measuring loses that row alone. One while loading would only recur.
            for size in waiting[:1] if loaded and not cause else waiting:
                yield failed(size, cause or _death(process, log), status, platform.node())
            if not waiting:
                yield Scored(Quality(job.is_reference, failure=cause or _death(process, log)))

    @contextlib.contextmanager
    def _started(self, job: Job, log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
        # In a session of its own, so that interrupting another cell does not reach it.
        process = self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=self._environment,
            start_new_session=True,
        )
        with contextlib.suppress(BrokenPipeError), process:
            try:
                if self.cancelled:
                    process.kill()
                _send(process, pickle.dumps(job))
                yield process
            finally:
                _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a worker with its children: a compiler would go on, and slow the next row."""
    children = []
    if process.returncode is None:
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()


def _row_in(document: dict[str, Any]) -> Row:
    return cast(ComparisonData, storage.from_document(document)).rows[0]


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


def run_whole(job: Job) -> list[Measured | Scored]:
    """Run a job for an executor, and return all that it found at once."""
    try:
        events = JobRunner(_without_dasks_limits()).events(job)
        return [event for event in events if not isinstance(event, Update)]
    except OptionError as error:
        return [failed(size, str(error), host=platform.node()) for size in job.batch_sizes]


def _without_dasks_limits() -> dict[str, str]:
    """Return the environment less what Dask sets for its workers, such as one thread for torch."""
    dask = sys.modules.get("dask") if "distributed" in sys.modules else None
    added = dask.config.get("distributed.nanny.pre-spawn-environ", {}) if dask else {}
    return {name: value for name, value in os.environ.items() if str(added.get(name)) != value}
