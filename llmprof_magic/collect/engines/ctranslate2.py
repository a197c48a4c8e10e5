"""Hooks into CTranslate2, and so into faster-whisper, which runs on its Whisper."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from llmprof_magic.collect.engines.chunks import Usage
from llmprof_magic.collect.engines.installer import Hooks
from llmprof_magic.collect.engines.requests import (
    RequestRecorder,
    failing_with,
    suppress_outer_stream,
)
from llmprof_magic.collect.events.passes import Pass
from llmprof_magic.collect.events.recorder import guard, note_all, running
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.core.weak import WeakMap
from llmprof_magic.data.inference import Engine
from llmprof_magic.data.model_info import Model

_STEPWISE = Engine("ctranslate2", sees_steps=True)
_WHOLE = Engine("ctranslate2")
_COUNTING = "Counting the tokens of CTranslate2"
_names: WeakMap[str] = WeakMap()


class _Window(threading.local):
    """This thread's latest window of audio. It may be decoded again, at a higher temperature."""

    features_id = 0
    began: float | None = None
    tried: Sequence[float] = ()
    """When each request of its latest try began."""


_window = _Window()


def _install(module: ModuleType, patches: Patches) -> None:
    whisper = module.models.Whisper
    patches.require(module.Generator, "generate_batch", _around_batch(translates=False))
    patches.require(module.Translator, "translate_batch", _around_batch(translates=True))
    patches.require(whisper, "encode", _around_encode)
    patches.require(whisper, "generate", _around_transcribe)
    for kind in (module.Generator, module.Translator, whisper):
        patches.wrap(kind, "__init__", _around_load)


def _install_on_faster_whisper(module: ModuleType, patches: Patches) -> None:
    for name in ("WhisperModel", "BatchedInferencePipeline"):
        if hasattr(module, name):
            patches.wrap(getattr(module, name), "transcribe", _around_audio)


HOOKS: Hooks = [
    ("ctranslate2", _install),
    ("faster_whisper.transcribe", _install_on_faster_whisper),
]


