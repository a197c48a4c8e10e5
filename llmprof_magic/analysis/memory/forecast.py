"""Forecasting the memory of another batch: what the profiled call took, plus a dry run's growth."""

from collections.abc import Sequence
from typing import Any

from llmprof_magic.analysis.estimate import fit, recorded
from llmprof_magic.analysis.memory import sizes
from llmprof_magic.analysis.memory.breakdown import breakdown
from llmprof_magic.analysis.memory.places import Place, places_of
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.dry_runs import Batch, DryRun, Outcome
from llmprof_magic.data.inference import Call
from llmprof_magic.data.model_info import Cache
from llmprof_magic.data.units import MIB, show
from llmprof_magic.errors import LLMProfError

# A first call also brings in libraries and workspaces, and into RAM the weights from their file.
_FIRST_CALL_BYTES = 128 * MIB


def forecast(analysis: Analysis, wanted: Batch, dry_run: DryRun) -> dict[str, Any]:
    """Forecast for the model and the settings of the call that had the largest cache."""
    call, cache, measured = _basis(analysis)
    model = analysis.recording.models[call.model]
    memory = breakdown(analysis, model)
    too_long = _too_long(model.shape.positions if model.shape else None, cache, wanted)
    outcome = peak_bytes = fits = reason = None
    try:
        setup = recorded.setup_of(analysis.recording, call)
        before = dry_run(setup, measured)
        if before.cache_bytes != cache.peak_bytes:
            raise LLMProfError("a dry run of the profiled call does not give the cache that it had")
        outcome = dry_run(setup, wanted)
        places = places_of(analysis, call)
        needs = _needs(places, before, outcome)
        peak_bytes = sum(need.peak_bytes for need in needs)
        if wanted == measured:
            peak_bytes, fits = memory.peak_bytes, True
        elif all(need.available_bytes for need in needs):
            fits, reason = _verdict(places, needs)
    except LLMProfError as cause:
        reason = f"The peak is not forecast: {cause}."
    cache_bytes = outcome.cache_bytes if outcome else _cache_by_formula(analysis, call, wanted)
    room = memory.available_bytes
    if peak_bytes is None and room and memory.resident_weights_bytes + cache_bytes > room:
        fits, reason = False, f"The weights and the cache alone are too large. {reason}"
    return {
        "kv_cache_bytes": cache_bytes,
        "peak_bytes": peak_bytes,
        "available_bytes": room,
        "fits": False if too_long else fits,
        "reason": too_long or reason,
    }


def _basis(analysis: Analysis) -> tuple[Call, Cache, Batch]:
    calls = [call for call in analysis.recording.calls if call.cache and call.status == "ok"]
    call = max(calls, key=lambda call: call.cache.peak_bytes if call.cache else 0, default=None)
    if call is None or call.cache is None or not call.cache.peak_bytes:
        raise LLMProfError(
            "A forecast needs a generate call or a decoding loop of a torch model that finished, "
            "with a cache whose size could be measured."
        )
    if call.pid:
        raise LLMProfError(
            "A call in a child process cannot be forecast. Try `llmprof_magic.estimate`."
        )
    if not (measured := recorded.prompts_of(call)):
        raise LLMProfError("This cache cannot be forecast: the call's input was not text.")
    return call, call.cache, measured


def _needs(places: Sequence[Place], before: Outcome, after: Outcome) -> list[fit.Need]:
    needs = []
    for place, had, will in zip(places, before.working_bytes, after.working_bytes, strict=True):
        if place.peak_bytes is None:
            raise LLMProfError("the profiled call's own peak is unknown")
        taken = place.peak_bytes - place.start_bytes
        if taken > 2 * had + _FIRST_CALL_BYTES + place.is_ram * place.weights_bytes:
            raise LLMProfError(
                f"the profiled call took {show('_bytes', taken)}, where its dry run takes "
                f"{show('_bytes', had)}"
            )
        fixed = max(place.peak_bytes - had, place.weights_bytes)
        needs.append(fit.Need(fixed, will, place.available_bytes or 0))
    return needs


def _verdict(places: Sequence[Place], needs: Sequence[fit.Need]) -> tuple[bool | None, str | None]:
    if fits := fit.fits(needs):
        return True, None
    fullest = fit.fullest(needs)
    need, name = needs[fullest], places[fullest].name
    fits_together = sum(each.available_bytes - each.peak_bytes for each in needs) >= 0
    if fits is None:
        return None, f"It is too close to call: it would almost fill {name}."
    if fits_together:
        return False, f"It fits the cards together, but not {name}, which holds part of the model."
    return False, f"It needs {show('_bytes', need.peak_bytes)} of {name}."


def _cache_by_formula(analysis: Analysis, call: Call, wanted: Batch) -> int:
    """Return the cache's size from its measured bytes per token, or raise why that is unsafe."""
    cache = call.cache
    assert cache
    if cache.unexplained:
        cause = f"it holds {cache.unexplained}, whose growth is not modelled"
    elif cache.host_bytes and breakdown(analysis).device == "VRAM":
        cause = "it moves between the GPU and RAM"
    elif cache.windows and call.prefill_chunk:
        cause = "its sliding windows are filled in chunks"
    elif not sizes.follows_formula(call):
        cause = (
            "its size does not follow from the token counts, as with a draft model, an adapter's "
            "virtual tokens, or input that is not text"
        )
    else:
        rows = wanted._replace(rows=wanted.rows * call.rows_per_prompt)
        return sizes.cache_peak(cache, rows, _reserved(cache, wanted))
    raise LLMProfError(f"This cache cannot be forecast: {cause}.")


def _reserved(cache: Cache, batch: Batch) -> int | None:
    if not cache.reserved_tokens:
        return None
    needed = sizes.decoder_positions(cache, batch)
    return max(cache.reserved_tokens, needed) if cache.given else needed + cache.spare_tokens


def _too_long(positions: int | None, cache: Cache, batch: Batch) -> str | None:
    needed, capacity = sizes.decoder_positions(cache, batch), cache.reserved_tokens or 0
    reason = fit.too_long(positions, batch, has_encoder=bool(cache.encoder_token_bytes))
    if not reason and cache.given and cache.token_bytes and 0 < capacity < needed:
        return f"It needs {needed:,} positions, and its static cache has {capacity:,}."
    return reason
