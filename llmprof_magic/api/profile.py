"""The result of a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llmprof_magic import dryrun
from llmprof_magic.analysis import tables
from llmprof_magic.analysis.deep.layers import typical_steps
from llmprof_magic.analysis.findings import Finding, findings
from llmprof_magic.analysis.memory.breakdown import Breakdown, breakdown
from llmprof_magic.analysis.memory.forecast import forecast
from llmprof_magic.analysis.memory.out_of_memory import largest_batch
from llmprof_magic.analysis.notes.run import all_notes
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.api.estimate import Forecast
from llmprof_magic.api.explanation import Explanation, explain
from llmprof_magic.api.replay import Replay
from llmprof_magic.api.result import Result
from llmprof_magic.data.dry_runs import Batch
from llmprof_magic.data.lines import SourceLine
from llmprof_magic.data.recording import Recording, Status
from llmprof_magic.options import checked_count
from llmprof_magic.render.backends import drawing, html
from llmprof_magic.render.reports.run import RunReport
from llmprof_magic.render.reports.tokens import MAX_TOKENS, ColouredText, coloured_text
from llmprof_magic.render.spec.memory import chart_of

if TYPE_CHECKING:
    import pandas as pd
    from bokeh.models import Column

_PLOT_POINTS = 20_000
_CARD_KEYS = (
    "name",
    "weights_bytes",
    "kv_cache_bytes",
    "other_bytes",
    "context_bytes",
    "held_before_bytes",
    "activations_bytes",
    "allocator_slack_bytes",
    "other_processes_bytes",
    "unattributed_bytes",
    "peak_bytes",
    "limit_bytes",
)


class Memory(dict[str, Any]):
    """Sizes in bytes, by name. A notebook shows them as a stacked chart against the limit."""

    def __init__(self, memory: Breakdown) -> None:
        cards = {
            device: {key: getattr(card, key) for key in _CARD_KEYS}
            for device, card in memory.by_device.items()
        }
        super().__init__(memory._asdict(), by_device=cards)
        self._memory = memory

    def _repr_html_(self) -> str:
        return str(html.render("memory", memory=chart_of(self._memory)))


class Profile(Result):
    """What was measured in one run. It holds plain data, and pickles.

    A value that was not measured is None (NaN in a table), and `notes` says why. Mappings and
    tables are copies: changing one does not change the profile.
    """

    _data: Recording
    _typed_source: Sequence[SourceLine] = ()
    """The code with its strings. It is kept out of the recording, so no file or pickle has it."""

    def __init__(self, recording: Recording) -> None:
        self._data = recording

    @cached_property
    def _analysis(self) -> Analysis:
        return Analysis(self._data)

    @cached_property
    def _advised(self) -> Analysis:
        """The analysis, once a run that ran out of memory knows which batch should fit."""
        failed = self._data.failed_allocation
        if failed and failed.largest_batch is None and dryrun.has_room():
            failed.largest_batch = largest_batch(self._analysis, dryrun.for_a_search())
        return self._analysis

    def _report(self) -> RunReport:
        return RunReport(self._advised)

    def _shown_report(self) -> RunReport:
        recording = self._advised.recording
        typed = with_typed_source(recording, self._typed_source)
        return self._report() if typed is recording else RunReport(Analysis(typed))

    @property
    def label(self) -> str:
        """The run's name in charts and tables."""
        return self._data.label

    @label.setter
    def label(self, label: str) -> None:
        self._data.label = str(label)

    @property
    def status(self) -> Status:
        """How the run ended: "ok", "error", "interrupted" or "crashed"."""
        return self._data.status

    @property
    def summary(self) -> dict[str, Any]:
        """The run's figures. Every key is always present, and its suffix is its unit."""
        return dict(self._analysis.summary)

    @property
    def tags(self) -> dict[str, Any]:
        """The tags that were given with `--tag` or `tags=`."""
        return dict(self._data.tags)

    @property
    def notes(self) -> list[str]:
        """Sentences that say what could not be measured, and what is only approximate."""
        return [note.message for note in all_notes(self._analysis)]

    @property
    def note_codes(self) -> list[str]:
        """The code of each of `notes`. Programs should test these, as the wording may change."""
        return [note.code for note in all_notes(self._analysis)]

    @property
    def environment(self) -> dict[str, Any]:
        """The hardware and the versions of the software."""
        return {"started_at": self._data.started_at} | self._data.environment

    @property
    def samples(self) -> pd.DataFrame:
        """A row per host sample, with each GPU's nearest reading."""
        return tables.samples(self._data)

    @property
    def gpus(self) -> pd.DataFrame:
        """A row per watched GPU: its limits, peaks, energy and throttling."""
        return tables.gpus(self._analysis)

    @property
    def lines(self) -> pd.DataFrame:
        """A row per statement of the cell or script that ran: its time, memory, energy, tokens."""
        return tables.lines(self._analysis)

    @property
    def functions(self) -> pd.DataFrame:
        """A row per node of the call tree, in tree order. All but `self_s` include the callees."""
        return tables.functions(self._analysis)

    @property
    def models(self) -> pd.DataFrame:
        """A row per model that ran: its time, requests, forward passes, tokens and weights."""
        return tables.models(self._analysis)

    @property
    def processes(self) -> pd.DataFrame:
        """A row per process, this one first: its rank, CPU time, peaks of memory and tokens."""
        return tables.processes(self._analysis)

    @property
    def layers(self) -> pd.DataFrame:
        """With `--deep`, a row per phase and module: its time in a step, without its children."""
        return tables.layers(self._data)

    @property
    def operators(self) -> pd.DataFrame:
        """With `--deep`, a row per phase and operator: its time in a step, on the GPU if any."""
        steps = typical_steps(self._data)
        return tables.operators([row for step in steps for row in step.operators])

    @property
    def spans(self) -> pd.DataFrame:
        """A row per `span`, with its time, peaks and energy."""
        return tables.spans(self._analysis)

    @property
    def phases(self) -> pd.DataFrame:
        """A row each for load, prefill and decode, where they occurred: time, peaks and energy."""
        return tables.phases(self._analysis)

    @property
    def requests(self) -> pd.DataFrame:
        """A row per sequence that `generate` returned: its counts, TTFT, TPOT and latency."""
        return tables.requests(self._analysis)

    @property
    def steps(self) -> pd.DataFrame:
        """A row per prefill, per decoding step, and per forward pass outside a generation."""
        return tables.steps(self._analysis)

    @property
    def runs(self) -> pd.DataFrame:
        """A row per measured run: its time and its token figures."""
        return tables.runs(self._analysis)

    @property
    def warmups(self) -> pd.DataFrame:
        """A row per warm-up, as in `runs`. The first is the cold run."""
        return tables.runs(self._analysis.warmup)

    @property
    def memory(self) -> Memory:
        """Where the memory went at its peak, in bytes. A notebook shows it as a stacked chart."""
        return Memory(breakdown(self._analysis))

    @property
    def findings(self) -> list[Finding]:
        """Likely causes of a slow run, most serious first. Each has a `code` and a `message`."""
        return findings(self._advised)

    def metrics(self) -> dict[str, float]:
        """Return the summary's measured figures as floats, for an experiment tracker."""
        return {key: float(value) for key, value in self.summary.items() if value is not None}

    def forecast(self, batch_size: int, prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
        """Forecast another batch: exact `kv_cache_bytes`, estimated `peak_bytes`, and `fits`."""
        rows = checked_count("batch_size", batch_size)
        prompt = checked_count("prompt_tokens", prompt_tokens)
        new = checked_count("new_tokens", new_tokens)
        batch = f"batch size {rows:,}, {prompt:,} prompt tokens and {new:,} new"
        return Forecast(forecast(self._analysis, Batch(rows, prompt, new), dryrun.dry_run), batch)

    def explain(self) -> Explanation:
        """Say whether memory, compute or overhead bounds this run, on a roofline.

        The first call benchmarks the device for a few seconds, and the profile keeps the outcome.
        """
        return explain(self._analysis)

    def replay(self, tokenizer: Any = None, *, request: int | None = None) -> Replay:
        """Return a slider through one row of `requests`, token by token."""
        return Replay(self._data, request, tokenizer=tokenizer)

    def show_tokens(self, tokenizer: Any = None, *, limit: int | None = MAX_TOKENS) -> ColouredText:
        """Return the generated text, coloured by each token's latency.

        Args:
            tokenizer: One for all requests, or a mapping from model names to tokenizers. The
                default is the model's own, if it is on this machine: nothing is downloaded.
            limit: The most tokens to show; None for all.
        """
        return coloured_text(self._analysis, tokenizer, limit)

    def plot(self) -> Column:
        """Return the chart as a Bokeh layout, with one figure per panel."""
        return drawing.bokeh_layout(self._report().plots(_PLOT_POINTS))


def with_typed_source(recording: Recording, source: Sequence[SourceLine]) -> Recording:
    """Return a recording whose code has its strings. It may be shown, but never saved."""
    # With --no-text the recording has no code, and none is shown.
    if recording.source and source and list(source) != recording.source:
        return replace(recording, source=list(source))
    return recording


def show_as_typed(profile: Profile, source: Sequence[SourceLine]) -> None:
    """Give the card in this notebook the code with its strings."""
    profile._typed_source = source


def recording_of(profile: Profile) -> Recording:
    return profile._data
