"""The workbench's fields."""

import re
from typing import Any

import ipywidgets as widgets

from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.models.job import ModelOptions, checked_models
from llmprof_magic.errors import OptionError
from llmprof_magic.options import RepeatOptions, SamplingOptions, refuse_unknown

_SUGGESTED = (
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
)
_DTYPES = ("float32", "bfloat16", "float16")


class Form:
    """The fields, filled in from the options of `compare_models`. The rest apply as they are."""

    def __init__(self, models: object, metric: object = None, **given: Any) -> None:
        refuse_unknown(given, ModelOptions, RepeatOptions, SamplingOptions)
        self._metric, self._given = metric, {"dtypes": "float32"} | given
        options = ModelOptions.pick(self._given)
        chosen = checked_models(_SUGGESTED[:2] if models is None else models)
        self._models = _boxes(_SUGGESTED if models is None else chosen, chosen)
        self._more = _field(
            widgets.Text, "More models", placeholder="hub ids or folders, with commas"
        )
        self._prompts = options.prompts
        self._prompt = _field(widgets.Textarea, "Prompts", value="\n".join(self._prompts), rows=2)
        types = list(options.dtypes)
        self._dtypes = _boxes([*dict.fromkeys([*_DTYPES, *types])], types)
        sizes = ", ".join(map(str, options.batch_sizes))
        self._sizes = _field(widgets.Text, "Batch sizes", "210px", value=sizes)
        self._length = _field(widgets.IntText, "New tokens", "180px", value=options.max_new_tokens)
        repeat = RepeatOptions.pick(given).repeat or 5
        self._repeat = _field(widgets.IntText, "Runs", "170px", value=repeat)
        place = options.device
        places = [*dict.fromkeys(["auto", "cpu", "gpu", place])]
        self._device = _field(widgets.Dropdown, "Device", "190px", options=places, value=place)
        self._chat = widgets.Checkbox(options.chat, description="Chat template", indent=False)
        self.rows = [
            _row("Models", *self._models.values()),
            self._more,
            self._prompt,
            _row("Dtypes", *self._dtypes.values(), self._chat),
            _wrapping(self._sizes, self._length, self._repeat, self._device),
        ]
        self.grid()  # A wrong option is refused now, and not at the first click.

    def grid(self) -> Grid:
        """Return the jobs that the fields ask for. Raises `OptionError` if one is wrong."""
        models = _ticked(self._models) + [m for m in self._more.value.split(",") if m.strip()]
        if not models or not _ticked(self._dtypes):
            raise OptionError(f"Choose at least one {'dtype' if models else 'model'}.")
        sizes = re.findall(r"[^,;\s]+", self._sizes.value)
        # Typed prompts are one a line. Those that were given may hold line breaks.
        typed = self._prompt.value
        lines = [line for line in typed.split("\n") if line.strip()]
        fields = {
            "repeat": self._repeat.value,
            "prompts": self._prompts if typed == "\n".join(self._prompts) else lines,
            "dtypes": _ticked(self._dtypes),
            "batch_sizes": [int(size) if size.isdecimal() else size for size in sizes],
            "max_new_tokens": self._length.value,
            "device": self._device.value,
            "chat": self._chat.value,
        }
        return Grid(models, self._given | fields, self._metric)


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
