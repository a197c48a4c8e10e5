"""On random comparisons, the headline, stars, verdicts, charts and `best` agree with each other."""

import math
import random
import re
from dataclasses import replace

import pytest
from support.loads import GIB, MIB
from support.recordings import generating_profile

from llmprof_magic import Comparison
from llmprof_magic.api.comparison import report_of
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.comparison import ComparisonData, Quality, Row, Tuning

METRICS = [None, None, None, "run_wall_s", "ttft_s", "weights_bytes", "ram_peak_bytes", "wall_s"]
RULED_OUT = {"failed", "often failed", "damaged", "too large", "unscored"}
RULED_OUT |= {"other reference", "other text", "lower quality"}
SOUND = Quality(False, 0.001, 99.0, 1.0, reference="ours", text="ours")
QUALITIES = {
    "sound": SOUND,
    "reference": replace(SOUND, is_reference=True, kl_divergence=0.0),
    "poorer": replace(SOUND, bits_per_byte=1.3),
    "against another": replace(SOUND, reference="theirs"),
    "on another text": replace(SOUND, text="theirs"),
    "ruined": replace(SOUND, kl_divergence=0.4),
    "overflows": Quality(finite=False),
    "scored as NaN": replace(SOUND, kl_divergence=math.nan),
    "not scored": Quality(failure="it crashed."),
}
UNFIT = {"ruined", "overflows", "scored as NaN", "not scored", "crashed", "refused"}


def random_row(rng, label, runs, scored):
    """Return a row, and what was planted in it."""
    rate, noise = rng.choice([10, 10, 10.3, 12, 30, 30]), rng.choice([0, 0.01, 0.01, 0.1, 0.4])
    rates = [rate * rng.lognormvariate(0, noise) for _ in range(runs or rng.randint(1, 4))]
    recording = recording_of(
        generating_profile(
            rates,
            idle_s=rng.choice([0, 0, 0, 2]),
            ram=GIB + rng.choice([0, 1, 500]) * MIB,
            model=rng.choice("mmn"),
            process=rng.choice("ppq"),
        )
    )
    recording.weights = {"cpu": rng.choice([100, 200, 200, 201]) * MIB}
    kind = rng.choice(["sound"] * 5 + list(QUALITIES)) if scored else "plain"
    quality = QUALITIES.get(kind)
    if rng.random() < 0.08:
        kind, recording.status, recording.error = "crashed", "error", "ValueError"
    elif rng.random() < 0.08:
        kind = "refused"
        for call in recording.calls:
            call.status = "error"
    return Row(label, recording, quality=quality), kind


def random_comparison(seed):
    rng = random.Random(seed)
    runs, scored = rng.choice([1, 2, 4, 4, None]), rng.random() < 0.5
    planted = [random_row(rng, f"row {n}", runs, scored) for n in range(rng.randint(2, 5))]
    data = ComparisonData([row for row, _ in planted], metric=rng.choice(METRICS))
    if rng.random() < 0.2:
        data.tuning = Tuning(rng.choice(data.rows).label, rng.choice([None, GIB + 9 * MIB]))
    return Comparison(data), {row.label: kind for row, kind in planted}


def check(comparison, kinds):
    """Hold the parts of a comparison to each other, and return its verdicts."""
    report, table, best = report_of(comparison), comparison.table, comparison.best
    card = report.card()
    cells = dict(zip(table.index, card.table_above.rows[1:], strict=True))
    at = [cell.text for cell in card.table_above.rows[0]].index("Verdict")
    verdicts = dict(table.verdict.where(table.status == "ok", "failed"))
    words = {label: verdict.partition(" (")[0] for label, verdict in verdicts.items()}
    figures = table[comparison.metric]
    worth = figures if comparison.metric == "output_tokens_per_s" else -figures

    named = re.match(r"(Pick|Keep|Nothing helped.*? keep) “(.*?)”", card.headline)
    assert (named and named[2]) == best
    assert [label for label, row in cells.items() if row[at].colour] == [best] * bool(best)
    shown = {
        label: re.sub(r"run time, | \(run time\)", "", cells[label][at].text) for label in cells
    }
    assert shown == verdicts
    assert all(words[label] in RULED_OUT for label, kind in kinds.items() if kind in UNFIT)
    for label, row in cells.items():
        assert not (words[label] in {*RULED_OUT, "unconfirmed"} and any(cell.best for cell in row))
    if best is None:
        assert set(words.values()) <= RULED_OUT
        return verdicts

    assert words[best] in (("better", "best eligible") if named[1] == "Pick" else ("baseline",))
    if "baseline" in words.values():
        better = [label for label, word in words.items() if word == "better"]
        assert bool(better) == (named[1] == "Pick")
        assert all(worth[best] >= worth[label] for label in better) or comparison._data.tuning
    if starred := [label for label, row in cells.items() if row[1].best]:
        assert best in starred
        assert "worse" not in {words[label] for label in starred}
        assert not {"baseline", "better"} <= {words[label] for label in starred}
    leader = worth[[label for label, word in words.items() if word != "failed"]].idxmax()
    if (
        not 0.94 < figures[leader] / figures[best] < 1.06
        and "(run time" not in cells[leader][at].text
    ):
        assert f"“{leader}” reaches" in card.headline

    for label, verdict in verdicts.items():
        if verdict == "better" and comparison.metric != "weights_bytes":
            assert not table.ratio_low[label] <= 1 <= table.ratio_high[label]
            assert table.runs[label] > 1
    if "(single run)" in verdicts[best]:
        assert "in a single run" in card.headline
    if comparison.metric == "weights_bytes":
        assert "inconclusive" not in words.values()
        assert not re.search("chance|noise|measurabl|single|interval", repr(comparison))
        assert worth[best] == max(worth[k] for k, word in words.items() if word not in RULED_OUT)

    bars = report.plots(20).plots[0]
    drawn = [label for label, word in words.items() if word != "failed"]
    for label, text, box in zip(drawn, bars.texts, bars.boxes, strict=True):
        remark = words[label] if words[label] in {*RULED_OUT, "unconfirmed"} else ""
        remark = "picked" if label == best else remark
        assert text.text.endswith(f"{label} ({remark})" if remark else label)
        assert box.right / bars.boxes[0].right == pytest.approx(figures[label] / figures[drawn[0]])
    return verdicts


def test_every_part_of_a_random_comparison_shows_the_same_decision():
    seen = set()
    for seed in range(120):
        comparison, kinds = random_comparison(seed)
        try:
            seen |= set(check(comparison, kinds).values())
        except AssertionError as error:
            raise AssertionError(f"Seed {seed}, {kinds}:\n{comparison!r}") from error
    judged = {"baseline", "better", "worse", "same", "inconclusive", "best eligible"}
    assert seen >= {*judged, "better (single run)", "damaged", "failed", "other reference"}
