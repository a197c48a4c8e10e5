"""Memory under torch's real allocator: peaks, the breakdown, forecasts and running out."""

import re
import time

import pytest
import torch
from support.loads import GIB, MIB
from support.models import profiled, tiny
from support.simulator.work import generate, hold, last_device, neighbour
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmprof_magic import Profiler, compare
from llmprof_magic.api.comparison import report_of

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.usefixtures("sampling_clock", "workers_in_this_process"),
]

# Large enough for its activations to be measured, and quick since its products are not computed.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "max_position_embeddings": 4096,
}


def size_of(module):
    return sum(weight.nbytes for weight in module.parameters())


def test_the_peak_is_exact_and_belongs_to_this_run(gpus):
    hold(9 * GIB)
    with Profiler(interval=60) as profiler:
        hold(3 * GIB)
    assert profiler.result.summary["torch_peak_bytes"] == 3 * GIB
    assert profiler.result.gpus.torch_peak_bytes.iloc[-1] == 3 * GIB


def test_a_peak_survives_a_reset_by_the_users_code(gpus):
    with Profiler(interval=0.05) as profiler:
        hold(3 * GIB)
        time.sleep(0.3)
        torch.cuda.reset_peak_memory_stats(last_device())
        hold(GIB)
    assert profiler.result.summary["torch_peak_bytes"] == 3 * GIB


def test_without_a_reset_the_users_peak_stays_and_ours_is_a_lower_bound(gpus):
    hold(9 * GIB)
    with Profiler(reset_peaks=False) as profiler:
        _kept = hold(GIB)
    assert torch.cuda.max_memory_allocated(last_device()) == 9 * GIB
    assert profiler.result.summary["torch_peak_bytes"] == GIB
    assert any("torch's peak is a lower bound" in note for note in profiler.result.notes)


@pytest.mark.parametrize("hidden", [False, True], ids=["our process is listed", "it is not"])
def test_the_parts_add_up_to_what_the_card_holds(gpus, hidden):
    index = last_device().index
    gpus.set(index, hides_processes=hidden)
    context = gpus.cards[index]["context_bytes"]
    model = tiny("llama").to(last_device())
    hold(2 * GIB)
    with neighbour(index, 6 * GIB):
        profile, _ = profiled(generate, model, 5, 5, new=8)
        whole = gpus.used_bytes(index)
    memory, peak = profile.memory, torch.cuda.max_memory_allocated(index)
    assert (memory["weights_bytes"], memory["kv_cache_bytes"]) == (size_of(model), 2 * 12 * 256)
    assert memory["peak_bytes"] == peak + (0 if hidden else context)
    assert memory["allocator_slack_bytes"] == torch.cuda.memory_reserved(index) - peak
    others = memory["unattributed_bytes" if hidden else "other_processes_bytes"]
    assert memory["peak_bytes"] + memory["allocator_slack_bytes"] + others == whole
    assert f"of GPU {index}" in dict(profile.findings)["gpu_shared"]


@pytest.mark.cuda("T4", "2xT4")
def test_an_earlier_cells_cache_is_drawn_apart_and_is_no_finding(gpus):
    def using(size):
        with Profiler() as profiler:
            _kept = hold(size)
            time.sleep(0.5)
        return profiler.result

    hold(14 * GIB)
    context, small = gpus.cards[0]["context_bytes"], using(2 * GIB)
    figures = [small.summary[f"vram_{key}_bytes"] for key in ("peak", "need", "cached")]
    assert figures == [14 * GIB + context, 2 * GIB + context, 12 * GIB]
    assert (small.memory["peak_bytes"], small.findings) == (2 * GIB + context, [])
    assert re.search(r"VRAM in use +2.10 GiB +14%, \+12.0 GiB cached", repr(small))
    levels = {line.label: line.ys.max() for line in report_of(small).plots(99).plots[0].lines}
    assert (levels["torch, in use"], levels["with its cache"]) == (2, 14)
    large = using(14 * GIB)
    assert "94%" in dict(large.findings)["near_memory_limit"]
    plots = {plot.title: plot for plot in report_of(compare(large, small)).plots(99).plots}
    peaks = [line.ys.max() for line in plots["VRAM in use (GiB)"].lines]
    assert peaks == pytest.approx([14.1, 2.1], abs=0.01)


