"""`check()`, costs, tags, and the figures that other programs take."""

import json
import re
import subprocess
import sys
import time

import pytest
from support.loads import GIB
from support.models import DISTILGPT2, delayed, pretrained, prompts, tiny
from support.recordings import MARKUP, generating_profile, steady, timed_profile
from support.tools import ROOT, clean_environment

from llmprof_magic import (
    LLMProfError,
    OptionError,
    Profiler,
    RegressionError,
    benchmark,
    compare,
    load,
    stream,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BEFORE = generating_profile(steady(100), label="before", process="one")


def against_before(rates, process="two", **options):
    return compare(BEFORE, generating_profile(rates, label="after", process=process, **options))


@pytest.mark.parametrize("rate", [97, 100, 300])
def test_what_is_within_the_tolerance_or_better_passes_in_silence(rate):
    assert against_before(steady(rate)).check() is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rates": steady(50)}, "output_tokens_per_s is 50% worse"),
        ({"rates": steady(90), "process": "one"}, "output_tokens_per_s is 10% worse"),
        ({"rates": [30]}, "output_tokens_per_s is 70% worse.*too few"),
        ({"rates": steady(100), "idle_s": 0.2}, "run_wall_s is 200% worse"),
        ({"rates": steady(100), "ram": 2 * GIB}, "ram_peak_bytes is 100% worse"),
        ({"rates": steady(50), "cpu": "other"}, "50% worse"),
    ],
)
def test_a_regression_is_raised_with_its_figure(change, cause):
    with pytest.raises(RegressionError, match=f"after: .*{cause}") as caught:
        against_before(**change).check()
    assert isinstance(caught.value, AssertionError)
    assert isinstance(caught.value, LLMProfError)


def test_the_tolerance_and_the_metrics_can_be_chosen():
    comparison = against_before(steady(80), "one", ram=2 * GIB)
    assert comparison.check(30, metrics=["ttft_s", "run_wall_s"]) is None
    with pytest.raises(RegressionError, match="ram_peak_bytes"):
        comparison.check(30)
    for wrong in ({"tolerance_pct": -1}, {"metrics": "speed"}, {"metrics": []}):
        with pytest.raises(OptionError):
            comparison.check(**wrong)


def test_it_warns_where_it_cannot_tell():
    machines = [timed_profile(steady(1), gpus=[name]) for name in "AB"]
    for comparison, doubt in (
        (compare(*machines), "differ in hardware"),
        (against_before([100]), "too few"),
        (against_before([40, 200, 60, 90]), "too noisy"),
        (against_before(steady(90)), "two processes may differ"),
    ):
        with pytest.warns(UserWarning, match=doubt):
            comparison.check()


@pytest.mark.example
@pytest.mark.model
def test_the_documented_test_keeps_a_baseline_and_fails_once_the_code_is_slow(tmp_path):
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    (source,) = re.findall(r"```python\n(# test_speed.py\n.*?)```", page, re.S)
    pretrained(DISTILGPT2)

    def pytest_on(text):
        (tmp_path / "test_speed.py").write_text(text)
        environment = clean_environment(tmp_path) | {"HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "pytest", "-q"]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    def slowed(seconds):
        return source.replace("lambda: ", f"lambda: __import__('time').sleep({seconds}) or ")

    assert "1 skipped" in pytest_on(slowed(0.5)).stdout
    assert "1 passed" in pytest_on(source).stdout
    assert re.search("RegressionError.*run_wall_s", pytest_on(slowed(3)).stdout)


def test_cost_is_the_price_of_the_time_in_which_requests_ran(fake_clock):
    model = delayed(tiny(), 0.02, 0.02)
    with Profiler(price_per_hour=3.6) as profiler:
        time.sleep(100)
        model.generate(**prompts(3), max_new_tokens=50)
    # A second costs 0.001, and gives 50 tokens.
    assert profiler.result.summary["cost_per_million_tokens"] == pytest.approx(20)
    assert BEFORE.summary["cost_per_million_tokens"] is None


def test_chunks_have_no_cost_and_a_note_says_so():
    with Profiler(price_per_hour=1) as profiler:
        list(stream(["some", "words"]))
    assert profiler.result.summary["cost_per_million_tokens"] is None
    assert "no_cost_per_million_tokens" in profiler.result.note_codes


def test_tags_are_saved_and_become_columns(tmp_path):
    tagged = benchmark(int, repeat=1, tags={"commit": MARKUP, "ratio": 2}, progress=False)
    assert load(tagged.save(tmp_path / "p.json")).tags == {"commit": MARKUP, "ratio": 2}
    table = compare(tagged, BEFORE).table
    assert (table["commit"].iloc[0], table["tag ratio"].iloc[0]) == (MARKUP, 2)
    with pytest.raises(OptionError, match="KEY=VALUE"):
        Profiler(tags="commit")


def test_the_magic_takes_a_price_and_tags(kernel):
    kernel.ok('%%llmprof r --quiet --price-per-hour 2 --tag a=1 --tag "b=x y=z"\npass')
    kernel.ok("assert r.tags == {'a': '1', 'b': 'x y=z'}")


def test_metrics_are_the_known_figures_as_floats():
    metrics = json.loads(json.dumps(BEFORE.metrics(), allow_nan=False))
    assert {type(value) for value in metrics.values()} == {float}
    assert metrics["output_tokens"] == 50
    assert "gpu_energy_j" not in metrics


def test_markdown_is_a_table_in_which_labels_stay_text(tmp_path):
    odd = generating_profile(steady(200), label="a | *b* [c](d)\n# e")
    text = compare(BEFORE, odd).save(tmp_path / "c.md").read_text(encoding="utf-8")
    header, _, *rows = (
        re.split(r"(?<!\\)\|", line) for line in text.splitlines() if line.startswith("|")
    )
    assert [len(row) for row in rows] == [len(header)] * 2
    assert r"a \| \*b\* \[c\](d)" in rows[1][1]
    assert "\n# e" not in text
    assert "100 tok/s" in BEFORE.save(tmp_path / "p.md").read_text(encoding="utf-8")
