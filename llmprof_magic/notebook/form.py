"""The workbench's fields."""

from __future__ import annotations

import re
from typing import Any

import ipywidgets as widgets

from llmprof_magic.bench.models import job
from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.plan import Plan
from llmprof_magic.errors import OptionError

_SUGGESTED = (
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
)
_DTYPES = ("float32", "bfloat16", "float16")


class Form:
    def __init__(
        self,
        models: object,
        *,
        prompts: object = None,
        dtypes: object = "float32",
        batch_sizes: object = 1,
        max_new_tokens: int = job.USUAL_NEW_TOKENS,
        repeat: int = 5,
        device: object = "auto",
        chat: bool = False,
        warmup: int = 1,
        duration: float | None = None,
        threads: int = 1,
        **fixed: Any,
    ) -> None:
        given = job.several("models", _SUGGESTED[:2] if models is None else models)
        chosen = [job.checked_model(model) for model in given]
        self._models = _boxes(_SUGGESTED if models is None else chosen, chosen)
        self._more = _field(
            widgets.Text, "More models", placeholder="hub ids or folders, with commas"
        )
        self._prompts = job.checked_prompts(prompts)
        self._prompt = _field(widgets.Textarea, "Prompts", value="\n".join(self._prompts), rows=2)
        types = [job.checked_dtype(dtype) for dtype in job.several("dtypes", dtypes)]
        self._dtypes = _boxes([*dict.fromkeys([*_DTYPES, *types])], types)
        sizes = ", ".join(map(str, job.checked_batch_sizes(batch_sizes)))
        self._sizes = _field(widgets.Text, "Batch sizes", "210px", value=sizes)
        self._length = _field(widgets.IntText, "New tokens", "180px", value=max_new_tokens)
        self._repeat = _field(widgets.IntText, "Runs", "170px", value=repeat)
        place = job.checked_device(device)
        places = [*dict.fromkeys(["auto", "cpu", "gpu", place])]
        self._device = _field(widgets.Dropdown, "Device", "190px", options=places, value=place)
        self._chat = widgets.Checkbox(bool(chat), description="Chat template", indent=False)
        self._plan, self._fixed = (warmup, duration, threads), fixed
        self.rows = [
            _row("Models", *self._models.values()),
            self._more,
            self._prompt,
            _row("Dtypes", *self._dtypes.values(), self._chat),
            _wrapping(self._sizes, self._length, self._repeat, self._device),
        ]
        self.grid()  # A wrong option is refused now, and not at the first click.

    def grid(self) -> Grid:
        """Raises `OptionError` if a field is wrong."""
        models = _ticked(self._models) + [m for m in self._more.value.split(",") if m.strip()]
        if not models or not _ticked(self._dtypes):
            raise OptionError(f"Choose at least one {'dtype' if models else 'model'}.")
        sizes = re.findall(r"[^,;\s]+", self._sizes.value)
        # Typed prompts are one a line. Those that were given may hold line breaks.
        typed = self._prompt.value
        lines = [line for line in typed.split("\n") if line.strip()]
        return Grid(
            models,
            plan=Plan.checked(self._repeat.value, *self._plan),
            prompts=self._prompts if typed == "\n".join(self._prompts) else lines,
            dtypes=_ticked(self._dtypes),
            batch_sizes=[int(size) if size.isdecimal() else size for size in sizes],
            max_new_tokens=self._length.value,
            device=self._device.value,
            chat=self._chat.value,
            **self._fixed,
        )


def _field(kind: Any, title: str, width: str = "auto", **options: Any) -> Any:
    layout = {"width": width, "max_width": "760px"}
    return kind(description=title, style={"description_width": "90px"}, layout=layout, **options)


def _boxes(names: Any, ticked: list[str]) -> dict[str, Any]:
    # ipywidgets 7 reads a description as HTML.
    return {
        name: widgets.Checkbox(
            name in ticked,
            description=re.sub(r"[<>&$\\]", "?", name),
            indent=False,
            layout={"width": "auto", "margin": "2px 14px 2px 0"},
        )
        for name in names
    }


def _ticked(boxes: dict[str, Any]) -> list[str]:
    return [name for name, box in boxes.items() if box.value]


def _wrapping(*children: Any) -> Any:
    return widgets.HBox(children, layout={"flex_flow": "row wrap"})


def _row(title: str, *children: Any) -> Any:
    layout = {"flex": "0 0 90px", "justify_content": "flex-end", "display": "flex"}
    label = widgets.Label(title, layout=layout | {"margin": "2px 10px 2px 2px"})
    return widgets.HBox([label, _wrapping(*children)])
