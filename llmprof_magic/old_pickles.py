"""The names under which earlier releases pickled things that have since moved."""

from __future__ import annotations

import sys
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import msgspec

from llmprof_magic.analysis.roofline import RooflinePoint
from llmprof_magic.analysis.run import Analysis
from llmprof_magic.collect.recorder import span
from llmprof_magic.data import storage
from llmprof_magic.data.model_info import Architecture, Cache, Calibration
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.track import FloatArray, IntArray, Track
from llmprof_magic.options import SamplingOptions
from llmprof_magic.profile import Memory
from llmprof_magic.render.replay import ReplayView
from llmprof_magic.render.tokens import ColouredText
from llmprof_magic.replay import Replay


class _Fields(SimpleNamespace):
    """A stand-in for any class inside a pickled replay. It only holds the attributes."""

    def __new__(cls, *_: object) -> _Fields:
        return super().__new__(cls)


class _Replay(Replay):
    """A replay that was pickled with its whole analysis. It is rebuilt from the recording."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = msgspec.to_builtins(
            state["_analysis"].recording,
            enc_hook=lambda v: vars(v) if isinstance(v, _Fields) else storage.encode_column(v),
        )
        recording = storage.from_document(storage.header("profile") | {"recording": fields})
        analysis = Analysis(cast(Recording, recording))
        self._view = ReplayView(analysis, state["_number"], words=state["_words"])


class _Settings(SamplingOptions):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, interval=state["interval_s"])


_MOVED: dict[str, dict[str, Any]] = {
    "analysis.figures": {"Analysis": _Fields},
    "analysis.gpu": {"CardReadings": _Fields, "Totals": _Fields},
    "analysis.roofline": {"Placed": RooflinePoint},
    "analysis.stretches": {"Stretch": _Fields},
    "analysis.tokens": {"Timed": _Fields},
    "capture.settings": {"Settings": _Settings},
    "capture.spans": {"span": span},
    "recording.anatomy": {"Cache": Cache, "Calibration": Calibration, "Shape": Architecture},
    "recording.counters": {"Counters": _Fields},
    "recording.inference": {"Reals": FloatArray, "Wholes": IntArray}
    | dict.fromkeys(["Call", "Model", "Passes", "Request"], _Fields),
    "recording.model": dict.fromkeys(["Gpu", "Missing", "Recording", "Run", "Span"], _Fields),
    "recording.track": {"Track": Track},
    "views.memory": {"Memory": Memory},
    "views.replay": {"Replay": _Replay},
    "views.token_colours": {"ColouredText": ColouredText},
}


def register() -> None:
    """Put each old name where pickle looks for it."""
    for path, names in _MOVED.items():
        for name in (f"llmprof_magic.{path.partition('.')[0]}", f"llmprof_magic.{path}"):
            module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update(names)
