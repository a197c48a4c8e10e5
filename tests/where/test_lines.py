"""Each statement's time, memory, energy and tokens."""

import ast
import ctypes
import mmap
import pickle
import sys
import time

import numpy as np
import pytest
from support.charts import until
from support.models import delayed, prompts, tiny
from support.programs import by_line, profile_of_code
from support.recordings import assert_same

from llmprof_magic import Profiler, load, stream
from llmprof_magic.collect.program.listing import listing_of
from llmprof_magic.collect.tracers.code import CodeTracer

MIB = 2**20


def holding(mib, seconds=0):
    block = mmap.mmap(-1, mib * MIB)
    block.write(bytes(1) * MIB)
    for offset in range(0, mib * MIB, 4096):
        block[offset] = 1
    time.sleep(seconds)
    return block


def test_a_sample_that_falls_in_a_marker_leaves_the_lines_exact(monkeypatch):
    """On a busy machine, the profiled thread may lose its core before it has posted a marker."""
    on_marker = CodeTracer._on_marker

    def after_a_whole_sample(tracer, line):
        for _ in range(2 if line == 2 else 0):  # The first may have begun before the marker.
            until(lambda latest=tracer._sampler._sampled_at: tracer._sampler._sampled_at > latest)
        on_marker(tracer, line)

    monkeypatch.setattr(CodeTracer, "_on_marker", after_a_whole_sample)
    assert by_line(profile_of_code("a = 1\nb = 2"), "exact") == {1: True, 2: True}


@pytest.mark.usefixtures("fake_clock")
def test_statements_are_exact_inside_blocks_and_a_header_leaves_out_its_body():
    class Slow:
        def __enter__(self):
            time.sleep(1)

        def __exit__(self, *_):
            time.sleep(2)

    profile = profile_of_code(
        """
        with Slow():
            time.sleep(4)
            if time.sleep(0.5):
                time.sleep(99)
            elif time.sleep(0.25) is None:
                time.sleep(
                    8)
        try:
            time.sleep(0.25); 1 / 0
            time.sleep(99)
        except ZeroDivisionError:
            time.sleep(1)
        finally:
            time.sleep(1)
        match 1:
            case 1:
                time.sleep(2)
        """,
        Slow=Slow,
    )
    expected = {1: 3, 2: 4, 3: 0.5, 5: 0.25, 6: 8, 8: 0, 9: 0.25, 12: 1, 14: 1, 15: 0, 17: 2}
    assert by_line(profile) == pytest.approx(expected)
    assert by_line(profile, "share_pct") == pytest.approx({k: 5 * v for k, v in expected.items()})
    assert profile.lines.exact.all()
    assert by_line(profile, "source")[6] == "time.sleep(8)"


@pytest.mark.timing
@pytest.mark.parametrize(
    "text",
    [
        "for _ in range(100):\n    time.sleep(0.015)\n    time.sleep(0.005)",
        "def work():\n    time.sleep(1.5)\n    time.sleep(0.5)\nwork()",
    ],
    ids=["loop", "function"],
)
def test_loops_and_functions_are_sampled(text):
    profile = profile_of_code(text)
    shares, exact = by_line(profile, "share_pct"), by_line(profile, "exact")
    assert (shares[2], shares[3]) == pytest.approx((75, 25), abs=12)
    assert sum(shares.values()) == pytest.approx(100)
    assert (exact[2], exact[3]) == (False, False)
    assert "≈" in repr(profile)


@pytest.mark.slow
@pytest.mark.timing
def test_pure_python_is_seen_though_it_holds_the_gil_for_less_than_a_switch_interval():
    def spin(seconds):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    usual_s = sys.getswitchinterval()
    text = "for _ in range(500):\n    spin(0.003)\n    time.sleep(0.001)"
    # It is 75%. With no free core for the sampler, some of that still goes to the sleep.
    assert by_line(profile_of_code(text, spin=spin), "share_pct")[2] > 35
    assert sys.getswitchinterval() == pytest.approx(usual_s)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has an exact peak.")
def test_an_increase_is_the_lines_own_peak_less_its_start():
    profile = profile_of_code(
        """
        kept = holding(60)
        holding(200).close()
        holding(100, 0.5).close()  # An earlier, higher peak hides this one from the counter.
        """,
        holding=holding,
    )
    found = {line: size / MIB for line, size in by_line(profile, "ram_increase_bytes").items()}
    assert [found[1], found[2], found[3]] == pytest.approx([60, 200, 100], abs=8)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has an exact peak.")
