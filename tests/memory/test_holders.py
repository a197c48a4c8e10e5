"""`holders`: what it finds, that `how` frees what it says, and that it is harmless."""

import gc
import os
import pickle
import sys
import textwrap
import weakref

import psutil
import pytest
import torch
from support.loads import MIB
from support.tools import TESTS

from llmprof_magic import OptionError, holders, load, reclaim
from llmprof_magic.collect.holders import roots

PRELUDE = """
import collections, functools, io, types, weakref
import numpy as np, pandas as pd, torch
from support.models import prompts, tiny
def big(mib=64): return torch.ones(mib * 2**20, dtype=torch.uint8)
"""
# For each: the code, the row's names, a part of its kind, and about how many MiB it frees.
CASES = {
    "a variable": ("x = big()", "x", "tensor", 64),
    "aliases": ("x = y = big()", "x, y", "tensor", 64),
    "an attribute": (
        "model = torch.nn.Linear(4096, 4096); pipe = types.SimpleNamespace(model=model)",
        "model, pipe.model",
        "model",
        64,
    ),
    "nested containers": ("x = {'a': [collections.deque([(big(),)])]}", "x", "dict", 64),
    "a closure": ("f = (lambda t: lambda: t)(big())", "f", "closure", 64),
    "a default argument": ("def f(t=big()): pass", "f", "closure", 64),
    "a generator": ("g = (0 for _ in [big()])", "g", "generator", 64),
    "a function's cache": ("f = functools.lru_cache(big); f(32); f(48)", "f", "cache", 80),
    "a method's cache": (
        "class A:\n @functools.cache\n def get(self): return big()\nA().get()",
        "A.get",
        "cache",
        64,
    ),
    "a class attribute": ("class A: table = big()", "A", "class", 64),
    "slots": ("class A: __slots__ = ('t',)\na = A(); a.t = big()", "a", "A", 64),
    "a cycle": ("x = [big()]; x.append(x)", "x", "list", 64),
    "a small view": ("head = big()[:3]", "head", "view of a larger tensor", 64),
    "an autograd graph": (
        "loss = torch.ones(2**24, requires_grad=True).exp().sum()",
        "loss",
        "autograd graph",
        128,
    ),
    "a gradient": (
        "w = torch.ones(2**24, requires_grad=True); (w * w).sum().backward()",
        "w",
        "tensor",
        128,
    ),
    "an optimizer": (
        "opt = torch.optim.Adam([torch.ones(2**23, requires_grad=True)])\n"
        "opt.param_groups[0]['params'][0].grad = torch.ones(2**23); opt.step()",
        "opt",
        "optimizer",
        128,
    ),
    "an array's view": ("a = np.ones(2**23)[:2]", "a", "view of a larger array", 64),
    "an array as a tensor": ("a = np.ones(2**23); t = torch.from_numpy(a)", "a, t", "array", 64),
    "a tensor as an array": ("a = big().numpy()", "a", "array", 64),
    "a data frame": ("df = pd.DataFrame(np.ones((2**20, 8)))", "df", "data frame", 64),
    "bytes": ("b = b'x' * 2**26", "b", "bytes", 64),
    "many small tensors": ("xs = [torch.ones(2**14) for _ in range(1500)]", "xs", "list", 94),
    "a sparse tensor": ("s = torch.ones(6 * 2**20).to_sparse()", "s", "tensor", 72),
    "a name that is no identifier": ("globals()['a b'] = big()", "a b", "tensor", 64),
}


@pytest.fixture(autouse=True)
def _the_tests_are_not_the_users_modules(monkeypatch):
    """Or the models that earlier tests have cached in them would be holders too."""
    folders = (*roots._library_folders(), f"{TESTS}{os.sep}")
    monkeypatch.setattr(roots, "_library_folders", lambda: folders)


def namespace_of(code):
    names = {"__name__": "__main__"}
    exec(PRELUDE + textwrap.dedent(code), names)
    return names


def rss():
    return psutil.Process().memory_info().rss


def row_of(names, holder):
    table = holders(names).table
    assert holder in list(table.holder), table
    return table.set_index("holder").loc[holder]


@pytest.mark.parametrize(("code", "holder", "kind", "mib"), CASES.values(), ids=CASES)
def test_a_holder_is_named_and_its_code_frees_what_it_says(code, holder, kind, mib):
    names = namespace_of(code)
    row = row_of(names, holder)
    assert kind in row.kind
    assert row.frees_bytes == pytest.approx(mib * MIB, rel=0.02)
    reclaim()
    before = rss()
    exec(row.how, names)
    assert before - rss() == pytest.approx(row.frees_bytes, rel=0.02)


def test_a_kv_cache_is_told_from_its_model():
    names = namespace_of("""
        model = tiny("llama", hidden_size=256)
        with torch.no_grad():
            cache = model(**prompts(*[400] * 4)).past_key_values
        """)
    row = row_of(names, "cache")
    assert row.kind == "KV cache"
    assert row.frees_bytes == pytest.approx(4 * 400 * 2 * 2 * 128 * 4, rel=0.02)


def test_a_row_frees_only_what_no_other_name_reaches():
    names = namespace_of("shared = big(48); both = [shared, big(40)]")
    assert row_of(names, "both")[["size_bytes", "frees_bytes"]].tolist() == pytest.approx(
        [88 * MIB, 40 * MIB], rel=0.01
    )
    assert row_of(names, "shared, both[0]").how.startswith("del shared, both;")


def test_what_something_else_also_holds_is_not_promised():
    names = namespace_of("x = big()")
    kept_here = names["x"]
    row = row_of(names, "x")
    assert (row.frees_bytes, row.size_bytes >= kept_here.nbytes) == (0, True)
    assert "also held" in row.kind