@pytest.mark.cuda("2xT4", "2xA100")
def test_a_split_model_is_broken_down_by_card(gpus, split_model):
    profile, _ = profiled(generate, split_model, 5, new=8)
    memory = profile.memory
    for index, card in enumerate(memory["by_device"].values()):
        own = [each.nbytes for each in split_model.parameters() if each.device.index == index]
        assert (card["weights_bytes"], card["kv_cache_bytes"]) == (sum(own), (index + 1) * 12 * 128)
        context = gpus.cards[index]["context_bytes"]
        assert card["peak_bytes"] == torch.cuda.max_memory_allocated(index) + context
        assert card["limit_bytes"] == gpus.cards[index]["total"]
    assert memory["name"] == "GPUs 0 and 1 together"
    assert memory["limit_bytes"] == 2 * gpus.cards[0]["total"]
    assert memory._repr_html_().count("In use: ") == 2
    assert "offloaded" not in dict(profile.findings)


@pytest.mark.cuda("2xT4")
def test_two_models_on_two_cards_do_not_pool_them(gpus):
    small, large = tiny("llama").to("cuda:0"), tiny("llama", hidden_size=64).to("cuda:1")
    profile, _ = profiled(lambda: (generate(large, 5), generate(small, 300)))
    assert profile.memory["name"] == "GPU 1 (Tesla T4)"
    assert [card["weights_bytes"] for card in profile.memory["by_device"].values()] == [
        size_of(small),
        size_of(large),
    ]
    assert profile.memory["offloaded_bytes"] == 0
    assert profile.forecast(2, 300, 8)["available_bytes"] == torch.cuda.mem_get_info(0)[1]


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_weights_are_named(gpus, load_tiny, place, tmp_path):
    index = last_device().index
    parts = ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0")
    placement = dict.fromkeys(parts, index) | {"model.layers.1": place, "model.layers.2": place}
    model = load_tiny(device_map=placement, offload_folder=tmp_path / "offloaded")
    contexts = gpus.contexts()
    profile, _ = profiled(generate, model, 5, new=8)
    assert profile.memory["offloaded_bytes"] == 2 * size_of(model.model.layers[0])
    assert profile.memory["limit_bytes"] == gpus.cards[index]["total"]
    assert ("disk" if place == "disk" else "the CPU") in dict(profile.findings)["offloaded"]
    assert gpus.contexts() == contexts


def forecast_error(model, measured, wanted):
    """How far the forecast of torch's peak is off. A batch is the lengths of its prompts."""
    profile, _ = profiled(generate, model, *measured, new=2)
    forecast = profile.forecast(len(wanted), max(wanted), 2)
    outside_torch = profile.memory["peak_bytes"] - profile.summary["torch_peak_bytes"]
    real = profiled(generate, model, *wanted, new=2)[0].summary["torch_peak_bytes"]
    return (forecast["peak_bytes"] - outside_torch) / real - 1


@pytest.mark.cuda("T4", "A100")
@pytest.mark.usefixtures("not_computed")
@pytest.mark.parametrize("attention", ["chosen by torch", "padded", "math"])
def test_a_forecast_holds_for_the_attention_kernel_that_runs(gpus, attention):
    model = tiny("llama", **WIDE).to("cuda", torch.float16)
    last = 100 if attention == "padded" else 0
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    kernels = [SDPBackend.MATH, *(() if attention == "math" else fused)]
    with sdpa_kernel(kernels):
        error = forecast_error(model, [256] * 15 + [256 - last], [768] * 7 + [768 - last])
    assert abs(error) < 0.15


@pytest.mark.cuda("2xT4")
@pytest.mark.usefixtures("not_computed")
@pytest.mark.parametrize("split_model", [WIDE], indirect=True)
@pytest.mark.parametrize("full", [0, 1])
def test_a_split_model_must_fit_each_of_its_cards(gpus, split_model, full):
    assert abs(forecast_error(split_model, [256] * 16, [256] * 32)) < 0.15
    torch.cuda.empty_cache()
    _held = hold(torch.cuda.mem_get_info(full)[0] - 400 * MIB, f"cuda:{full}")
    profile, _ = profiled(generate, split_model, *[256] * 16, new=2)
    forecasts = {rows: profile.forecast(rows, 256, 2) for rows in range(16, 200, 8)}
    generate(split_model, *[256] * max(n for n, each in forecasts.items() if each["fits"]), new=2)
    refused = forecasts[192]
    assert (refused["fits"], refused["peak_bytes"] < refused["available_bytes"]) == (False, True)
    assert f"but not GPU {full} (Tesla T4)" in refused["reason"]
    with pytest.raises(torch.OutOfMemoryError):
        generate(split_model, *[256] * 192, new=2)


