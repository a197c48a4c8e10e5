"""The call tree on a GPU: queued work, its energy and its memory go to the function behind them."""

import time

import pytest
import torch
from support.loads import MIB
from support.programs import by_function, by_line, profile_of_code
from support.simulator.work import generate, hold, last_device, queue_work, slow_model

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("sampling_clock")]


def embed(model):
    with torch.inference_mode():
        return model(torch.ones(1, 4, dtype=torch.long, device=model.device))


def fetch():
    """It waits on the host, as `.cpu()` does."""
    while not torch.cuda.current_stream(last_device()).query():
        time.sleep(0.01)


def build(gpus):
    blocks = []
    for _ in range(10):
        blocks.append(hold(40 * MIB))
        queue_work(gpus, 0.4)
        time.sleep(0.05)
    return blocks


def rest():
    time.sleep(2)


def test_a_models_queued_pass_goes_to_its_caller_and_not_to_the_function_that_waits(gpus):
    model, index = slow_model(gpus, 4, 4), last_device().index
    before_j = gpus.energy_j(index)
    profile = profile_of_code("(embed(model), fetch(), rest())", **globals(), model=model)
    times, energy = by_function(profile), by_function(profile, "gpu_energy_j")
    assert [times["embed"], times["rest"]] == pytest.approx([4, 2], abs=0.18)
    assert times["fetch"] < 0.18
    assert energy["<module>"] == pytest.approx(gpus.energy_j(index) - before_j, rel=0.03)
    assert energy["embed"] / 4 > 1.5 * energy["rest"] / 2
    assert gpus.contexts() == [index]


def test_plain_kernels_and_tensors_go_to_the_function_that_made_them(gpus):
    hold(1)
    profile = profile_of_code("(build(gpus), fetch(), rest())", **globals(), gpus=gpus)
    times, sizes = by_function(profile), by_function(profile, "torch_increase_bytes")
    assert times["build"] == pytest.approx(4, abs=0.45)  # The first or last kernel may be nobody's.
    assert 320 * MIB <= sizes["build"] <= 400 * MIB
    assert not sizes["fetch"] > 0
    assert not sizes["rest"] > 0
    assert "`build` took the most time" in repr(profile)
    assert "of VRAM" in repr(profile)
    assert gpus.contexts() == [last_device().index]


def test_work_that_no_sample_saw_being_queued_stays_with_the_function_that_waits(gpus):
    def multiply():
        queue_work(gpus, 3)
        fetch()

    def launch():
        queue_work(gpus, 3)
        time.sleep(0.2)

    hold(1)
    names = {"multiply": multiply, "launch": launch, "fetch": fetch}
    profile = profile_of_code("multiply()\nlaunch()\nfetch()", **names)
    assert by_line(profile) == pytest.approx({1: 3, 2: 3, 3: 0}, abs=0.05)
    (multiply_s,) = [s for name, s in by_function(profile).items() if name.endswith("multiply")]
    assert multiply_s == pytest.approx(3, abs=0.1)


def test_a_tensor_that_is_made_between_two_calls_is_not_the_models(gpus):
    def twice():
        for _ in range(2):
            generate(model, 4, new=2)
            kept.append(hold(200 * MIB))

    model, kept = slow_model(gpus, 0.1, 0.1), []
    sizes = by_function(profile_of_code("twice()", twice=twice), "torch_increase_bytes")
    assert not sizes["generate"] > 20 * MIB


def test_samples_leave_a_graph_capture_whole(gpus):
    def capture():
        with torch.cuda.device(last_device()), torch.cuda.graph(graph):
            for _ in range(5):
                values.add_(1)
                time.sleep(0.1)

    graph, values = torch.cuda.CUDAGraph(), torch.zeros(4, device=last_device())
    profile = profile_of_code("capture(); rest()", capture=capture, rest=rest)
    assert "fault" not in profile.note_codes
    assert by_function(profile)["rest"] == pytest.approx(2, abs=0.1)
    graph.replay()
    assert values.tolist() == [5] * 4
