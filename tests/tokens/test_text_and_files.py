"""`show_tokens`, and what is saved of a generation."""

import html
import json
import re
import socket
import time

import pytest
from support.models import (
    dictated,
    ending_after,
    on_each_pass,
    prompts,
    tiny,
)
from support.recordings import MARKUP, assert_same

from llmprof_magic import LLMProfError, Profiler, load, span


@pytest.mark.model
def test_the_slow_token_has_the_strongest_colour_and_nothing_is_fetched(monkeypatch):
    profile = dictated(" one two three four five six", slow_token=3)
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: asked.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: asked.append(address))
    shown = profile.show_tokens()
    words = re.findall(r'title="token[^>]*rgba\([\d,]+,([\d.]+)\)[^>]*>([^<]*)', shown.html)
    assert max(words[1:])[1] == " four"
    assert repr(shown) == " one two three four five six"
    assert asked == []


@pytest.mark.model
def test_markup_and_letters_of_several_tokens_stay_text():
    text = f"{MARKUP} 🦜 größe"
    shown = dictated(text).show_tokens()
    assert shown.text == text
    assert set(re.findall(r"<(\w+)", shown.html)) == {"div", "span", "b"}
    assert text in html.unescape(re.sub(r"<[^>]*>", "", shown.html))


@pytest.mark.model
def test_no_prompt_is_saved_and_without_text_no_token_is(tmp_path):
    for keep_text in (True, False):
        profile = dictated(" parrot", keep_text=keep_text)
        saved = profile.save(tmp_path / "run.json").read_text()
        (request,) = json.loads(saved)["recording"]["calls"][0]["requests"]
        assert request["token_ids"] == ([1582, 10599] if keep_text else None)
        assert "secret" not in saved
    assert profile.summary["output_tokens"] == 2
    with pytest.raises(LLMProfError, match="--no-text"):
        profile.show_tokens()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny().save_pretrained(folder)
    with Profiler() as profiler:
        model = on_each_pass(type(tiny()).from_pretrained(folder), lambda _: time.sleep(0.02))
        with span(MARKUP):
            model.generate(**prompts(5, 3), max_new_tokens=6, **ending_after(2, 99))
        model(**prompts(4))
    return profiler.result


def test_a_tokenizer_that_is_not_here_must_be_given(mixed):
    class Numbers:
        def decode(self, ids, **_):
            return "".join(f"[{token}]" for token in ids)

    with pytest.raises(LLMProfError, match="Pass the tokenizer"):
        mixed.show_tokens()
    assert mixed.show_tokens(Numbers()).text.count("[") == 8
    assert mixed.show_tokens(Numbers(), limit=3).text.count("[") == 3
    with pytest.raises(LLMProfError, match="limit"):
        mixed.show_tokens(Numbers(), limit=0)


def test_requests_steps_and_phases_survive_saving(mixed, tmp_path):
    assert_same(load(mixed.save(tmp_path / "run.json")), mixed)


def test_the_chart_has_a_token_panel_whose_area_is_the_output(mixed):
    panels = {figure.name: figure for figure in mixed.plot().children}
    lines = panels["tokens"].select_one({"name": "lines"}).data
    t_s, rates = lines["t_s"][0], lines["value"][0]
    assert sum(rates) * (t_s[-1] - t_s[0]) / (len(t_s) - 1) == pytest.approx(8, rel=0.05)
    for name in ("tokens", "cpu", "ram"):
        shaded = panels[name].select_one({"name": "bands"}).data["name"]
        assert {"load", "prefill", "decode", "forward"} <= set(shaded)


def test_the_trace_has_requests_spans_and_counters(mixed, tmp_path):
    events = json.loads(mixed.save(tmp_path / "run.trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    requests = [event for event in slices if event["cat"] == "request"]
    lengths_s = sorted(event["dur"] / 1e6 for event in requests)
    assert lengths_s == pytest.approx(list(mixed.requests.latency_s), abs=1e-5)
    assert {"load", MARKUP, "prefill", "forward"} <= {event["name"] for event in slices}
    assert {"cpu_pct", "ram_bytes"} <= {event["name"] for event in events if event["ph"] == "C"}
    # A viewer drops a slice that overlaps another on its track without lying inside it.
    for a in slices:
        for b in slices:
            if (a["pid"], a["tid"]) == (b["pid"], b["tid"]):
                assert not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]
    with pytest.raises(LLMProfError, match="Perfetto"):
        load(tmp_path / "run.trace.json")
