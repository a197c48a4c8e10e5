"""The dry run that repeats a profiled call, with that call's own settings."""

from llmprof_magic.data.devices import USUAL_CAPABILITY, Device, card_called
from llmprof_magic.data.dry_runs import Batch, Kernels, Setup
from llmprof_magic.data.inference import Call
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.recording import Gpu, Recording
from llmprof_magic.errors import LLMProfError

_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window")


def device_of(gpu: Gpu) -> Device:
    """Return a watched GPU, with its rates if it is a known card."""
    size = gpu.vram_total_bytes or 0
    known = card_called(f"{gpu.name} {round(size / 2**30)}GB") or card_called(gpu.name)
    if known and abs(known.memory_bytes - size) < 0.1 * size:  # A MIG slice is smaller.
        return known._replace(memory_bytes=size)
    return Device(gpu.name, size, gpu.capability or USUAL_CAPABILITY)


def card_of(recording: Recording, model: Model) -> Device | None:
    """Return the card that a model ran on, or None for a CPU."""
    if not model.cuda_devices:
        return None
    own = [gpu for gpu in recording.gpus if gpu.torch_device in model.cuda_devices]
    gpus = own or recording.gpus
    return device_of(gpus[0]) if gpus else Device("an unknown card", 0, USUAL_CAPABILITY)


def setup_of(recording: Recording, call: Call) -> Setup:
    """Raises `LLMProfError` if a dry run would not do what the call did."""
    model = recording.models[call.model]
    places = (model.device or "").split(", ")
    cache = call.settings.get("cache_implementation")
    given = call.cache if call.cache and call.cache.given else None
    for applies, cause in (
        (not model.config, "the profile does not hold a transformers config of the model"),
        (call.method == "speculative", "a speculative step has no fixed shape"),
        (cache not in _CACHES, f"a dry run has no {cache} cache"),
        ("attentions" in call.keeps, "the call keeps the attentions of every step"),
        (
            call.cache and call.cache.has_gradients,
            "the call keeps gradients: run it in torch's inference mode",
        ),
        ("guidance_scale" in call.settings, "guidance runs the model twice in each step"),
        (places not in (["cpu"], model.cuda_devices), f"the model is on {model.device}"),
    ):
        if applies:
            raise LLMProfError(cause)
    settings = call.settings | {f"output_{name}": True for name in call.keeps}
    if call.keeps:
        settings["return_dict_in_generate"] = True
    if call.prefill_chunk:
        settings["prefill_chunk_size"] = call.prefill_chunk
    if call.all_logits:
        settings["logits_to_keep"] = 0
    settings["use_cache"] = call.cached is not False
    card = card_of(recording, model)
    kernels = card.kernels if card else Kernels()
    kernels = kernels._replace(math_attention=model.shape.math_attention if model.shape else None)
    return Setup(
        config=model.config or "",
        kernels=kernels,
        room_bytes=(0,) * len(places),
        placement=tuple((name, places.index(on)) for name, on in model.placement if on in places),
        settings=tuple(sorted(settings.items())),
        is_padded=any((each.prompt_tokens or 0) not in (0, call.width) for each in call.requests),
        static_tokens=given.reserved_tokens if given else None,
        keeps_every_token=bool(given and given.token_bytes and not given.windows),
    )


def prompts_of(call: Call) -> Batch | None:
    """Return a finished call's batch as its caller saw it, before any beams were added."""
    batch = call.batch
    return batch and batch._replace(rows=call.batch_size)
