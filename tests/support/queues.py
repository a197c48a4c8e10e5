"""A server with a known number of slots and a known service time, and a simulation of it."""

import asyncio
import contextlib
import heapq
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from support.scripted import chunk, usage

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def waits_s(arrivals_s, slots, service_s):
    """How long each request waits for a slot."""
    free_s, waits = [0.0] * slots, []
    for due_s in arrivals_s:
        start_s = max(free_s[0], due_s)
        heapq.heapreplace(free_s, start_s + service_s)
        waits.append(start_s - due_s)
    return np.array(waits)


def simulated_capacity(slots, service_s, longest_wait_s):
    """The highest Poisson rate at which 95% wait no longer, in the long run."""
    times = np.random.default_rng(1).exponential(size=30_000).cumsum()
    low, high = 0.0, slots / service_s
    for _ in range(10):
        rate = (low + high) / 2
        met = (waits_s(times / rate, slots, service_s) <= longest_wait_s).mean() >= 0.95
        low, high = (rate, high) if met else (low, rate)
    return low


@contextlib.contextmanager
def slot_server(slots, first_s, later_s, tokens):
    """Run it in a process of its own, and give its address."""
    command = [sys.executable, "-m", __name__, *map(str, (slots, first_s, later_s, tokens))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()


async def _serve(slots, first_s, later_s, tokens):
    free, loop = asyncio.Semaphore(slots), asyncio.get_running_loop()

    async def answer(reader, writer):
        def send(data):
            text = f"data: {data}\n\n".encode()
            writer.write(b"%x\r\n%b\r\n" % (len(text), text))

        with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
            while head := await reader.readuntil(b"\r\n\r\n"):
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                writer.write(_HEAD)
                async with free:
                    start = loop.time()
                    for number in range(tokens):
                        await asyncio.sleep(start + first_s + number * later_s - loop.time())
                        send(
                            json.dumps(chunk("a", finish="stop" if number == tokens - 1 else None))
                        )
                send(json.dumps(usage(5, tokens)))
                send("[DONE]")
                writer.write(b"0\r\n\r\n")

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.sleep(900)


if __name__ == "__main__":
    asyncio.run(_serve(*map(json.loads, sys.argv[1:])))