def out_of_memory(work):
    with pytest.raises(torch.OutOfMemoryError), Profiler() as profiler:
        work()
    return profiler.result, profiler.result.findings[0].message


def test_running_out_names_the_card_and_its_own_limit(gpus):
    _elsewhere = hold(GIB, "cuda:0")
    card = gpus.cards[-1]
    profile, message = out_of_memory(lambda: [hold(GIB, "cuda:0"), hold(12 * GIB), hold(30 * GIB)])
    place = f"the VRAM of GPU 1 ({card['name']})" if gpus.cards[1:] else "VRAM"
    assert f"An allocation of 30.0 GiB did not fit in {place}" in message
    assert "Fragmentation was not the cause" in message
    assert ("freeing memory cannot make it fit" in message) == (card["total"] < 30 * GIB)
    assert profile.memory["limit_bytes"] == card["total"]
    assert set(re.findall(r"limit ([\d.]+) GiB", repr(profile))) == {f"{card['total'] / GIB:.1f}"}


@pytest.mark.cuda("T4", "2xT4")
@pytest.mark.parametrize("hidden", [False, True], ids=["our process is listed", "it is not"])
def test_when_the_first_allocation_on_a_card_fails_that_card_is_shown(gpus, hidden):
    index = last_device().index
    gpus.set(index, hides_processes=hidden)
    with neighbour(index, 14 * GIB):
        profile, _ = out_of_memory(lambda: [index and hold(GIB, "cuda:0"), hold(2 * GIB)])
    assert (profile.memory["device"], profile.memory["name"]) == ("VRAM", f"GPU {index} (Tesla T4)")
    assert "gpu_shared" in dict(profile.findings)


@pytest.mark.cuda("T4")
def test_real_fragmentation_is_recognised(gpus):
    hold(14 * GIB)
    blocks = [hold(GIB) for _ in range(14)]
    del blocks[::2]
    _, message = out_of_memory(lambda: hold(2 * GIB))
    assert "Fragmentation was the cause: torch held 7.00 GiB" in message


@pytest.mark.cuda("T4")
def test_the_users_own_limit_is_named(gpus):
    torch.cuda.set_per_process_memory_fraction(0.1)
    _, message = out_of_memory(lambda: hold(2 * GIB))
    assert "set_per_process_memory_fraction limits this process to 1.47 GiB" in message


@pytest.mark.cuda("T4")
def test_a_model_that_does_not_load_is_not_told_to_shrink_its_batch(gpus, load_tiny):
    _full = hold(torch.cuda.mem_get_info()[0] - 3 * MIB)
    for work in (lambda: load_tiny(WIDE, device_map=0), lambda: tiny("llama", **WIDE).cuda()):
        _, message = out_of_memory(work)
        assert "The model does not fit" in message
        assert "batch" not in message


@pytest.mark.cuda("T4", "2xA100")
@pytest.mark.usefixtures("not_computed")
def test_the_batch_that_is_advised_does_fit(gpus):
    _elsewhere = hold(GIB, "cuda:0")
    model = tiny("llama", **WIDE).to(last_device(), torch.float16)
    _full = hold(torch.cuda.mem_get_info(last_device())[0] - 256 * MIB)
    _, message = out_of_memory(lambda: generate(model, *[256] * 400, new=2))
    batch = int(re.search(r"a batch of (\d+) instead of 400", message)[1])
    generate(model, *[256] * batch, new=2)
    with pytest.raises(torch.OutOfMemoryError):
        generate(model, *[256] * 4 * batch, new=2)
    model.register_forward_hook(lambda *_: hold(2**40))
    assert "a batch of" not in out_of_memory(lambda: generate(model, 5))[1]


@pytest.mark.cuda("T4")
def test_a_failure_in_ram_is_explained_as_that(gpus):
    _full = hold(14 * GIB)
    with pytest.raises(RuntimeError), Profiler() as profiler:
        torch.empty(2**50, dtype=torch.uint8)
    assert profiler.result.memory["device"] == "RAM"
    assert "of 1,048,576 GiB did not fit in RAM" in profiler.result.findings[0].message
