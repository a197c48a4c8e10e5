"""The workbench: a form, and the comparison that it runs in the background."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from llmprof_magic.api.comparison import Comparison, report_of
from llmprof_magic.api.history import remember
from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.models.scores import Scores
from llmprof_magic.bench.tuning.search import Search
from llmprof_magic.core import faults
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.threads import start_thread, with_cleanup
from llmprof_magic.data.comparison import ComparisonData
from llmprof_magic.data.units import counted
from llmprof_magic.display.card import bundle_of
from llmprof_magic.display.page import current_page
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.display.widget import Link
from llmprof_magic.errors import LLMProfError, OptionError
from llmprof_magic.ipython.panel.form import Form
from llmprof_magic.ipython.panel.kept import KeptPanel
from llmprof_magic.ipython.panel.rows import joined, without
from llmprof_magic.render.backends import html

_PAINT_S = 1.0  # The worker pauses this long after a row, so that drawing does not slow its runs.

_running: list["Workbench"] = []


class _Status(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.widget = widgets.HTML(layout={"flex": "1", "max_width": "560px"})

    def update(self, update: Update) -> None:
        self.widget.value = update.html()

    def show(self, sentence: str) -> None:
        self.widget.value = str(html.render("progress", message=sentence))


class Workbench(KeptPanel):
    """The panel. `result` is the `Comparison` of its rows, or None while it has none."""

    def __init__(self, models: object, **options: Any) -> None:
        self.result: Comparison | None = None
        self._form = Form(models, **options)
        self._data = ComparisonData([])
        self._scores = Scores()
        self._work: Grid | Search | None = None
        self._status = _Status()
        self._run = _button("Run", self.run, button_style="primary")
        self._tune = _button("Tune", self.tune, tooltip="Search for the best way to run one model")
        self._cancel = _button("Cancel", self.cancel, disabled=True)
        self._chosen = widgets.Dropdown(description="Row", style={"description_width": "auto"})
        self._remove = _button("Remove", lambda: self.remove(self._chosen.value))
        self._removal = widgets.HBox([self._chosen, self._remove], layout={"display": "none"})
        self._card = widgets.HTML()
        self._link = Link(on_poll=self._resend)
        self._resent_card = ""
        controls = widgets.HBox([self._run, self._tune, self._cancel, self._status.widget])
        super().__init__([*self._form.rows, controls, self._removal, self._card, self._link])
        # If a cell is run again, its old workbench disappears but would keep running.
        for other in list(_running):
            other.cancel()

    def _kept_forms(self) -> dict[str, str]:
        return bundle_of(report_of(self.result), as_picture=False)[0] if self.result else {}

    @property
    def running(self) -> bool:
        return self._work is not None

    def run(self) -> None:
        """Start a comparison, as the button does, and return at once. Its rows are added."""
        self._start(self._form.grid)

    def tune(self) -> None:
        """Start a search for the chosen model, as the button does, and return at once."""
        self._start(self._form.search)

    def cancel(self) -> None:
        """Stop the model that is running. The finished rows stay."""
        if work := self._work:
            work.worker.cancel()

    def remove(self, label: str) -> None:
        """Take a row out of `result`."""
        if self.running:
            raise LLMProfError("Rows can be removed once the workbench has stopped.")
        if label not in [row.label for row in self._data.rows]:
            raise OptionError(f"There is no row {label!r}.")
        self._show(without(self._data, label))
        self._scores.keep_only(self._data.rows)
        self._renew_static_card()

    def close(self) -> None:
        if hasattr(self, "_work"):  # ipywidgets also calls this if the constructor raised.
            self.cancel()
        super().close()

    def _start(self, make: Callable[[Scores], Grid | Search]) -> None:
        if self.running:
            return
        try:
            work = make(self._scores)
        except LLMProfError as error:
            self._status.show(str(error))
            return

        def show_running() -> None:
            self._work = work
            self._link.polling = not current_page().shares_runtime
            self._set_buttons()

        def launch() -> None:
            if self._work is work:
                _running.append(self)
                start_thread("workbench", lambda: self._run_in_background(work))

        # Even after an interrupt, a panel that says that it is running must have its thread.
        with_cleanup(show_running, launch)

    def _set_buttons(self) -> None:
        self._cancel.disabled = not self.running
        for button in (self._remove, self._tune, self._run):
            button.disabled = self.running

    def _resend(self) -> None:
        """Answer the page's poll with the latest state. Colab may drop a thread's messages."""
        running = self._run.disabled  # The background thread changes this last.
        for widget in (self._status.widget, self._run, self._tune, self._cancel, self._remove):
            widget.send_state()
        if (card := self._card.value) != self._resent_card:
            self._resent_card = card
            for widget in (self._card, self._chosen, self._removal.layout):
                widget.send_state()
        self._link.polling = running

    def _run_in_background(self, work: Grid | Search) -> None:
        earlier = self._data

        def show_rows() -> None:
            if (new := work.data()).rows:
                self._show(joined(earlier, new, self._scores))

        def show_and_wait() -> None:
            show_rows()
            Clock.sleep(_PAINT_S)

        try:
            work.run(self._status, show_and_wait)
            show_rows()
            outcome = _outcome(work)
        except LLMProfError as error:
            outcome = str(error)
        except Exception as error:
            outcome = faults.report("The workbench", error)
        if self.result and self._data is not earlier:
            remember(self.result)
            self._renew_static_card()
        self._work = None
        _running.remove(self)
        self._status.show(outcome)
        self._set_buttons()

    def _show(self, data: ComparisonData) -> None:
        self._data = data
        self.result = Comparison(data) if data.rows else None
        card = ""
        if self.result:
            report = report_of(self.result)
            card = str(html.card(report.card().shortened(), report.plots(300)))
        self._chosen.options = [row.label for row in data.rows]
        self._chosen.index = len(data.rows) - 1 if data.rows else None
        self._removal.layout.display = None if data.rows else "none"
        self._card.value = card


def _button(title: str, action: Callable[[], None], **options: Any) -> Any:
    button = widgets.Button(description=title, layout={"width": "7em"}, **options)
    button.on_click(lambda _: action())
    return button


def _outcome(work: Grid | Search) -> str:
    rows = work.data().rows
    causes = [row.recording.error for row in rows if row.recording.status != "ok"]
    if rows and len(causes) == len(rows):
        return f"{'Every row' if rows[1:] else 'The row'} failed: {causes[0]}"
    if not work.worker.cancelled:
        ending = f"Finished {counted(len(rows), 'row')}"
    elif isinstance(work, Grid):
        ending = f"Cancelled after {len(rows)} of {counted(work.size, 'row')}"
    else:
        ending = f"Cancelled after {counted(len(rows), 'row')}"
    return f"{ending}, of which {len(causes)} failed." if causes else f"{ending}."
