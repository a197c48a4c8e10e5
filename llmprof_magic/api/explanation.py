"""The result of `Profile.explain`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from llmprof_magic.analysis.deep.layers import typical_steps
from llmprof_magic.analysis.deep.roofline import Roofline, RooflinePoint, roofline_of, workload_of
from llmprof_magic.analysis.deep.step_verdict import main_step, verdict_on_step
from llmprof_magic.analysis.findings.advice import with_tune_hint
from llmprof_magic.analysis.findings.waiting import contention_first, cpu_contention
from llmprof_magic.analysis.functions.steps import largest_steps, minor_generation
from llmprof_magic.analysis.functions.tree import Functions
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.api.result import Displayed
from llmprof_magic.collect.system.calibration import calibrate_for
from llmprof_magic.data.model_info import Calibration
from llmprof_magic.display.card import Bundle
from llmprof_magic.errors import LLMProfError
from llmprof_magic.render.backends import drawing
from llmprof_magic.render.reports import roofline as view
from llmprof_magic.render.reports.layers import largest_layers
from llmprof_magic.render.spec.report import Table, joined
from llmprof_magic.render.text import table_lines

if TYPE_CHECKING:
    import pandas as pd
    from bokeh.models import Column

_DISTURBED = (
    "The roof was measured while other processes took the CPU, so it may be too low. It is not "
    "kept: the next call of `.explain` measures it again."
)


@dataclass(frozen=True, repr=False)
class Explanation(Displayed):
    """What bounds a run. The figures are those of the phase that took longer.

    If a roofline does not apply to the run, they are None, and `verdict` says why.
    """

    verdict: str
    bound: str | None = None
    """What limits it: "memory", "compute" or "overhead"."""
    mbu_pct: float | None = None
    mfu_pct: float | None = None
    best_tokens_per_s: float | None = None
    calibration: Calibration | None = None
    notes: tuple[str, ...] = ()
    _placed: tuple[RooflinePoint, ...] = ()  # Pickles have it under this name.
    _largest: tuple[tuple[str, ...], ...] = ()
    """The header and rows of the table of a traced step's largest layers."""

    @property
    def _layers(self) -> Table | None:
        return Table.of(self._largest[0], self._largest[1:], words=2) if self._largest else None

    @property
    def _roofline(self) -> Roofline | None:
        return Roofline(self.calibration, self._placed, self.notes) if self.calibration else None

    @property
    def phases(self) -> pd.DataFrame:
        """A row each for prefill and decode."""
        import pandas as pd

        table = pd.DataFrame(list(self._placed), columns=list(RooflinePoint._fields))
        return table.set_index("name")

    def plot(self) -> Column:
        """Return the roofline as a Bokeh layout."""
        if self._roofline is None:
            raise LLMProfError(self.verdict)
        return drawing.bokeh_layout(view.plots_of(self._roofline))

    def __repr__(self) -> str:
        table = view.table_of(self._roofline) if self._roofline else None
        return "\n".join(
            [self.verdict, *table_lines(table), *table_lines(self._layers), *self.notes]
        )

    def _bundle(self) -> Bundle:
        if self._roofline is None:
            return {"text/html": str(view.html_of_verdict(self.verdict))}, {}
        return {"text/html": str(view.html_of(self._roofline, 1.5, self.verdict, self._layers))}, {}


def explain(analysis: Analysis) -> Explanation:
    """Explain a run. A new calibration is stored in the recording, so it is saved with it."""
    explanation = _on_the_roofline(analysis)
    verdict = explanation.verdict
    if caution := minor_generation(analysis):
        verdict = joined(largest_steps(analysis, Functions(analysis)), caution, verdict, by=" ")
    return replace(explanation, verdict=contention_first(analysis, verdict))


def _on_the_roofline(analysis: Analysis) -> Explanation:
    recording = analysis.recording
    roof, is_disturbed = recording.calibration, False
    try:
        workload = workload_of(analysis)
        if roof is None:
            device, dtype = workload.model.device or "", workload.model.dtype or ""
            suspect = bool(cpu_contention(analysis))
            roof, is_disturbed = calibrate_for(recording, device, dtype, suspect_load=suspect)
            recording.calibration = None if is_disturbed else roof
        roofline = roofline_of(workload, roof)
    except LLMProfError as reason:
        step = main_step(analysis)
        detail = f" {verdict_on_step(analysis, step, advises=True)}" if step else ""
        return Explanation(f"There is no roofline for this run: {reason}.{detail}".strip())
    main = roofline.main
    figures = (main.bound, main.mbu_pct, main.mfu_pct, main.best_tokens_per_s)
    verdict = roofline.verdict
    if step := main_step(analysis, main.name):
        verdict += f" {verdict_on_step(analysis, step, advises=True)}"
    elif main.bound == "overhead":
        verdict += " Run it again with `--deep`, to see which layers and operators take the rest."
    if main.bound != "compute" and not minor_generation(analysis):
        verdict = with_tune_hint(recording, verdict)
    table = largest_layers([s for s in typical_steps(recording) if step and s.model == step.model])
    largest = tuple(tuple(map(str, row)) for row in table.rows) if table else ()
    notes = (*roofline.notes, *[_DISTURBED] * is_disturbed)
    return Explanation(verdict, *figures, roofline.roof, notes, roofline.points, largest)
