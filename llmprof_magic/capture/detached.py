"""A sampler for sensors that can be slow, or hang."""

from __future__ import annotations

import threading

from llmprof_magic.capture.sampler import Sampler, left_behind
from llmprof_magic.capture.ticker import start_thread
from llmprof_magic.errors import OptionError
from llmprof_magic.recording.model import Missing

# NVML may need seconds to start where the GPUs are asleep. After this, the cell goes ahead of it.
OPEN_TIMEOUT_S = 2.0


class DetachedSampler(Sampler):
    """Does everything on its own thread, so that a slow or hung sensor cannot hold the cell."""

    def open(self) -> None:
        self._opened = threading.Event()
        self._refusal: OptionError | None = None
        if self._name in left_behind and left_behind[self._name].is_alive():
            self._give_up("has not answered since an earlier run")
        else:
            self._thread = start_thread(self._name, self._run)

    def wait_until_open(self) -> None:
        if not self._abandoned and not self._opened.wait(OPEN_TIMEOUT_S):
            self._recording.note(f"The {self._sensors[0].title} sensor was slow to start.")
        if self._refusal:
            raise OptionError(str(self._refusal))

    def prime(self) -> None:
        """Its first readings were taken as it opened."""

    def begin(self, origin: float) -> None:
        self._origin = origin
        self._begun.set()

    def finish(self) -> None:
        if not self._abandoned:
            self._join()

    def _tick(self) -> float:
        batch = self._read(self._open)
        if not self._context.ending.is_set():
            self._store(batch)
        return max(self._interval_s, min(sensor.idle_interval_s for sensor in self._open))

    def _is_late(self, t_s: float) -> bool:
        return False

    def _run(self) -> None:
        try:
            self._open_sensors()
            self._first = self._read(self._open)
            self._each(lambda sensor: sensor.describe(self._recording))
            self._opened.set()
            if self._open and not self._abandoned:
                self._begun.wait()
                self._store(self._first)
                self._sample()
                self._store(self._read(self._open))
                self._each(lambda sensor: sensor.describe(self._recording))
        except OptionError as error:
            self._refusal = error
            if self._begun.is_set():  # Too late to refuse the cell.
                self._mark_missing(self._sensors[0], Missing(str(error).rstrip(".")))
        finally:
            self._close_sensors()
            self._opened.set()