@pytest.mark.usefixtures("sampling_clock")
def test_in_a_loop_a_line_has_what_samples_saw_it_take_and_the_loops_line_has_the_rest():
    def fill():
        for _ in range(8):
            held.append(holding(5, 0.1))

    held = []
    text = "holding(200).close()\nfor _ in range(4):\n    fill()\n    time.sleep(0.5)"
    profile = profile_of_code(text, holding=holding, fill=fill)
    found = {
        n: np.nan_to_num(size) / MIB for n, size in by_line(profile, "ram_increase_bytes").items()
    }
    assert found[3] > 120
    assert found[2] + found[3] == pytest.approx(160, abs=22)
    assert found[4] < 6


def test_tokens_belong_to_their_line_exactly_even_in_a_loop():
    profile = profile_of_code(
        """
        model.generate(**batch, max_new_tokens=3)
        for _ in range(5):
            time.sleep(0.02)
            model.generate(**batch, max_new_tokens=2)
        for piece in stream("abcdefg"):
            time.sleep(0.01)
        """,
        model=tiny(),
        batch=prompts(4, 4),
        stream=stream,
    )
    tokens = by_line(profile, "output_tokens")
    assert {line: count for line, count in tokens.items() if count} == {1: 6, 4: 20, 5: 7}


@pytest.mark.slow
@pytest.mark.timing
def test_a_line_has_the_energy_and_cpu_time_of_its_own_stretch(sim):
    text = "time.sleep(1.2)\nend = now() + 0.3\nany(now() > end for _ in iter(int, 1))"
    profile = profile_of_code(text, now=time.thread_time)
    assert by_line(profile, "gpu_energy_j")[1] == pytest.approx(1.2 * 50, rel=0.15)
    cpu_s = by_line(profile, "cpu_s")
    assert (cpu_s[1], cpu_s[3]) == pytest.approx((0, 0.3), abs=0.06)


SECRETS = '''
"""SECRET docstring."""
key = "SECRET" 'SECRET'  # SECRET
text = f"{key!r:>{len('SECRET')}} SECRET é" + rb"SECRET".decode()
long = """
SECRET # SECRET
""" + str([  # SECRET
    1, "SECRET\\"",
])
def f(a="SECRET"):
    "SECRET"
'''


def test_no_string_or_comment_is_stored_and_no_text_stores_no_code(tmp_path):
    kept, bare = (profile_of_code(SECRETS, {"keep_text": keep}) for keep in (True, False))
    assert by_line(kept, "source")[4] == 'long = "…" + str([1, "…",])'
    assert bare.lines.source.isna().all()
    assert list(bare.lines.line) == list(kept.lines.line)
    for suffix in ("json", "html", "trace.json"):
        for profile, absent in ((kept, "SECRET"), (bare, "str([")):
            assert absent not in profile.save(tmp_path / f"a.{suffix}").read_text(encoding="utf-8")


def test_the_listing_of_a_real_module_has_its_statements_and_none_of_its_strings():
    with open(ast.__file__, encoding="utf-8") as file:  # noqa: PTH123
        text = file.readlines()
    listing = list(listing_of(text))
    assert {node.lineno for node in ast.parse("".join(text)).body} <= {e.line for e in listing}
    assert not [e for e in listing if set(e.text.replace('"…"', "")[:190]) & set("#'\"")]


@pytest.mark.usefixtures("fake_clock")
def test_time_outside_the_phases_is_named_by_its_line_and_all_is_saved(tmp_path):
    profile = profile_of_code(
        "time.sleep(2)\n(time.sleep(1), model.generate(**batch, max_new_tokens=2))",
        model=delayed(tiny(), 0.5, 0.5),
        batch=prompts(3),
    )
    lane = profile.plot().select_one({"name": "spans"}).select_one({"name": "bands"}).data
    bands = list(
        zip([name[:7] for name in lane["name"]], lane["start_s"], lane["end_s"], strict=True)
    )
    assert bands == [("1: time", 0, 2), ("2: (tim", 2, 3), ("prefill", 3, 3.5), ("decode", 3.5, 4)]
    assert_same(profile, load(profile.save(tmp_path / "run.json")))
    assert_same(profile, pickle.loads(pickle.dumps(profile)))


def test_a_with_block_has_no_lines_and_says_why():
    with Profiler() as profiler:
        pass
    assert profiler.result.lines.empty
    assert "no_lines" in profiler.result.note_codes


@pytest.mark.slow
@pytest.mark.timing
def test_two_lines_in_a_row_that_hold_the_gil_each_get_their_own_time():
    for _ in range(6):
        profile = profile_of_code(
            "time.sleep(0.05)\nhold(200_000)\nhold(400_000)", hold=ctypes.PyDLL(None).usleep
        )
        assert by_line(profile)[3] > 0.3
