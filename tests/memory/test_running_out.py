"""Which holders the card blames after running out of RAM, in a real kernel."""

import pytest
from support.kernel import Kernel

SET_UP = """%load_ext llmprof_magic
import functools, gc, llmprof_magic, numpy as np
def big(): return np.ones(2**23)
def too_big(): return np.ones(2**45)
def blamed():
    holders = llmprof_magic.history()[-1]._data.holders
    return sorted(each.names for each in holders if each.own_bytes > 2**25)"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.ok(SET_UP)
        yield kernel


@pytest.mark.parametrize("start", ["%%llmprof --quiet\n", ""], ids=["the magic", "automatic"])
def test_only_what_the_cell_did_not_use_is_blamed(kernel, start):
    kernel.ok(
        "stale, direct, indirect, cached, replaced = (big() for _ in range(5))\n"
        "tools = {'ask': functools.partial(lambda: indirect.shape)}\n"
        "lookup = functools.cache(lambda: cached.shape)\n"
        "llmprof_magic.release()\n%llmprof_auto on"
    )
    cell = "direct.shape\ntools['ask'](); lookup()\nnew = big()\nreplaced = too_big()\nreplaced"
    assert kernel.run(start + cell).status == "error"
    kernel.ok("%llmprof_auto off")
    assert kernel.value("blamed()") == ["replaced", "stale"]
    kernel.ok("del stale, direct, indirect, cached, replaced, new")


def test_garbage_and_an_earlier_traceback_are_blamed_too(kernel):
    kernel.run("def fail():\n    local = big()\n    np.ones(-1)\nfail()")
    frees = kernel.value("int(llmprof_magic.holders().table.frees_bytes.max()) >> 20")
    kernel.ok("gc.collect(); gc.disable(); cycle = [big()]; cycle.append(cycle); del cycle")
    kernel.run("%%llmprof --quiet\ntoo_big()")
    assert (frees, kernel.value("blamed()")) == (64, ["garbage", "the last traceback"])
    kernel.ok("gc.enable()")


@pytest.mark.parametrize("start", ["%%llmprof --quiet\n", ""], ids=["the magic", "automatic"])
def test_an_input_on_a_later_line_a_cache_and_an_output_count_as_used(kernel, start):
    kernel.ok(
        "grown = big()\nget, idle = functools.cache(big), functools.cache(big)\nget(); idle();"
    )
    kernel.ok("llmprof_magic.release()\n%llmprof_auto on")
    kernel.ok("big()")
    cell = "get(); Out[max(Out)]\ngrown = np.ones(\n    len(grown) * 2**22\n)"
    assert kernel.run(start + cell).status == "error"
    kernel.ok("%llmprof_auto off")
    assert kernel.value("blamed()") == ["idle"]
    kernel.ok("del grown, get, idle")


def test_what_a_cache_also_holds_is_not_the_tracebacks(kernel):
    kernel.ok("get = functools.cache(big)\ndef use(model):\n    own = big()\n    too_big()")
    kernel.run("%%llmprof --quiet\nuse(get())")
    assert kernel.value("llmprof_magic.history()[-1]._data.traceback_bytes >> 20") == 64
    kernel.ok("del get")


def test_nothing_is_to_be_deleted_for_an_allocation_larger_than_the_whole_memory(kernel):
    kernel.ok(
        "import psutil\nforgotten = np.ones(psutil.virtual_memory().total // 90, np.uint8)\n"
        "def ask():\n    own = big()\n    too_big()"
    )
    card = kernel.run("%%llmprof run\nask()").cards[0]["text/plain"]
    kernel.ok("del forgotten")
    assert kernel.value("[each.code for each in run.findings]")[0] == "near_memory_limit"
    order = ("cannot make it fit", "a smaller batch", "holds 64.0 MiB", "`forgotten`")
    places = [card.index(words) for words in order]
    assert places == sorted(places)
    assert card.splitlines()[-1] == "import llmprof_magic; llmprof_magic.release()"
