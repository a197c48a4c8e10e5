"""The workbench: a form, and the comparison that it runs in the background."""

import threading
import time
from typing import Any

import ipywidgets as widgets

from llmprof_magic import faults
from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.comparison import Comparison, report_of
from llmprof_magic.data.units import counted
from llmprof_magic.display.page import current_page
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.display.widget import Link
from llmprof_magic.errors import LLMProfError
from llmprof_magic.ipython.form import Form
from llmprof_magic.render import html
from llmprof_magic.results import remember

# A row's process waits this long for the page to draw the card, which would slow its next runs.
_PAINT_S = 1.0


class _Status(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.widget = widgets.HTML(layout={"flex": "1", "max_width": "560px"})

    def update(self, update: Update) -> None:
        self.widget.value = update.html()

    def show(self, sentence: str) -> None:
        self.widget.value = str(html.render("progress", message=sentence))


class Workbench(widgets.VBox):  # type: ignore[misc]
    """The panel. `result` is the `Comparison` of the finished rows, or None before the first."""

    def __init__(self, models: object, **options: Any) -> None:
        self.result: Comparison | None = None
        self._form = Form(models, **options)
        self._grid: Grid | None = None
        self._status = _Status()
        self._run = widgets.Button(description="Run", button_style="primary")
        self._cancel = widgets.Button(description="Cancel", disabled=True)
        self._card = widgets.HTML()
        self._link = Link(on_poll=self._resend)
        self._resent_card = ""
        self._run.on_click(lambda _: self.run())
        self._cancel.on_click(lambda _: self.cancel())
        controls = widgets.HBox([self._run, self._cancel, self._status.widget])
        super().__init__([*self._form.rows, controls, self._card, self._link])
        self.add_class("llmprof-workbench")

    @property
    def running(self) -> bool:
        return self._grid is not None

    def run(self) -> None:
        """Start, as the button does, and return at once."""
        if self.running:
            return
        try:
            grid = self._grid = self._form.grid()
        except LLMProfError as error:
            self._status.show(str(error))
            return
        self._link.polling = not current_page().shares_runtime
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

    def _resend(self) -> None:
        """Answer the page with the latest state. Colab may drop what a thread sends unasked."""
        running = self._run.disabled  # This is the last thing that the thread changes.
        for widget, name in ((self._status.widget, "value"), (self._run, "disabled")):
            widget.send_state(name)
        self._cancel.send_state("disabled")
        if (card := self._card.value) != self._resent_card:
            self._resent_card = card
            self._card.send_state("value")
        self._link.polling = running

    def _work(self, grid: Grid) -> None:
        try:
            grid.run(self._status, lambda: self._show(grid))
            done = len(grid.measured)
            ending = "Finished" if done == grid.size else f"Cancelled after {done} of"
            outcome = f"{ending} {counted(grid.size, 'row')}."
        except LLMProfError as error:
            outcome = str(error)
        except Exception as error:
            outcome = faults.report("The workbench", error)
        if grid.measured and self.result:
            remember(self.result)
        self._grid = None
        self._status.show(outcome)
        self._cancel.disabled, self._run.disabled = True, False

    def _show(self, grid: Grid) -> None:
        self.result = Comparison(grid.data())
        report = report_of(self.result)
        # No still picture: matplotlib's settings are global, and the user may be plotting.
        chart = html.chart(report.plots(300), None)
        self._card.value = str(html.render("card", card=report.card().shortened(), chart=chart))
        if len(grid.measured) < grid.size:
            time.sleep(_PAINT_S)
