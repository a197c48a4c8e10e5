"""Running torch.profiler quietly, and only where the user's own is not running."""

import gc
import io
import os
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from llmprof_magic.collect.kineto.events import Events
from llmprof_magic.core import undo
from llmprof_magic.core.interrupts import call_deferring
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.core.threads import Flag, uninterrupted
from llmprof_magic.core.undo import Changes

_LONGEST_WAIT_S = 30.0  # How long the user's profiler waits for ours to stop on another thread.
_WARM_UP_KERNELS = 16
_IGNORED: Any = ("ignore", None, Warning, re.compile(r"torch\.(profiler|autograd)\b"), 0)
# A line of Kineto's log, or a warning from torch's C++ profiler.
_PROFILER_LOG = re.compile(
    rb"(?:[A-Z]+:\d{4}-[\d :-]+ \w+\.(?:cpp|h)|\[W[\d :.]* \w*(?:kineto|collection)\w*\.cpp)"
    rb":\d+\].*\n"
)


def is_in_use() -> bool:
    """Return whether any torch.profiler is recording or warming up. Ours would erase it."""
    torch = sys.modules["torch"]
    kind = torch.autograd.profiler.profile
    return bool(torch.autograd._profiler_enabled()) or any(
        _is_recording(each) for each in gc.get_referrers(kind) if type(each) is kind
    )


class TorchProfiler:
    """A profiler that runs until `patches` are undone. `on_conflict` stops it for the user's."""

    def __init__(self, device: Any, on_conflict: Callable[[], None], patches: Patches) -> None:
        torch, thread = sys.modules["torch"], threading.get_ident()
        kinds = torch.profiler.ProfilerActivity
        on_gpu = device.type == "cuda"
        # torch's profiler waits for the current device, and would make a context on it.
        self._on_its_device = torch.cuda.device(device if on_gpu else -1)
        activities = [kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU]
        self._profile = torch.profiler.profile(activities=activities)
        self._pid = os.getpid()
        hasattr(torch, "_inductor")  # Starting imports this, which takes long enough to interrupt.
        self._stopped = Flag()
        patches.push(self._stop)
        _call_quietly(self._profile.start, self._on_its_device)
        if on_gpu:  # A trace may lose its first kernels, so make sure those are not the model's.
            for _ in range(_WARM_UP_KERNELS):
                torch.zeros(1, device=device)

        def after_ours(original: Function) -> Function:
            def prepare(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() == thread:
                    on_conflict()
                # Only the thread that started ours can stop it.
                self._stopped.wait(_LONGEST_WAIT_S)
                return original(*args, **kwargs)

            return prepare

        patches.wrap(torch.autograd.profiler.profile, "_prepare_trace", after_ours)

    def _stop(self) -> None:
        try:
            if os.getpid() == self._pid and _is_recording(self._profile.profiler):
                _call_quietly(self._profile.stop, self._on_its_device)
        finally:
            self._stopped.set()

    def events(self) -> Events:
        """Read what it recorded. Its JSON export is much faster than its Python objects."""

        def export() -> Events:
            with tempfile.TemporaryDirectory(prefix="llmprof-") as folder:
                path = Path(folder, "trace.json")
                self._profile.export_chrome_trace(str(path))
                return Events(path.read_bytes())

        return uninterrupted(export)


def _is_recording(profile: Any) -> bool:
    return bool(profile and profile.entered and vars(profile).get("kineto_results", 0) is None)


def _call_quietly(function: Callable[[], object], on_device: Any) -> None:
    """Call torch's profiler, and hide its warnings and the log that its C++ writes to stderr.

    Whatever else reaches that descriptor meanwhile, as from another thread, is passed on.
    """

    def call() -> None:
        changes = Changes(thread_bound=True)
        changes.expired = True  # So that the next unwinding undoes them, if this does not.
        filters: Any = warnings.filters
        opened: list[IO[bytes]] = []
        changes.push(lambda: _restore_stderr(opened))
        changes.push(lambda: undo.discard(filters, _IGNORED))
        try:
            filters.insert(0, _IGNORED)
            opened.append(io.FileIO(os.dup(2), "w"))
            opened.append(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            os.dup2(opened[1].fileno(), 2)
            with on_device:
                function()
        finally:
            changes.undo()

    call_deferring(call)


def _restore_stderr(opened: list[IO[bytes]]) -> None:
    if opened[1:] and not opened[1].closed:
        stderr, captured = opened
        os.dup2(stderr.fileno(), 2)
        captured.seek(0)
        stderr.write(_PROFILER_LOG.sub(b"", captured.read()))
        captured.close()
    for file in opened:
        file.close()
