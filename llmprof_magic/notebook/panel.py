"""The workbench: a form, and the comparison that it runs in the background."""

from __future__ import annotations

import threading
import time
from typing import Any

import ipywidgets as widgets

from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.comparison import Comparison, contrast_of
from llmprof_magic.errors import LLMProfError, describe
from llmprof_magic.notebook.form import Form
from llmprof_magic.recording.units import counted
from llmprof_magic.results import remember
from llmprof_magic.views import markup
from llmprof_magic.views.comparison import card
from llmprof_magic.views.comparison.charts import sheet_of
from llmprof_magic.views.output import bring_runtime
from llmprof_magic.views.progress import FIRST_PAINT_S, Progress, Update
from llmprof_magic.views.sketch.interactive import element_of


class _Status(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.widget = widgets.HTML(layout={"flex": "1", "max_width": "560px"})

    def say(self, update: Update) -> None:
        self.widget.value = update.html()

    def tell(self, sentence: str) -> None:
        self.widget.value = markup.text(sentence)


class Workbench(widgets.VBox):  # type: ignore[misc]
    """`result` is the `Comparison` of the rows that have finished, or None before the first."""

    def __init__(self, models: object, **options: Any) -> None:
        self.result: Comparison | None = None
        self._form = Form(models, **options)
        self._grid: Grid | None = None
        self._status = _Status()
        self._run = widgets.Button(description="Run", button_style="primary")
        self._cancel = widgets.Button(description="Cancel", disabled=True)
        self._card = widgets.HTML()
        self._run.on_click(lambda _: self.run())
        self._cancel.on_click(lambda _: self.cancel())
        controls = widgets.HBox([self._run, self._cancel, self._status.widget])
        super().__init__([*self._form.rows, controls, self._card])
        self.add_class("llmprof-workbench")

    @property
    def running(self) -> bool:
        return self._grid is not None

    def run(self) -> None:
        """As the button does: start, and return at once."""
        if self.running:
            return
        try:
            grid = self._grid = self._form.grid()
        except LLMProfError as error:
            self._status.tell(str(error))
            return
        bring_runtime()
        self._run.disabled, self._cancel.disabled = True, False
        threading.Thread(
            target=self._work, args=[grid], name="llmprof-workbench", daemon=True
        ).start()

    def cancel(self) -> None:
        """Stop the model that is running. The finished rows stay."""
        if grid := self._grid:
            grid.cancel()

    def close(self) -> None:
        if hasattr(self, "_grid"):  # A widget whose options were refused is closed too.
            self.cancel()
        super().close()

    def _work(self, grid: Grid) -> None:
        try:
            grid.run(self._status, lambda: self._show(grid))
            done = len(grid.measured)
            ending = "Finished" if done == grid.size else f"Cancelled after {done} of"
            outcome = f"{ending} {counted(grid.size, 'row')}."
        except Exception as error:
            outcome = str(error) if isinstance(error, LLMProfError) else describe(error)
        if grid.measured and self.result:
            remember(self.result)
        self._grid = None
        self._status.tell(outcome)
        self._run.disabled, self._cancel.disabled = False, True

    def _show(self, grid: Grid) -> None:
        self.result = Comparison(grid.lineup())
        contrast = contrast_of(self.result)
        # No still picture: matplotlib's settings are global, and the user may be plotting.
        self._card.value = card.html_of(contrast, element_of(sheet_of(contrast, 300)))
        if len(grid.measured) < grid.size:
            time.sleep(FIRST_PAINT_S)
