import contextlib
import dataclasses
import json
import shlex

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from IPython.core.error import UsageError
from support.recordings import assert_same, loaded_recording, noisy_recording, with_tokens

from llmprof_magic import FileError, Profile, compare, load
from llmprof_magic.data.recording import Measurements, Snapshot
from llmprof_magic.ipython import options
from llmprof_magic.ipython.execute import as_usage_errors
from llmprof_magic.render.charts.frames import frame_of
from llmprof_magic.render.charts.timeline import Timeline, timeline_of

WORDS = ["--label", "--sweep", "--repeat", "--gpu", "--pid", "--", "a=1,", "'", '"', "(", "#", "1"]


LINE_BREAKS = ["--label 'a\nb", '"a\rb', "--save 'a\nb'", "'--bo\u2028gus'", "--gpu '\x0b'"]


@example("--save 'no\nfolder/r.json'")
@example("--label 'a\x0bb")
@given(
    st.lists(st.sampled_from(WORDS + LINE_BREAKS) | st.text(max_size=5), max_size=6).map(" ".join)
)
def test_any_option_line_is_understood_or_refused_in_one_line(line):
    options.asks_for_repeats(line)
    assert line.strip().endswith(options.split_statement(line)[1])
    try:
        with as_usage_errors():
            options.parse(line)
    except UsageError as error:
        assert len(str(error).splitlines()) == 1  # noqa: PT017


# Before Python 3.13, argparse drops a value of "--".
@given(st.text(min_size=1).filter(lambda text: text.isprintable() and text.strip(" -")))
def test_a_quoted_label_arrives_as_it_was_typed(label):
    assert options.parse(f"--label={shlex.quote(label)} --quiet").sampling.label == label


def made_up(label="run", samples=20, gpus=1, calls=2):
    return Profile(
        with_tokens(noisy_recording(samples=samples, gpus=gpus, label=label), calls=calls, tokens=3)
    )


@pytest.mark.slow
@given(st.text(), st.integers(2, 40), st.integers(0, 2), st.integers(1, 3))
def test_what_is_saved_is_what_loads(tmp_path_factory, label, samples, gpus, calls):
    profile = made_up(label, samples, gpus, calls)
    assert_same(load(profile.save(tmp_path_factory.getbasetemp() / "round.json")), profile)


def places(node):
    items = node.items() if isinstance(node, dict) else enumerate(node[:2])
    for key, value in items:
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


def under_load():
    return Profile(loaded_recording(3, duration_s=1, ttft_s=0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "most"),
    [(made_up, 999), (lambda: compare(made_up(), made_up()), 40), (under_load, 999)],
    ids=["profile", "comparison", "load"],
)
def test_a_file_with_any_one_value_damaged_is_refused_or_usable(tmp_path, make, most):
    path = make().save(tmp_path / "r.json")
    document = json.loads(path.read_text())
    document.pop("summary" if "summary" in document else "table")
    refused = 0
    for node, key in list(places(document))[:most]:
        kept = node[key]
        for node[key] in (None, -1, 0, 1e300, "x", [], {}):
            path.write_text(json.dumps(document))
            try:
                assert repr(load(path))
            except FileError:
                refused += 1
        node[key] = kept
    assert refused > 100


@given(st.data())
def test_damaged_bytes_are_refused_or_usable(tmp_path_factory, data):
    path = made_up().save(tmp_path_factory.getbasetemp() / "damaged.json")
    content = path.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    path.write_bytes(content[:start] + data.draw(st.binary(max_size=3)) + content[start + 2 :])
    with contextlib.suppress(FileError):
        assert repr(load(path))


def test_a_chart_made_in_steps_is_the_chart_made_at_once():
    recording = with_tokens(noisy_recording(samples=300), calls=30, tokens=20)
    timeline, calls = Timeline(600), recording.calls
    for count in range(30):
        now_s = recording.wall_s * (count + 1) / 30
        so_far = dataclasses.replace(recording, wall_s=now_s, calls=calls[:count])
        timeline.update(Snapshot(so_far, Measurements(calls=[calls[count]])))
    grids = (timeline.update(Snapshot(recording), finished=True), timeline_of(recording, 600))
    stepped, at_once = (frame_of(grid)["panels"]["tokens"] for grid in grids)
    assert stepped["bands"] == at_once["bands"]
    assert np.allclose(
        *(panel["lines"]["data"]["value"] for panel in (stepped, at_once)), atol=0.01
    )