def test_garbage_that_refers_to_a_holder_does_not_keep_it():
    gc.disable()
    try:
        row = row_of(namespace_of("x = big(); cycle = [x]; cycle.append(cycle); del cycle"), "x")
    finally:
        gc.enable()
    assert row.frees_bytes == pytest.approx(64 * MIB, rel=0.02)


def test_memory_that_was_never_touched_is_not_promised():
    found = holders(namespace_of("x = np.zeros(2**25)"))
    row = found.table.set_index("holder").loc["x"]
    assert (row.size_bytes >= 256 * MIB, row.frees_bytes < 8 * MIB) == (True, True)
    assert "not_resident" in found.note_codes


def test_garbage_and_unnamed_tensors_are_told_apart_and_the_bar_adds_up():
    reclaim()
    before = holders({}).devices.set_index("device").loc["cpu"]
    gc.disable()
    try:
        names = namespace_of("x = big(40); c = [np.ones(6 * 2**20)]; c.append((c,)); del c")
        _unnamed = names["big"](56)
        resident, found = rss(), holders(names)
    finally:
        gc.enable()
    ram = found.devices.set_index("device").loc["cpu"]
    parts = ["named_bytes", "garbage_bytes", "unnamed_bytes"]
    assert list((ram[parts] - before[parts]) / MIB) == pytest.approx([40, 48, 56], abs=2)
    assert ram[[*parts, "context_bytes"]].sum() == pytest.approx(resident, rel=0.05)
    assert ram.drop(["name", "limit_bytes"]).sum() == ram.limit_bytes
    assert "garbage" in list(found.table.holder)


def test_the_users_own_modules_are_searched(tmp_path, monkeypatch):
    (tmp_path / "helpers.py").write_text("import numpy\nSEEN = {'a': numpy.ones(2**23)}")
    monkeypatch.syspath_prepend(tmp_path)
    names = namespace_of("import helpers")
    row = row_of(names, "helpers.SEEN")
    del sys.modules["helpers"]
    assert (row.how.split(";")[0], round(row.frees_bytes / MIB)) == ("helpers.SEEN.clear()", 64)


def test_none_of_the_users_code_runs():
    names = namespace_of("""
        ran = []
        def spy(*_, **__):
            ran.append(1)
            raise RuntimeError
        spies = dict.fromkeys(
            "__getattr__ __repr__ __len__ __iter__ __bool__ __eq__ __sizeof__ items".split(), spy
        )
        class Meta(type):
            pass
        Nosy = Meta("Nosy", (), spies | {"__class__": property(spy), "__dict__": property(spy)})
        nosy = Nosy(); nosy.t = inner = big(1)
        table = type("Table", (dict,), spies)(a=inner)
        array = np.ones(2**17).view(type("Array", (np.ndarray,), {"base": property(spy)}))
        class Loud(torch.Tensor):
            pass
        loud = big(1).as_subclass(Loud)
        Loud.__torch_function__ = classmethod(spy)
        Loud.untyped_storage = spy
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), spy):
            loss = torch.ones(2**18, requires_grad=True).exp().sum()
        dead = weakref.proxy(big(1))
        Meta.__getattribute__ = Meta.__eq__ = Meta.__hash__ = spy
        import gc; gc.disable()
        class Final:
            def __del__(self): ran.append("finalizer")
        cycle = Final(); cycle.own = cycle; del cycle
        """)
    try:
        table = holders(names)._data.holders
        assert names["ran"] == []
    finally:
        for method in ("__getattribute__", "__eq__", "__hash__"):
            delattr(names["Meta"], method)
        gc.enable()
    found = {name for each in table for name in each.variables}
    assert {"nosy", "table", "array", "loud", "loss"} <= found


def test_it_keeps_nothing_alive_and_stores_no_value(tmp_path):
    names = namespace_of("x = big(1); memo = {'my secret prompt': x, 'a': 'my secret answer'}")
    names["<img src=x>"] = names["big"](2)
    reference, found = weakref.ref(names["x"]), holders(names)
    del names["x"], names["memo"]
    assert reference() is None
    for suffix in (".json", ".html", ".csv", ".md", ".svg"):
        assert "my secret" not in found.save(tmp_path / f"found{suffix}").read_text()
    assert "<img src=x>" not in (tmp_path / "found.html").read_text()
    for again in (load(tmp_path / "found.json"), pickle.loads(pickle.dumps(found))):
        assert again.table.equals(found.table)


def test_a_huge_container_is_sampled_and_its_tensors_are_still_found():
    names = namespace_of("rows = [{'id': i} for i in range(300_000)]; rows[123_457] = big()")
    found = holders(names)
    row = found.table.set_index("holder").loc["rows"]
    assert any("rows was cut short" in note for note in found.notes)
    each = sys.getsizeof(names["rows"][0]) + 8 + 32 + 8
    assert row.frees_bytes == pytest.approx(64 * MIB + 300_000 * each, rel=0.05)


def test_a_sample_stands_for_nested_arrays_and_not_for_shared_text():
    names = namespace_of("""
        records = [{"vector": np.ones(256)} for _ in range(30_000)]
        texts = [f"{number:200}" for number in range(100_000)]
        ordered = sorted(texts)
        """)
    assert row_of(names, "records").size_bytes == pytest.approx(30_000 * 2400, rel=0.1)
    assert row_of(names, "texts").frees_bytes < MIB


def test_a_long_chain_is_followed():
    names = namespace_of("x = big()\nfor _ in range(5000): x = [x]")
    assert row_of(names, "x").frees_bytes >= 64 * MIB


def test_anything_but_a_mapping_is_refused():
    with pytest.raises(OptionError, match="variables by name"):
        holders(torch.ones(1))
