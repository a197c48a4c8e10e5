"""Reading the sizes in the error of an allocation that failed. Its text is not kept."""

import os
import re
import sys
import traceback
from typing import Literal

from llmprof_magic.data.recording import FailedAllocation

# NumPy keeps the point of a whole number, as in "256. MiB".
_SIZE = r"(?<![\d.])(\d{1,30}(?:\.\d*)?) (bytes|[KMGTPE])(?:i?B)?"
_UNITS = ("bytes", *"KMGTPE")
# By library and function. The second is what `Module.to` and `Module.cuda` call.
_LOADING = {("transformers", "from_pretrained"), ("torch", "_apply")}
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def failed_allocation(error: BaseException) -> FailedAllocation:
    text = str(error)[:5000]

    def size(*wordings: str) -> int | None:
        found = next(filter(None, (re.search(each.format(_SIZE), text) for each in wordings)), None)
        return round(float(found[1]) * 1024 ** _UNITS.index(found[2])) if found else None

    memory: Literal["RAM", "VRAM"] | None = None
    if re.search(r"\b(CUDA|HIP|Allocation on device)\b", text):
        memory = "VRAM"
    elif isinstance(error, MemoryError | OSError) or re.search("CPUAllocator|MPS|mmap", text):
        memory = "RAM"
    card = re.search(r"(?:GPU|on device) (\d{1,3})\b", text)
    # Where there are two wordings, the second is that of the cudaMallocAsync back end.
    return FailedAllocation(
        memory,
        asked_bytes=size("to allocate {}", "Requested(?: size)? *: {}"),
        free_bytes=size("{} is free", r"Free \(according to CUDA\): {}"),
        cached_bytes=size("{} is reserved by PyTorch but unallocated"),
        device=f"cuda:{card[1]}" if card and memory == "VRAM" else None,
        capacity_bytes=size("total capaci?ty of {}", "Device limit *: {}"),
        allowed_bytes=size("{} allowed", r"memory fraction\)\s*: {}"),
        while_loading=_was_loading(error),
        can_expand_segments=_can_expand_segments(),
    )


def _was_loading(error: BaseException) -> bool:
    return any(
        (str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name) in _LOADING
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _can_expand_segments() -> bool:
    settings = ",".join(os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS)
    return sys.platform != "win32" and "expandable_segments:True" not in settings.replace(" ", "")
