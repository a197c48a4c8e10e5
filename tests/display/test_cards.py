"""What a card says, and how its picture draws users' text."""

import pickle
import re
import sys
import time
import types

import numpy as np
import pytest
from PIL import Image
from support.models import delayed, profiled, prompts, tiny
from support.recordings import noisy_profile
from support.tools import lacking

from llmprof_magic import OptionError, Profiler, benchmark, span, stream
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.model_info import Calibration
from llmprof_magic.render.backends import fonts


@pytest.mark.usefixtures("fake_clock")
def test_spans_of_one_name_share_a_row_and_only_the_longest_are_listed():
    with Profiler() as profiler:
        for _ in range(3):
            with span("search"):
                time.sleep(2)
        for number in range(10):
            with span(f"step {number}"):
                time.sleep(number / 10)
    card = repr(profiler.result)
    assert re.search(r"search \(3 times\) +6\.00 s +[\d.,]+ [MG]iB", card)
    assert re.findall(r"step (\d) +(\d+) ms", card) == [(f"{n}", f"{n}00") for n in range(3, 10)]
    assert "The 8 longest of 11 spans" in card


def test_all_that_is_missing_takes_one_line():
    with Profiler(gpus=[]) as profiler:
        pass
    (line,) = [line for line in repr(profiler.result).splitlines() if "No " in line]
    assert re.search("No VRAM, GPU power or GPU utilisation: .* No tokens: ", line)


def test_an_engine_without_hooks_is_named_until_its_tokens_are_passed_through_stream(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", types.ModuleType("mlx_lm"))
    with Profiler() as blind:
        list("abc")
    with Profiler() as seen:
        list(stream("abc"))
    assert re.search(r"has no hooks for mlx_lm.*llmprof_magic\.stream", repr(blind.result))
    assert "engine_unseen" not in seen.result.note_codes


@pytest.mark.slow
@pytest.mark.parametrize("pair", [("日", "本"), ("🚀", "🐢")], ids=["Japanese", "emoji"])
@pytest.mark.parametrize("suffix", ["png", "svg"])
def test_letters_of_other_fonts_are_drawn_and_not_boxes(pair, suffix, tmp_path, caplog):
    if fonts._find(pair[0]) is None:
        lacking(f"This test needs a font that has {pair[0]}.")
    paths = [noisy_profile(label=f"a{x}b").save(tmp_path / f"{ord(x)}.{suffix}") for x in pair]
    if suffix == "png":  # Boxes would be the same for both, in the title and in the band.
        first, second = (np.asarray(Image.open(path)) for path in paths)
        rows = np.flatnonzero((first != second).any(axis=(1, 2)))
        assert rows.min() < 50
        assert rows.max() > 150
    else:
        assert "LastResort" not in paths[0].read_text(encoding="utf-8")
    assert caplog.records == []


@pytest.mark.slow
def test_a_forecast_reads_as_sizes_and_is_still_a_mapping(kernel):
    kernel.ok(
        "from support.models import profiled, prompts, tiny\n"
        "run = profiled(tiny().generate, **prompts(4), max_new_tokens=3)[0]"
    )
    (shown,) = kernel.ok("run.forecast(2, 60, 5)").of("execute_result")
    # 2 rows of 64 tokens, at 512 bytes each.
    for form in ("text/plain", "text/html"):
        assert re.search(r"It should fit.*KV cache.*64\.0 KiB", shown["data"][form], re.S)
    assert kernel.value("run.forecast(2, 60, 5)")["kv_cache_bytes"] == 65536


@pytest.mark.usefixtures("fake_clock", "workers_in_this_process")
def test_a_replay_and_a_roofline_say_what_their_figures_cover():
    model = delayed(tiny(), 0.1, 0.1)
    profile = benchmark(lambda: model.generate(**prompts(4, 4), max_new_tokens=3), repeat=3)
    assert "one of 2 requests in a batch" in profile.replay(request=1).html()
    recording_of(profile).calibration = Calibration("cpu", "float32", 1e9, 1e9, None)
    assert "sum over 3 calls" in repr(profile.explain())
    assert type(pickle.loads(pickle.dumps(profile.forecast(1, 2, 3)))) is dict


@pytest.mark.parametrize("wrong", [1, "gpt2", {"gpt2": 1}])
def test_what_is_no_tokenizer_is_refused_by_name(wrong):
    profile, _ = profiled(tiny().generate, **prompts(4), max_new_tokens=3)
    with pytest.raises(OptionError, match=r"must be a tokenizer.*pass `request=1`"):
        profile.replay(wrong)
    with pytest.raises(OptionError, match="must be a tokenizer"):
        profile.show_tokens(wrong)


def test_a_value_that_the_profile_replaces_is_named_and_kept(kernel):
    warning = kernel.ok("%%llmprof out --quiet\nout = [1, 2]").stream("stderr")
    assert re.search("`out`, a list.*`llmprof_replaced`", warning)
    assert kernel.value("out.status, llmprof_replaced") == ("ok", [1, 2])
    assert kernel.ok("%%llmprof out --quiet\npass").stream("stderr") == ""
