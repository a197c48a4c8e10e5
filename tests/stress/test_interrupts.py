"""Wherever an interrupt lands in the profiler, it reaches the user and leaves nothing behind."""

import sys

import pytest
from support.kernel import Kernel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It lists descriptors in /proc.")

SET_UP = """
%load_ext llmprof_magic
%xmode Minimal
import gc, time, torch, transformers
from llmprof_magic import Profiler, benchmark_each, span, stream, watch
from support.interrupts import burn, count_open_annotations, sweep
from support.models import prompts, tiny
model, batch, plain = tiny(num_hidden_layers=1), prompts(3, 2), torch.nn.Embedding(64, 8)
torch._dynamo.eval_frame, torch._dynamo.callback_handler
def letters():
    yield from "abc"
def decode():
    ids = batch["input_ids"]
    for _ in range(4):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
interrupted = set()
count_open_annotations()
gc.freeze()  # Collections and --deep would otherwise go through all of torch's objects each time.
"""
GENERATE = "model.generate(**batch, max_new_tokens=5)"
CELLS = {
    "lines": "%%llmprof --quiet\na = 1\nfor _ in range(2):\n    time.sleep(0.001)\na",
    "a card": "%%llmprof\npass",
    "an error": "%%llmprof --quiet\nraise MemoryError",
    "a second interrupt": "%%llmprof --quiet\nraise KeyboardInterrupt",
    "two profiles": "%%llmprof --quiet\n%%llmprof --quiet\npass",
    "the line magic": "%llmprof --quiet a = 1",
    "spans": "%%llmprof --quiet\nwith span('a'), span('b'): list(span('c')(letters)())",
    "generate": f"%%llmprof --quiet\n{GENERATE}",
    "a hand-written loop": "%%llmprof --quiet\ndecode()",
    "watch": "%%llmprof --quiet\nwith watch(plain): plain(batch['input_ids'])",
    "streams": "%%llmprof --quiet\nlist(stream(letters()))\ns = stream('ab'); next(s); s.close()",
    "--deep": f"%%llmprof --quiet --deep\n{GENERATE}\nmodel(**batch)",
    "repeats": "%%llmprof --quiet --repeat 2 --warmup 1\na = 1",
    "a sweep on threads": "%%llmprof --quiet --sweep n=1,2 --threads 2\na = n",
    "turns": "benchmark_each({'a': int, 'b': int}, repeat=2, progress=False);",
    "a load": "%%llmprof --quiet --rate 100 --duration 0.02 --warmup 1\nlist(stream('ab'))",
    "a with block": "with Profiler(): pass",
}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.ok(SET_UP)
        yield kernel


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("share", [0.025, pytest.param(1, marks=pytest.mark.slow)])
def test_an_interrupt_at_each_line_reaches_the_user_and_changes_nothing(swept, share, name):
    # Lines that earlier cells have covered are skipped, except where the run ends differently.
    known = "()" if name in ("a second interrupt", "two profiles") or share < 1 else "interrupted"
    # An interrupt can skip all of `__exit__`. The run then ends by itself, a moment later.
    patience_s = 5 if name == "a with block" else 0
    swept.ok(
        f"tried, faults = sweep(get_ipython(), {CELLS[name]!r}, {share}, {name!r}, "
        f"known={known}, patience_s={patience_s})\n"
        f"interrupted |= tried if {share} == 1 else set()"
    )
    assert swept.value("faults") == []
    assert swept.value("len(tried)") > 0
    assert share < 1 or swept.value("len(interrupted)") > 300
