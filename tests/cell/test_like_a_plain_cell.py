"""The same cells, plain and profiled, on two real kernels."""

import re

import pytest
from support.kernel import Kernel

CELLS = {
    "assignments": "a = 1\nb = a + 1\nc, d = b, [a]",
    "last expression": "x = 20\nx + 22",
    "semicolon": "x = 20\nx + 22;",
    "semicolon then comment": "x = 20\nx + 22; # hidden",
    "only the last expression": "1 + 1\n2 + 2",
    "expression inside a block": "if True:\n    5",
    "None": "None",
    "streams": "import sys\nprint('out')\nprint('err', file=sys.stderr)",
    "display": "display('shown')\n'value'",
    "await": "import asyncio\nawait asyncio.sleep(0.01, 'late')",
    "async with": "import asyncio\nasync with asyncio.Lock():\n    held = True\nheld",
    "error": "before = 1\n\n1 / 0\nafter = 2",
    "error after blank lines": "\n\nraise KeyError('k')",
    "error in a function": "def f(v):\n    return v.missing\n\nf(3)",
    "chained error": "try:\n    {}[1]\nexcept KeyError as e:\n    raise ValueError('v') from e",
    "syntax error": "fine = 1\ndef (:",
    "error found by the compiler": "early = 1\nreturn 3",
    "exit": "raise SystemExit(3)",
    "multi-line string": 'prompt = """one\n  two\n\nthree"""\nprompt',
    "braces and dollars": "name = 'n'\ntext = '{name} $name'\ntext",
    "unicode": "größe = '日本語 🙂'\ngröße",
    "indented cell": "    p = 1\n    p + 1",
    "prompts pasted in": ">>> q = 4\n>>> q * 2",
    "globals": "g = 1\ndef bump():\n    global g\n    g += 1\nbump()\n[g for _ in 'ab']",
    "class": "class K:\n    size = 3\nK.__module__, K.__qualname__",
    "source of a function": "def h():\n    return 7\nimport inspect\ninspect.getsource(h)",
    "future import": "from __future__ import annotations\ndef k(v: nil): ...\nk.__annotations__",
    "star import": "from math import *\nfloor(2.5)",
    "line magic and shell": "%env PLANTED=5\nwords = !echo $$PLANTED\nlist(words)",
    "automagic": "who_ls NoneType",
    "another cell magic": "%%capture caught\nprint('quiet')",
    "inner run_cell": "get_ipython().run_cell('inner = 1')\nget_ipython().run_cell('')\ninner",
    "previous value": "6 * 7",
    "underscore": "_",
    "comment only": "# nothing",
    "deletion": "gone = 1\ndel gone",
    "random numbers": "import random, numpy\nrandom.random(), float(numpy.random.rand())",
}
VARIABLES = """{k: repr(v) if isinstance(v, (int, str, list)) else type(v).__name__
    for k, v in globals().items()
    if k[0] != "_" and k not in ("In", "llmprof_result", "llmprof_magic")}"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    with (
        Kernel(tmp_path_factory.mktemp("a")) as plain,
        Kernel(tmp_path_factory.mktemp("b")) as ours,
    ):
        seed = "import random, numpy\nrandom.seed(1)\nnumpy.random.seed(1)"
        plain.ok(seed)
        ours.ok(f"{seed}\n%load_ext llmprof_magic")
        yield plain, ours


def seen(cell):
    # A traceback quotes the lines around the error, and the first of them differs by design.
    tracebacks = [re.sub(r"(?m)^ +1 (# plain|%%llmprof).*\n", "", t) for t in cell.tracebacks]
    # IPython 7 names a cell's file by a hash of its text.
    tracebacks = [re.sub(r"\S*ipykernel_\d+/\d+\.py", "cell", t) for t in tracebacks]
    displays = [data for data in cell.displays if data not in cell.cards]
    return cell.status, cell.values, cell.stream(), cell.stream("stderr"), displays, tracebacks


@pytest.mark.parametrize("name", CELLS)
def test_a_profiled_cell_has_the_same_outputs_and_variables(kernels, name):
    plain, ours = kernels
    body = CELLS[name]
    # A comment in place of the magic line keeps the line numbers equal.
    expected = plain.run(f"# plain\n{body}" if "error" in name or name == "exit" else body)
    actual = ours.run(f"%%llmprof\n{body}")

    assert seen(actual) == seen(expected)
    assert len(actual.cards) == (0 if name == "syntax error" else 1)
    assert ours.value(VARIABLES) == plain.value(VARIABLES)


def test_the_profiler_leaves_libraries_and_settings_alone(tmp_path):
    state = """(sorted({"torch", "transformers", "matplotlib.pyplot"} & set(sys.modules)),
        dict.copy(matplotlib.rcParams).__repr__(), len(logging.root.handlers))"""
    with Kernel(tmp_path) as kernel:
        kernel.ok("import logging, sys, matplotlib\nmatplotlib.rcParams['font.size'] = 31")
        before = kernel.value(state)
        kernel.ok("%load_ext llmprof_magic")
        assert kernel.ok("%%llmprof\nimport time\ntime.sleep(0.6)").cards
        assert kernel.value(state) == before