def _around_load(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(self, *args, **kwargs)
        with guard(_COUNTING):
            _names[self] = os.fspath(args[0] if args else kwargs["model_path"])

    return __init__


def _describe(model: Any) -> Model:
    """A model does not know its folder, so only one that is loaded in a profile has a name."""
    return Model(
        _names.get(model) or f"CTranslate2 {type(model).__name__}", model.compute_type, model.device
    )


def _begin(
    model: Any, prompts: Sequence[int | None], *, stepwise: bool, at: float | None = None
) -> list[RequestRecorder]:
    suppress_outer_stream()
    engine, described = _STEPWISE if stepwise else _WHOLE, _describe(model)
    requests = [RequestRecorder(engine, described, "process", count) for count in prompts]
    for request in requests:
        request.streamed = stepwise
        request.begin(at)
    return requests


def _around_batch(*, translates: bool) -> Callable[[Function], Function]:
    def wrapper_of(original: Function) -> Function:
        def run_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            batch = None
            with guard(_COUNTING):
                batch = _Batch(self, args, kwargs, translates=translates) if running() else None
                if batch and batch.stepwise:
                    kwargs = {**kwargs, "callback": batch.on_token}
            with failing_with(batch.requests if batch else []):
                results = original(self, *args, **kwargs)
            if batch and not kwargs.get("asynchronous"):
                with guard(_COUNTING):
                    batch.finish(results)
            return results

        return run_batch

    return wrapper_of


class _Batch:
    """A call of `generate_batch` or `translate_batch`. Only greedy search has a callback."""

    def __init__(
        self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, translates: bool
    ) -> None:
        names = ("source", "target_prefix") if translates else ("start_tokens",)
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        inputs = given[names[0]]
        self._users_callback = given.get("callback")
        one_each = given.get("num_hypotheses", 1) == 1 and not given.get("return_alternatives")
        self.stepwise = one_each and given.get("beam_size", 2 if translates else 1) == 1
        # The decoder is forced to emit these tokens, and reports them like generated ones.
        if translates:
            self._forced = [
                len(each or ()) for each in given.get("target_prefix") or [()] * len(inputs)
            ]
            prompts = [
                len(each) + forced for each, forced in zip(inputs, self._forced, strict=True)
            ]
        else:
            echoes = given.get("include_prompt_in_result", True)
            self._forced = [len(each) if echoes else 0 for each in inputs]
            prompts = [len(each) for each in inputs]
        self._unreported = 0 if translates else 1  # The first token starts the decoder.
        self._seen = [0] * len(inputs)
        static = 0 if translates else len(given.get("static_prompt") or ())
        self.requests: list[RequestRecorder] = []
        if given.get("asynchronous") and not self.stepwise:
            note_all("not_counted", "An asynchronous beam search of CTranslate2 is not counted.")
            return
        self.requests = _begin(model, [static + n for n in prompts], stepwise=self.stepwise)
        if not static:  # A static prompt may be cached.
            for request in self.requests:
                request.add_usage(Usage(cached_tokens=0))

    def on_token(self, step: Any) -> Any:
        with guard(_COUNTING):
            row = step.batch_id
            self._seen[row] += 1
            if self._seen[row] + self._unreported > self._forced[row]:
                self.requests[row].add_token()
        stops = self._users_callback(step) if self._users_callback else False
        if (stops or step.is_last) and step.batch_id < len(self.requests):
            self.requests[step.batch_id].end("ok")
        return stops

    def finish(self, results: Sequence[Any]) -> None:
        for request, result, forced in zip(self.requests, results, self._forced, strict=False):
            if not self.stepwise:
                sequences = getattr(result, "hypotheses", None) or result.sequences
                count = sum(max(len(each) - forced, 0) for each in sequences)
                request.add_usage(Usage(output_tokens=count))
            request.end("ok")


def _around_encode(original: Function) -> Function:
    def encode(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        start = Clock.now()
        features = original(self, *args, **kwargs)
        end = Clock.now()
        _window.features_id, _window.began, _window.tried = id(features), start, ()
        with guard(_COUNTING):
            for recorder in running():
                recorder.add_pass(_describe(self), "host", Pass(start, end))
        return features

    return encode


def _around_transcribe(original: Function) -> Function:
    """Whisper has no callback, so a window has only a latency, which includes its encoding."""

    def generate(self: Any, features: Any, prompts: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        requests = []
        with guard(_COUNTING):
            if kwargs.get("asynchronous"):
                note_all("not_counted", "An asynchronous call of Whisper is not counted.")
            else:
                requests = _begin_window(self, features, len(prompts))
        with failing_with(requests):
            results = original(self, features, prompts, **kwargs)
        with guard(_COUNTING):
            for request, result in zip(requests, results, strict=False):
                request.add_usage(Usage(output_tokens=sum(map(len, result.sequences_ids))))
                request.end("ok")
        return results

    return generate


def _around_audio(original: Function) -> Function:
    """faster-whisper transcribes as its segments are read, so the audio counts after the last."""

    def transcribe(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        start, recorders = Clock.now(), running()
        segments, info = original(self, *args, **kwargs)
        returned = Clock.now()

        def timed() -> Iterator[Any]:
            __tracebackhide__ = True
            paused_s = Clock.now() - returned
            for segment in segments:
                left = Clock.now()
                yield segment
                paused_s += Clock.now() - left
            with guard(_COUNTING):
                model = _describe(getattr(self.model, "model", self.model))
                audio_s = _audio_s(float(info.duration), kwargs.get("clip_timestamps"))
                for recorder in recorders:
                    recorder.add_transcription(model, start, audio_s, paused_s)

        return timed() if recorders else segments, info

    return transcribe


def _audio_s(whole_s: float, clips: Any) -> float:
    """Return the length of the clips that were asked for, in any of faster-whisper's forms."""
    if not clips:
        return whole_s
    if isinstance(clips, str):
        clips = clips.split(",")
    elif isinstance(clips[0], dict):
        clips = [clip[edge] for clip in clips for edge in ("start", "end")]
    edges = [min(float(edge), whole_s) for edge in (*clips, whole_s)]
    return sum(max(end - start, 0.0) for start, end in zip(edges[::2], edges[1::2], strict=False))


def _begin_window(model: Any, features: Any, rows: int) -> list[RequestRecorder]:
    encoded = id(features) == _window.features_id
    for start in _window.tried if encoded else ():
        for recorder in running():
            recorder.revise_calls(start, lambda call: [replace(call, status="retried")])
    requests = _begin(model, [None] * rows, stepwise=False, at=_window.began if encoded else None)
    _window.began = None
    _window.tried = [request.start for request in requests if request.start]
    return requests
