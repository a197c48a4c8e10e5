"""Traces in the form that torch.profiler writes, with planted times in microseconds."""

import itertools
import json

_correlations = itertools.count(1)


def event(category, name, start, duration, thread=1, process=100, **args):
    place = {"pid": process, "tid": thread, "ts": 1e12 + start, "dur": duration}
    return {"ph": "X", "cat": category, "name": name, **place, "args": args}


def on_gpu(name, launched, start, duration, category="kernel", stream=7, thread=1):
    """Some work, and its launch unless that is None."""
    number = next(_correlations)
    work = event(category, name, start, duration, stream, 0, correlation=number)
    if launched is None:
        return [work]
    return [
        event("cuda_runtime", "cudaLaunchKernel", launched, 1, thread, correlation=number),
        work,
    ]


def encoded(events):
    names = {"ph": "M", "name": "process_name", "pid": 0, "tid": 0, "args": {"name": "python"}}
    devices = [{"id": 0, "name": "Made-up GPU"}, {"id": 1, "name": "Unused GPU"}]
    return json.dumps({"deviceProperties": devices, "traceEvents": [names, *events]}).encode()
