"""Measuring what a device can do: bytes read and operations done in a second.

It runs only on request, and is the one place that imports torch into the user's own process.
"""

import functools
import importlib
import platform
from collections.abc import Callable
from typing import Any

import psutil

from llmprof_magic.collect.system import procfs
from llmprof_magic.collect.system.environment import cpu_name
from llmprof_magic.collect.system.limits import find_limits
from llmprof_magic.collect.system.processes import core_wait_s
from llmprof_magic.core.clock import Clock
from llmprof_magic.data.model_info import Calibration
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import GIB, MIB
from llmprof_magic.errors import LLMProfError, describe

_EACH_S = 0.5  # The time spent on each of the two measurements.
_ROW = 4096  # The width of the matrix that is read.
# The fastest of many trials is right even under some load. So a measurement counts as disturbed
# only if it spent more than this share of its time waiting for a core.
_MOST_WAITING_SHARE = 0.6
_MOST_WAITING_SHARE_IF_SUSPECT = 0.25  # After a run that other processes slowed.
_undisturbed: dict[tuple[str, str, int], Calibration] = {}


def calibrate_for(
    recording: Recording, device: str, dtype: str, *, suspect_load: bool = False
) -> tuple[Calibration, bool]:
    """Measure a run's device, and say whether other processes disturbed that.

    Raises `LLMProfError` if this is not the hardware that the run had.
    """
    then = recording.environment
    now = {"host": platform.node(), "cpu": cpu_name(), "cpu_limit_cores": find_limits().cpu_cores}
    if any(then.get(key) != value for key, value in now.items()):
        raise LLMProfError(
            "it ran on other hardware, and was saved without a calibration. Call explain() there, "
            "before save()"
        )
    try:
        torch = importlib.import_module("torch")
        if device.startswith("cuda"):
            name = torch.cuda.get_device_name(device)
            if name not in (then.get("gpus") or [name]):
                raise LLMProfError(f"it ran on another GPU than this {name}")
        setting = (device, dtype, then.get("torch_threads") or torch.get_num_threads())
        if setting in _undisturbed:
            return _undisturbed[setting], False
        start, waited_s = Clock.now(), core_wait_s()
        calibration = _calibrate(torch, *setting)
        share = (core_wait_s() - waited_s) / (Clock.now() - start or 1.0)
        if share > (_MOST_WAITING_SHARE_IF_SUSPECT if suspect_load else _MOST_WAITING_SHARE):
            return calibration, True
        return _undisturbed.setdefault(setting, calibration), False
    except LLMProfError:
        raise
    except Exception as error:
        raise LLMProfError(f"measuring the device failed ({describe(error)})") from None


def _calibrate(torch: Any, device: str, dtype: str, threads: int) -> Calibration:
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        with torch.inference_mode():
            fast_bytes = _fast_cache_bytes(torch, device)
            bytes_per_s = _bandwidth(torch, device, getattr(torch, dtype), fast_bytes or 0)
            flops_per_s = _arithmetic(torch, device, getattr(torch, dtype))
    finally:
        torch.set_num_threads(before)
        if device.startswith("cuda"):
            torch.cuda.empty_cache()
    return Calibration(device, dtype, bytes_per_s, flops_per_s, fast_bytes)


def _fast_cache_bytes(torch: Any, device: str) -> int | None:
    if device.startswith("cuda"):
        return getattr(torch.cuda.get_device_properties(device), "L2_cache_size", None)
    files = (f"sys/devices/system/cpu/cpu0/cache/index{level}/size" for level in range(5))
    sizes = [procfs.read_text(file).strip().removesuffix("K") for file in files]
    return max((int(size) * 1024 for size in sizes if size.isdecimal()), default=None)


def _fastest_s(torch: Any, device: str, work: Callable[[], object], budget_s: float) -> float:
    """Return the shortest time that `work` takes, since noise can only slow it down."""
    kind = device.partition(":")[0]
    wait = {"cuda": lambda: torch.cuda.synchronize(device), "mps": torch.mps.synchronize}.get(kind)
    calls = 4 if wait else 1  # With one call, the launch latency would dominate.
    best_s, end = float("inf"), Clock.now() + budget_s
    while (start := Clock.now()) < end or best_s == float("inf"):
        for _ in range(calls):
            work()
        if wait:
            wait()
        best_s = min(best_s, (Clock.now() - start) / calls)
    return best_s


def _bandwidth(torch: Any, device: str, dtype: Any, fast_bytes: int) -> float:
    on_cuda = device.startswith("cuda")
    free = torch.cuda.mem_get_info(device)[0] if on_cuda else _free_ram_bytes()
    size = min(max(8 * fast_bytes, 256 * MIB), GIB, free // 3)
    if size < 2 * max(fast_bytes, 16 * MIB):
        raise LLMProfError("too little memory is free to measure the bandwidth")
    # Constants, since random numbers would move the user's generator.
    floats = torch.full((size // (4 * _ROW), _ROW), 0.5, device=device)
    matrix = floats.view(dtype)
    rows = [
        torch.full((1, m.shape[1]), 0.5, dtype=m.dtype, device=device) for m in (floats, matrix)
    ]
    # A dtype that the processor must convert is limited by that, so float32 is tried too.
    reads = (floats.sum, lambda: rows[0] @ floats.T, lambda: rows[1] @ matrix.T)
    return float(floats.nbytes / min(_fastest_s(torch, device, r, _EACH_S / 2) for r in reads))


def _free_ram_bytes() -> int:
    limit, used = find_limits().ram_bytes, psutil.Process().memory_info().rss
    available: int = psutil.virtual_memory().available
    return min(available, limit - used) if limit else available


def _arithmetic(torch: Any, device: str, dtype: Any) -> float:
    """Return operations a second, from square matrices that grow until they can be timed."""
    best = 0.0
    for side in (128, 256, 512, 1024, 2048, 4096, 8192):
        square = torch.linspace(-1, 1, side * side, device=device).sin().view(side, side).to(dtype)
        product = functools.partial(torch.nn.functional.linear, square, square.clone())
        taken_s = _fastest_s(torch, device, product, 0.03)
        if last := taken_s > 0.01 or side == 8192:
            taken_s = min(taken_s, _fastest_s(torch, device, product, _EACH_S))
        best = max(best, 2 * side**3 / taken_s)
        if last:
            break
    return best
