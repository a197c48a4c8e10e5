"""The explorer: an estimate whose batch, context, precision and card are on sliders."""

import contextlib
import functools
import threading
from typing import Any

import ipywidgets as widgets

from llmprof_magic import dryrun
from llmprof_magic.analysis.estimate.answer import Answer
from llmprof_magic.api.estimate import Estimate
from llmprof_magic.bench.estimate import with_progress
from llmprof_magic.bench.estimate.estimator import Estimator
from llmprof_magic.bench.estimate.options import EstimateOptions
from llmprof_magic.core import faults
from llmprof_magic.core.threads import Task
from llmprof_magic.data.devices import Device, checked_card, common_cards
from llmprof_magic.data.dry_runs import Batch, Outcome, Setup
from llmprof_magic.display.page import current_page
from llmprof_magic.display.progress import Progress
from llmprof_magic.display.widget import Link
from llmprof_magic.errors import LLMProfError, OptionError
from llmprof_magic.ipython.panel.kept import KeptPanel
from llmprof_magic.render.backends import html
from llmprof_magic.render.reports.estimate import card_of

_BATCH_SIZES = tuple(2**power for power in range(9))
_PROMPT_TOKENS = tuple(2**power for power in range(7, 18))
# Otherwise a slider would change its length with its label, under the pointer.
_STEADY_SLIDERS = "<style>.llmprof-explorer .widget-readout{min-width:10em;text-align:left}</style>"
_WAKING = "Starting torch in another process, which stays for five minutes after the last move."


class _Outdated(Exception):
    """A slider has moved since this answer was asked for."""


class Explorer(KeptPanel):
    """The panel. `result` is the `Estimate` that it shows, or None if that was refused."""

    def __init__(self, model: Any, like: object, options: EstimateOptions) -> None:
        if options.dtype[1:] or options.quantize[1:]:
            raise OptionError("The explorer starts from one dtype and one quantisation.")
        self.result: Estimate | None = None
        self._options = options
        self._wanted: EstimateOptions | None = None
        self._answering = threading.Lock()  # Never taken on the user's thread.
        self._card = widgets.HTML()
        self._link = Link(on_poll=self._resend)
        self._is_busy = False
        with_progress(functools.partial(self._warm_up, model, like))
        sliders = widgets.HBox(self._sliders, layout={"flex_flow": "row wrap", "max_width": "70em"})
        super().__init__([sliders, self._card, self._link, widgets.HTML(_STEADY_SLIDERS)])
        for slider in self._sliders:
            slider.observe(lambda _: self._ask(), "value")

    def _warm_up(self, model: Any, like: object, progress: Progress) -> None:
        estimator = self._estimator = Estimator(model, like, progress)
        options = self._options
        cards = [card for card in options.gpu if card] or [checked_card("T4")]
        start = cards[0]
        cards += [] if cards[1:] else common_cards()
        cards = sorted(dict.fromkeys(cards), key=lambda card: card.memory_bytes)
        longest = (estimator.model.positions or _PROMPT_TOKENS[-1]) - options.new_tokens + 1
        prompts = {min(tokens, max(longest, 1)) for tokens in _PROMPT_TOKENS}
        dtype = estimator.model.dtype if options.dtype[0] == "auto" else options.dtype[0]
        precision = (dtype, options.quantize[0])
        precisions = _precisions(precision, is_quantised=estimator.model.is_quantised)
        self._sliders = [
            _counts("Batch", {*_BATCH_SIZES}, options.batch_size),
            _counts("Prompt tokens", prompts, options.prompt_tokens),
            _slider("Precision", precisions, precision),
            _slider("Card", {_label(card): card for card in cards}, start),
        ]
        chosen = self._chosen()
        for dtype, quantize in precisions.values():  # So that each model is already built.
            with contextlib.suppress(LLMProfError):
                next(estimator.verdicts(chosen.replace(dtype=dtype, quantize=quantize)))
        self._show(estimator.answers(chosen)[0])

    def _chosen(self) -> EstimateOptions:
        rows, tokens, (dtype, quantize), card = (slider.value for slider in self._sliders)
        return self._options.replace(
            batch_size=rows, prompt_tokens=tokens, dtype=dtype, quantize=quantize, gpu=card
        )

    def _ask(self) -> None:
        """Answer on a thread, so that a drag's next position does not wait for this one."""
        self._wanted = wanted = self._chosen()
        self._is_busy = True
        self._link.polling = not current_page().shares_runtime
        Task("explorer", lambda: self._answer(wanted)).start()

    def _answer(self, wanted: EstimateOptions) -> None:
        searching = dryrun.for_a_search()

        def dry_run(setup: Setup, batch: Batch) -> Outcome:
            if wanted is not self._wanted:
                raise _Outdated
            return searching(setup, batch)

        with self._answering:
            if wanted is not self._wanted:
                return
            try:
                if not dryrun.residence.is_warm:
                    self._say(_WAKING)
                answer = next(self._estimator.verdicts(wanted))
                self._show(answer, is_pending=True)
                answer.add_limits(dry_run)
                self._show(answer)
            except _Outdated:
                return
            except LLMProfError as error:
                self._say(str(error))
            except Exception as error:
                self._say(faults.report("The explorer", error))
            if wanted is self._wanted:
                self._is_busy = False
                self._renew_static_card()

    def _show(self, answer: Answer, *, is_pending: bool = False) -> None:
        self.result = Estimate(answer)
        card = card_of(answer, is_pending=is_pending)
        self._card.value = str(html.render("card", card=card, chart=""))

    def _say(self, sentence: str) -> None:
        self.result = None
        self._card.value = str(html.render("progress", message=sentence))

    def _resend(self) -> None:
        """Answer the page's poll with the latest card. Colab may drop a thread's messages."""
        is_busy = self._is_busy
        self._card.send_state()
        self._link.polling = is_busy

    def _kept_forms(self) -> dict[str, str]:
        return {"text/html": self._card.value, "text/plain": str(self.result or "")}


def _label(card: Device) -> str:
    size = round(card.memory_bytes / 2**30)
    return card.name if card.name.endswith(("GB", "card")) else f"{card.name}, {size} GiB"


def _precisions(first: tuple[str, str | None], *, is_quantised: bool) -> dict[str, Any]:
    half = first[0] if first[0].endswith("16") else "float16"
    choices = [("float32", None), ("bfloat16", None), ("float16", None)]
    choices += [(half, "int8"), (half, "nf4")]  # type: ignore[list-item]
    named = {quantize or dtype: (dtype, quantize) for dtype, quantize in [*choices, first]}
    return {"as stored": first} if is_quantised else named


def _counts(title: str, counts: set[int], value: int) -> Any:
    return _slider(title, {f"{count:,}": count for count in sorted(counts | {value})}, value)


def _slider(title: str, choices: dict[str, Any], value: object) -> Any:
    return widgets.SelectionSlider(
        description=title,
        options=list(choices.items()),
        value=value,
        style={"description_width": "7.5em"},
        layout={"width": "34em", "max_width": "100%"},
    )
