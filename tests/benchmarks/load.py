"""How late a load's requests go out, the capacity found against a simulation, and our own scale."""

import asyncio
import functools
import gc
import os
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import openai
from support.queues import QUEUES, long_run_capacity, simulated_capacity, slot_server
from support.recordings import searched_curve, simulated_load

from llmprof_magic import Profiler, load_test, span, stream

SPANS = 100_000


def dispatch():
    with slot_server(10_000, 0.01, 0, 1) as url:
        idle = []

        async def ask():
            reader, writer = (
                idle.pop()
                if idle
                else await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
            )
            writer.write(b"POST / HTTP/1.1\r\nContent-Length: 0\r\n\r\n")
            await reader.readuntil(b"\r\n0\r\n\r\n")
            idle.append((reader, writer))

        row = load_test(ask, rates=500, duration=20, progress=False).table.iloc[0]
    print(
        f"At 500 requests/s: {row.requests_per_s:.0f}/s finished, and a dispatch delay of "
        f"{1000 * row.dispatch_delay_p99_s:.1f} ms at p99"
    )


def capacity(slots, service_s, longest_wait_s):
    with slot_server(slots, 0.4 * service_s, 0.15 * service_s, 5) as url:
        create = openai.AsyncOpenAI(base_url=url, api_key="none").chat.completions.create
        result = load_test(
            lambda text: create(model="m", messages=[{"content": text}], stream=True),
            prompts=map(str, range(10**5)),
            slo={"ttft_s": 0.4 * service_s + longest_wait_s},
            progress=False,
        )
    truth = simulated_capacity(slots, service_s, longest_wait_s)
    print(
        f"{slots} slots of {service_s} s, a wait of {longest_wait_s} s: {result.capacity}/s found "
        f"in {len(result.table)} loads, {truth:.1f} simulated ({result.capacity / truth - 1:+.0%})"
        f", range {np.round(result.capacity_range, 2)}"
    )


def coverage(duration_s, seeds=100):
    """How often the search's range holds the capacity of 100,000 requests, for each queue."""
    for name, (latencies_s, limit_s) in QUEUES.items():
        truth, found = long_run_capacity(latencies_s, limit_s, count=100_000), []
        for seed in range(seeds):
            generator = np.random.default_rng(seed)
            options = {"duration_s": duration_s, "limit_s": limit_s, "generator": generator}
            curve = searched_curve(functools.partial(simulated_load, latencies_s, **options))
            found += [(curve.capacity, *curve.capacity_range)] if curve.capacity else []
        capacities, lows, highs = np.array(found).T
        first, last = np.percentile(capacities / truth - 1, [5, 95])
        print(
            f"{name}, {duration_s} s: {((lows <= truth) & (truth <= highs)).sum()} of {len(found)} "
            f"ranges hold {truth:.1f}/s; median width {np.median(highs / lows):.2f}; the middle "
            f"90% of capacities are {first:+.0%} to {last:+.0%} off"
        )


def cost(work):
    """The CPU time that a profile adds to the work, with its figures; and the journal's bytes."""
    gc.collect()
    gc.freeze()  # Or a collection would go through the libraries, in the larger run only.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LLMPROF_CACHE"], start = folder, time.process_time()
        with Profiler() as profiler:
            asyncio.run(work())
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
        repr(profiler.result)
        profiled_s, start = time.process_time() - start, time.process_time()
    asyncio.run(work())
    return profiled_s - (time.process_time() - start), size


def at_once(count, each):
    async def work():
        await asyncio.gather(*(each() for _ in range(count)))

    return work


async def in_a_span():
    with span("one"):
        await asyncio.sleep(3)


def streaming(tokens, gap_s):
    async def source():
        for token in range(tokens):
            await asyncio.sleep(gap_s)
            yield token

    async def read():
        async for _ in stream(source()):
            pass

    return read


def scale():
    cost(at_once(10, streaming(1, 0)))
    for name, small, large in (
        ("concurrent spans", at_once(500, in_a_span), at_once(5000, in_a_span)),
        ("concurrent streams", *(at_once(count, streaming(5, 0.7)) for count in (500, 5000))),
        ("tokens in 500 open streams", *(at_once(500, streaming(n, 0.05)) for n in (100, 1000))),
    ):
        turns = [(cost(small), cost(large)) for _ in range(1 if "tokens" in name else 5)]
        (cpu_s, size), (more_cpu_s, more_size) = np.median(turns, axis=0)
        print(
            f"Ten times the {name}: {more_cpu_s / cpu_s:.1f} times the CPU time ({more_cpu_s:.2f} "
            f"s), {more_size / size:.1f} times the journal ({more_size / 1e6:.1f} MB)"
        )
    with Profiler() as profiler:
        for _ in range(SPANS):
            with span("empty"):
                pass
    summary = profiler.result.summary
    cells_us, ours_us = (1e6 * summary[key] / SPANS for key in ("cpu_s", "overhead_cpu_s"))
    print(f"An empty span costs {cells_us + ours_us:.0f} µs, of which {cells_us:.0f} are in cpu_s")


if __name__ == "__main__":
    dispatch()
    scale()
    coverage(10)
    capacity(4, 0.1, 0.2)
    capacity(2, 0.25, 0.5)
