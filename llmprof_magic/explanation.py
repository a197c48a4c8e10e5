"""The answer of `Profile.explain`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llmprof_magic.analysis import roofline
from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.roofline import Placed
from llmprof_magic.capture.calibration import calibrate_for
from llmprof_magic.errors import LLMProfError
from llmprof_magic.recording.anatomy import Calibration
from llmprof_magic.views import roofline as view

if TYPE_CHECKING:
    import pandas as pd
    from bokeh.models import Column


@dataclass(frozen=True, repr=False)
class Explanation:
    """What bounds a run. The figures are those of the phase that took longer.

    Where the model of the work does not apply they are None, and `verdict` says why.
    """

    verdict: str
    bound: str | None = None
    """"memory", "compute" or "overhead"."""
    mbu_pct: float | None = None
    mfu_pct: float | None = None
    best_tokens_per_s: float | None = None
    calibration: Calibration | None = None
    notes: tuple[str, ...] = ()
    _placed: tuple[Placed, ...] = ()

    @property
    def phases(self) -> pd.DataFrame:
        """A row each for prefill and decode."""
        import pandas as pd

        return pd.DataFrame(list(self._placed), columns=list(Placed._fields)).set_index("name")

    def plot(self) -> Column:
        """The roofline as a Bokeh layout."""
        from llmprof_magic.views.sketch.interactive import layout_of

        if self.calibration is None:
            raise LLMProfError(self.verdict)
        return layout_of(view.sheet_of(self.calibration, self._placed))

    def __repr__(self) -> str:
        rows = ("".join(f"{cell:>17}" for cell in row) for row in view.table_of(self._placed))
        return "\n".join([self.verdict, *rows, *self.notes])

    def _repr_mimebundle_(self, **_: Any) -> Any:
        from llmprof_magic.views.output import bring_runtime, notebook_shell

        if not notebook_shell():
            return {"text/plain": repr(self)}
        from llmprof_magic.views.sketch.card import sheet_html

        bring_runtime()
        sheet = view.sheet_of(self.calibration, self._placed) if self.calibration else []
        html = view.html_of(self.verdict, self._placed, self.notes, sheet_html(sheet, 1.25))
        return {"text/html": html, "text/plain": repr(self)}


def explain(analysis: Analysis) -> Explanation:
    """A new calibration goes into the recording, and so is saved with it."""
    recording = analysis.recording
    try:
        subject = roofline.subject_of(analysis)
        model = subject.model
        if recording.calibration is None:
            recording.calibration = calibrate_for(recording, model.device or "", model.dtype or "")
        placed = roofline.place(subject, recording.calibration)
    except LLMProfError as reason:
        return Explanation(f"There is no roofline for this run: {reason}.")
    main = max(placed, key=lambda phase: phase.duration_s)
    return Explanation(
        roofline.verdict_on(main),
        main.bound,
        main.mbu_pct,
        main.mfu_pct,
        main.best_tokens_per_s,
        recording.calibration,
        tuple(roofline.notes_on(subject, placed)),
        tuple(placed),
    )
