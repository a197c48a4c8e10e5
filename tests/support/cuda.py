"""A stand-in for the few calls of `torch.cuda` that the profiler makes."""

import sys
from types import SimpleNamespace


class FakeCuda:
    """Like the real one it needs an index, and asking about an unused device would start it."""

    def __init__(self, monkeypatch, uuids, *, initialized=True):
        self._uuids = uuids
        self._initialized = initialized
        self.current = [0] * len(uuids)
        self.peak = [0] * len(uuids)
        self._reserved = [0] * len(uuids)
        self.synchronized = []
        monkeypatch.setitem(sys.modules, "torch.cuda", self)

    def allocate(self, index, size):
        self._initialized = True
        self.current[index] += size
        self.peak[index] = max(self.peak[index], self.current[index])
        self._reserved[index] = max(self._reserved[index], self.current[index])

    def is_initialized(self):
        return self._initialized

    def device_count(self):
        return len(self._uuids)

    def get_device_properties(self, index):
        self._initialized = True
        return SimpleNamespace(uuid=self._uuids[index].removeprefix("GPU-"))

    def memory_stats_as_nested_dict(self, index):
        reserved = self._reserved[index]
        return {
            "allocated_bytes": {"all": {"current": self.current[index], "peak": self.peak[index]}},
            "reserved_bytes": {"all": {"current": reserved, "peak": reserved}},
        }

    def reset_peak_memory_stats(self, index):
        self.peak[index] = self.current[index]

    def synchronize(self, index):
        self._initialized = True
        self.synchronized.append(index)
