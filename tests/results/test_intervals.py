"""Metrics over intervals, on made-up readings whose true values follow from a formula."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.loads import GIB, MIB
from support.recordings import noisy_recording, with_tokens

from llmprof_magic import Profile
from llmprof_magic.data.inference import Counters
from llmprof_magic.data.recording import Span
from llmprof_magic.data.track import Track


@pytest.mark.parametrize("calls", [1, 500, 501, 2000])
def test_a_phase_has_the_same_metrics_however_many_calls_it_has(calls):
    """Each call takes 1.9 s: 0.2 s of prefill and 1.7 s of decoding."""
    recording = noisy_recording(samples=20 * calls + 1, spans=0)
    t_s = recording.tracks["host"].times()
    level = np.ones(len(t_s))
    # One sample inside the first decode is higher than any counter saw.
    ram = {"ram_bytes": np.where(t_s == t_s[10], GIB + 400 * MIB, GIB)}
    gpu = {"gpu0_power_w": 100 * level, "gpu0_energy_j": 120 * t_s, "gpu0_util_pct": 40 * level}
    recording.tracks = {
        "host": Track(0.1, t_s, ram),
        "gpu0": Track(0.1, t_s, gpu),
        "cpu_power": Track(0.1, t_s, {"cpu_energy_j": 30 * t_s}),
    }
    for call in with_tokens(recording, calls=calls, tokens=3).calls:
        call.decode = Counters(cpu_s=0.85, ram_start_bytes=GIB, ram_peak_bytes=GIB + 100 * MIB)
    prefill, decode = Profile(recording).phases.itertuples()
    assert (decode.ram_increase_bytes, decode.ram_peak_bytes) == (400 * MIB, GIB + 400 * MIB)
    assert (decode.cpu_s, decode.cpu_mean_pct) == pytest.approx((0.85 * calls, 50))
    assert decode.cpu_energy_j == pytest.approx(30 * 1.7 * calls)
    assert decode.gpu_util_mean_pct == pytest.approx(40)
    # The counter serves for a second or more, and power for less.
    assert (decode.gpu_energy_j, decode.gpu_power_mean_w) == pytest.approx((120 * 1.7 * calls, 120))
    assert prefill.gpu_energy_j == pytest.approx(100 * 0.2 * calls)


@given(st.lists(st.tuples(st.floats(0, 10), st.floats(0, 9)), min_size=1, max_size=8))
def test_spans_that_overlap_each_have_the_peak_and_the_mean_of_their_own_readings(edges):
    recording = noisy_recording(spans=0)
    recording.spans = [Span("step", start_s, duration_s) for start_s, duration_s in edges]
    t_s, power_w = recording.readings("gpu0_power_w")
    for span, row in zip(recording.spans, Profile(recording).spans.itertuples(), strict=True):
        inside = power_w[(t_s >= span.start_s) & (t_s <= span.end_s)]
        np.testing.assert_equal(row.gpu_power_peak_w, inside.max() if len(inside) else np.nan)
        middles_s = span.start_s + span.duration_s * (np.arange(10_000) + 0.5) / 10_000
        energy_j = np.interp(middles_s, t_s, power_w).mean() * span.duration_s
        assert row.gpu_energy_j == pytest.approx(energy_j, rel=1e-3, abs=1e-6)
