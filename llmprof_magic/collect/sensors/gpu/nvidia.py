"""NVIDIA GPUs, through NVML: starting it, and choosing the devices to watch."""

import functools
import os
from collections.abc import Sequence

import pynvml

from llmprof_magic.collect.sensors.base import Unavailable
from llmprof_magic.collect.sensors.gpu.base import Driver
from llmprof_magic.collect.sensors.gpu.nvidia_device import NvidiaDevice, Query
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.data.recording import Measurements
from llmprof_magic.data.units import listed
from llmprof_magic.errors import OptionError

# By NVML's error code, the reason and the remedy.
_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "no NVIDIA library (NVML) on this machine",
        "If it has an NVIDIA GPU, install the driver; start a container with --gpus all.",
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "the NVIDIA driver is not loaded",
        "Check nvidia-smi. On a hosted notebook, choose a GPU runtime.",
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA driver and its library have different versions",
        "This follows a driver upgrade: reboot the machine.",
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "no permission to use the NVIDIA driver",
        "Ask for access to /dev/nvidia*.",
    ),
}


class NvidiaDriver(Driver):
    devices: list[NvidiaDevice]
    _was_not_found = False

    def __init__(self, wanted: tuple[int, ...] | None) -> None:
        if self.is_known_absent():
            raise Unavailable(*_START_FAILURES[pynvml.NVML_ERROR_LIBRARY_NOT_FOUND])
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            NvidiaDriver._was_not_found = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
            unknown = (f"NVML did not start ({error})", "Check nvidia-smi.")
            raise Unavailable(*_START_FAILURES.get(error.value, unknown)) from None
        try:
            self._choose_devices(wanted)
            self._version = Query(pynvml.nvmlSystemGetDriverVersion).read_with_retry()
        except BaseException:
            self.close()
            raise

    @staticmethod
    def is_known_absent() -> bool:
        return NvidiaDriver._was_not_found and pynvml.nvmlLib is None

    def _choose_devices(self, wanted: tuple[int, ...] | None) -> None:
        found, self._unreachable = [], []
        for index in range(Query(pynvml.nvmlDeviceGetCount).read_with_retry() or 0):
            query = Query(functools.partial(pynvml.nvmlDeviceGetHandleByIndex, index))
            if (handle := query.read_with_retry()) is None:
                self._unreachable.append(str(index))
            else:
                found.append(NvidiaDevice(index, handle))
        if not found:
            raise Unavailable("the NVIDIA driver offers no GPU", "Check nvidia-smi.")
        if absent := set(wanted or ()) - {device.index for device in found}:
            indexes = listed([str(device.index) for device in found])
            raise OptionError(f"There is no GPU {min(absent)}: this machine has GPU {indexes}.")
        if wanted:
            self.devices, self._certain = [each for each in found if each.index in wanted], True
        else:
            self.devices, self._certain = _visible(found)
        if not self.devices:
            raise Unavailable(
                "CUDA_VISIBLE_DEVICES hides every GPU", "Unset it, or choose a card with --gpu."
            )
        for device in self.devices:
            if not device.is_slice:
                device.use_slice()

    def confirmed_devices(self) -> list[NvidiaDevice]:
        return self.devices if self._certain else _seen_by_cuda(self.devices) or self.devices

    def describe(self, devices: Sequence[NvidiaDevice], *, ended: bool) -> Measurements:
        data = Measurements(environment={"nvidia_driver": self._version})
        if not ended:
            return data
        if not self._certain and not _seen_by_cuda(self.devices):
            data.note(
                "gpus_ambiguous",
                "All GPUs were watched: the cards differ, so the numbers in CUDA_VISIBLE_DEVICES "
                "may not be nvidia-smi's. Set `CUDA_DEVICE_ORDER=PCI_BUS_ID`, or use `--gpu`.",
            )
        if self._unreachable:
            message = f"The driver gives no access to GPU {listed(self._unreachable)}."
            data.note("gpu_unreachable", message)
        if failures := sum(q.failures for d in devices for q in d.queries.values() if q.worked):
            data.note("gpu_gaps", f"{failures} GPU readings failed; they show as gaps.")
        if any(device.is_slice for device in devices):
            message = "Under MIG, VRAM is the slice's; power and energy are the whole card's."
            data.note("mig", message)
        return data

    def close(self) -> None:
        pynvml.nvmlShutdown()


def _seen_by_cuda(devices: list[NvidiaDevice]) -> list[NvidiaDevice]:
    """Return the devices that a running CUDA names by UUID; none before it runs."""
    return [device for device in devices if torch_cuda.device_with(device.uuid)]


def _visible(devices: list[NvidiaDevice]) -> tuple[list[NvidiaDevice], bool]:
    """Return the devices to watch, and whether they are certain to be just the visible ones.

    NVML itself ignores CUDA_VISIBLE_DEVICES.
    """
    if confirmed := _seen_by_cuda(devices):
        return confirmed, True
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return devices, True
    chosen, by_number = set(), False
    for entry in (part.strip() for part in setting.split(",")):
        device = _named(entry, devices)
        if device is None:  # CUDA stops at the first entry that it cannot use.
            break
        chosen.add(device)
        by_number |= entry.isdecimal()
    # CUDA counts fastest first and NVML by bus, so with unlike cards a number is ambiguous.
    unlike = len({device.name for device in devices}) > 1
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if by_number and unlike and not by_bus and len(chosen) < len(devices):
        return devices, False
    return [device for device in devices if device in chosen], True


def _named(entry: str, devices: list[NvidiaDevice]) -> NvidiaDevice | None:
    matches = []
    if entry.isdecimal():
        matches = devices[int(entry) : int(entry) + 1]
    elif entry.startswith("GPU-"):
        matches = [device for device in devices if device.uuid.startswith(entry)]
    elif entry.startswith("MIG-"):
        handle = Query(lambda: pynvml.nvmlDeviceGetHandleByUUID(entry)).read_with_retry()
        if handle is not None:
            board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
            index = pynvml.nvmlDeviceGetIndex(board)
            matches = [device for device in devices if device.index == index]
            for device in matches:
                if not device.is_slice:
                    device.use_slice(handle)
    return matches[0] if len(matches) == 1 else None
