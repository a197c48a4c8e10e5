"""A panel whose card outlives the kernel, as a plain copy that is saved with the notebook."""

import asyncio
import contextlib
import uuid
from typing import Any

import ipywidgets as widgets
from IPython.display import HTML, display
from markupsafe import Markup

from llmprof_magic.display.page import current_page, notebook_shell
from llmprof_magic.render.backends import html

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class KeptPanel(widgets.VBox):  # type: ignore[misc]
    def __init__(self, children: list[Any]) -> None:
        self._saved_card = {"display_id": uuid.uuid4().hex}
        self._kernel_loop: asyncio.AbstractEventLoop | None = None
        self._kind = type(self).__name__.lower()
        super().__init__(children)
        self.add_class(f"llmprof-{self._kind}")
        self.add_class("llmprof-panel")

    def _kept_forms(self) -> dict[str, str]:
        """Return the present card as HTML and as text, by MIME type."""
        raise NotImplementedError

    def _ipython_display_(self, **_: Any) -> None:
        """Show the panel, with a static card for wherever the widget cannot be shown."""
        page = current_page()
        view = {_WIDGET_VIEW: {"version_major": 2, "version_minor": 0, "model_id": self.model_id}}
        if not notebook_shell() or (page.exists and not page.is_jupyter):
            # Only Jupyter's pages can hide a second output while the widget is there.
            display(view | self._static_card(), raw=True)
            return
        # An untrusted notebook shows the widget's text, and the card after it.
        display(view | {"text/plain": ""}, raw=True)
        display(self._static_card(), raw=True, transient=self._saved_card)
        with contextlib.suppress(RuntimeError):  # It is being shown from another thread.
            self._kernel_loop = asyncio.get_running_loop()

    def _display_(self) -> HTML:
        """Return the static card to marimo, which cannot show ipywidgets."""
        return HTML(self._static_card()["text/html"])

    def _static_card(self) -> dict[str, str]:
        forms = self._kept_forms()
        markup = html.render("kept", kind=self._kind, card=Markup(forms.get("text/html", "")))
        text = forms.get("text/plain") or f"The {self._kind} needs a notebook that shows widgets."
        return {"text/html": str(markup), "text/plain": text}

    def _renew_static_card(self) -> None:
        """Redraw between cells: matplotlib's settings are global, and the user may be plotting."""

        def renew() -> None:
            display(self._static_card(), raw=True, transient=self._saved_card, update=True)

        if self._kernel_loop:
            self._kernel_loop.call_soon_threadsafe(renew)
