"""The report of one run: its card, its timeline, and the sections of its saved page."""

from __future__ import annotations

import contextlib
import math
import statistics
import textwrap
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.deep.layers import typical_steps
from llmprof_magic.analysis.deep.roofline import roofline_of, workload_of
from llmprof_magic.analysis.findings import for_card
from llmprof_magic.analysis.findings.memory import stale_holders
from llmprof_magic.analysis.functions.tree import Functions
from llmprof_magic.analysis.memory.breakdown import breakdown
from llmprof_magic.analysis.metrics.cards import cards_of
from llmprof_magic.analysis.metrics.children import children_did_the_work
from llmprof_magic.analysis.metrics.intervals import Interval, covered_s, union
from llmprof_magic.analysis.metrics.loading import LOAD_PARTS
from llmprof_magic.analysis.metrics.tokens import timed
from llmprof_magic.analysis.notes.run import caveats, missing_sensors
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.analysis.run.lines import line_rows
from llmprof_magic.analysis.run.models import model_rows
from llmprof_magic.analysis.run.processes import process_rows
from llmprof_magic.analysis.run.repeats import run_rows
from llmprof_magic.data.channels import QUANTITIES
from llmprof_magic.data.holders import code_to_free
from llmprof_magic.data.metrics import METRICS, title_of
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Recording, Snapshot
from llmprof_magic.data.recovery import has_readings
from llmprof_magic.data.units import MIB, counted, listed, printable, show
from llmprof_magic.errors import LLMProfError
from llmprof_magic.render.backends import html
from llmprof_magic.render.charts.folding import is_about_gpus
from llmprof_magic.render.charts.load import limits_of
from llmprof_magic.render.charts.timeline import timeline_of
from llmprof_magic.render.reports import roofline
from llmprof_magic.render.reports.headline import headline_of, live_headline, load_in_words
from llmprof_magic.render.reports.layers import traced_sections
from llmprof_magic.render.reports.models import model_folds
from llmprof_magic.render.reports.processes import SHARED_PAGES, process_folds
from llmprof_magic.render.reports.replay import ReplayView
from llmprof_magic.render.reports.tiles import cards_table, estimate_note, one_row, tiles_of
from llmprof_magic.render.reports.tokens import MAX_TOKENS, coloured_text
from llmprof_magic.render.spec.listing import (
    energy_is_rough,
    listing_of,
    marked_if_rough,
)
from llmprof_magic.render.spec.memory import chart_of
from llmprof_magic.render.spec.plots import GREEN, ORANGE, PlotGrid
from llmprof_magic.render.spec.report import MAX_FINDINGS, Card, Fold, Table, Tile, joined
from llmprof_magic.render.spec.totals import summed_title

if TYPE_CHECKING:
    import pandas as pd

_LONGEST_LABEL = 120
_MAX_SPANS = 8
_MAX_VRAM_TILES = 2
_NO_TOKENS = (
    "No tokens: none of the supported engines ran. For another engine, wrap its iterator of tokens "
    "in `llmprof_magic.stream`. For a plain torch module, pass it to `llmprof_magic.watch`."
)
# These notes explain the headline figures, so they are shown directly below them.
_NOTES_ABOVE = (
    "crashed",
    "fell_behind",
    "other_concurrency",
    "requests_unsent",
    "requests_unread",
    "at_cap",
    "requests_failed",
    "timed_out",
    "no_slo_met_pct",
    "engine_unseen",
    "children_unfollowed",
    "ranks_same_answer",
    "ranks_added",
    "server_metrics",
    "hook_missing",
    "not_traced",
    "no_kernels",
    "not_counted",
    "no_ttft_s",
    "forward_called_directly",
)
# These notes are about details of the measurement, so they are folded. All others stay in view.
_NOTES_FOLDED = ("energy_rough", "drawn_while_busy", "sampling_stalled", "children_brief")
_INTERVAL_COLUMNS = (
    "duration_s",
    "gpu_energy_j",
    "cpu_energy_j",
    "cpu_energy_estimate_j",
    "vram_peak_bytes",
    "torch_peak_bytes",
    "ram_peak_bytes",
    "children_ram_peak_bytes",
)


class RunReport:
    def __init__(self, analysis: Analysis, *, dated: bool = False) -> None:
        self._dated = dated or analysis.recording.status == "crashed"
        self._analysis = analysis
        self._recording = analysis.recording

    def card(self) -> Card:
        analysis = self._analysis
        recording = self._recording
        date = started(recording) if self._dated else ""
        if recording.status == "crashed" and not has_readings(recording):
            reasons = [note.message for note in recording.coded_notes]
            title = printable(recording.label, _LONGEST_LABEL)
            return Card(title, state=_state(recording), subtitle=date, notes_above=reasons)
        functions = Functions(analysis)
        found = for_card(analysis, MAX_FINDINGS)
        notes = [note for note in caveats(analysis) if note.code not in dict(found)]
        headline = headline_of(analysis, functions, found)
        advice = [finding.message for finding in found if finding.message != headline]
        leads_with_advice = len(advice) < len(found)
        tiles, more_tiles = tiles_of(analysis)
        load = load_in_words(analysis)
        memory = chart_of(breakdown(analysis)) if recording.out_of_memory else None
        intervals = _interval_fold(analysis)
        folds = [
            Fold("More figures", tiles=more_tiles),
            Fold("Each GPU", table=cards_table(analysis)),
            Fold(
                "More advice" if leads_with_advice else "Advice",
                is_open=recording.out_of_memory or not leads_with_advice,
                findings=advice,
            ),
            Fold("What filled the memory", is_open=True, memory=memory),
            Fold("Where the time went", is_open=True, listing=listing_of(analysis, functions)),
            *model_folds(analysis),
            Fold("Layers and operators", is_open=True, sections=traced_sections(analysis)),
            intervals,
            *process_folds(analysis, intervals.notes),
            Fold("Notes", notes=[note.message for note in notes if note.code in _NOTES_FOLDED]),
            _unmeasured(analysis, notes),
        ]
        return Card(
            title=printable(recording.label, _LONGEST_LABEL),
            state=_state(recording),
            subtitle=joined(date, _model_and_hardware(recording)),
            headline=headline,
            headline_colour=ORANGE if leads_with_advice else GREEN,
            tiles=tiles,
            code=line_that_frees(recording),
            notes_above=[note.message for note in notes if note.code in _NOTES_ABOVE],
            chart_in_words=[*_gpu_lines(analysis), *_core_lines(analysis)],
            notes_below=[
                *([load] if load and load != headline else []),
                *limits_of(analysis),
                *estimate_note(analysis),
                *(n.message for n in notes if n.code not in (*_NOTES_ABOVE, *_NOTES_FOLDED)),
            ],
            folds=[fold for fold in folds if not fold.is_empty],
        )

    def plots(self, points: int) -> PlotGrid:
        return timeline_of(self._recording, points)

    def sections(self) -> dict[str, Markup]:
        analysis = self._analysis
        recording = self._recording
        summary = [
            {"figure": analysis.metrics[key].title, "key": key, "value": show(key, value)}
            for key, value in analysis.summary.items()
            if value is not None
        ]
        environment = {"started_at": recording.started_at} | recording.environment
        environment |= {f"tag {key}": value for key, value in recording.tags.items()}
        facts = [
            {"fact": title_of(key), "value": html.cell_text(key, value)}
            for key, value in environment.items()
            if value
        ]
        steps = typical_steps(recording)
        sections = {}
        if analysis.summary["output_tokens"]:
            sections["Token by token"] = ReplayView(analysis).html()
            with contextlib.suppress(LLMProfError):  # The replay says why there is no text.
                sections["Tokens"] = Markup(coloured_text(analysis, None, MAX_TOKENS).html)
        if not recording.out_of_memory:  # In that case the card already shows it.
            sections["Memory"] = html.render("memory", memory=chart_of(breakdown(analysis)))
        if roof := recording.calibration:  # Only after `explain`: saving never measures anything.
            with contextlib.suppress(LLMProfError):
                sections["Roofline"] = roofline.html_of(roofline_of(workload_of(analysis), roof), 2)
        return sections | {
            "Summary": html.records(summary, words=2),
            "GPUs": html.records([_with_metric_keys(gpu.row()) for gpu in analysis.gpus]),
            "Runs": html.records(run_rows(analysis) if recording.runs else []),
            "Requests": html.records(analysis.request_rows),
            "Lines": html.records(line_rows(analysis), words=2),
            "Functions": html.records(Functions(analysis).rows, words=2),
            "Models": html.records(model_rows(analysis), words=2),
            "Processes": html.records(
                process_rows(analysis) if recording.processes else [], words=3
            ),
            "Layers": html.records([row for step in steps for row in step.layers], words=2),
            "Operators": html.records([row for step in steps for row in step.operators], words=3),
            "Spans": html.records(analysis.span_rows),
            "Environment": html.records(facts, words=2),
        }

    def table(self) -> pd.DataFrame:
        return tables.samples(self._recording)

    def runs(self) -> dict[str, Analysis]:
        return {self._recording.label: self._analysis}

    def saved(self) -> tuple[Recording, str, Any]:
        return self._recording, "summary", self._analysis.summary


def _with_metric_keys(row: Mapping[str, Any]) -> dict[str, Any]:
    """Give back the prefix that a GPU's row drops, so that its figures have their usual names."""
    return {f"gpu_{key}" if f"gpu_{key}" in METRICS else key: row[key] for key in row}


def line_that_frees(recording: Recording) -> str:
    """After running out of memory, return the code that gets it back."""
    holders = stale_holders(recording)
    if holders or (recording.traceback_bytes or 0) >= MIB:
        return code_to_free(holders, releases_all=True)
    return ""


def _interval_fold(analysis: Analysis) -> Fold:
    """Return a row for each phase and for each name of a span. The user's own spans are shown."""

    def cell(row: Mapping[str, Any], key: str) -> str:
        is_rough = key == "cpu_energy_estimate_j" or (key.endswith("_j") and energy_is_rough(row))
        return marked_if_rough(key, row[key], is_rough and bool(row[key]))

    by_name: dict[str, list[Interval]] = {}
    for span in analysis.recording.spans:
        if span.kind == "user":
            interval = Interval(span.start_s, span.end_s, span.counters)
            by_name.setdefault(span.name, []).append(interval)
    longest = sorted(by_name, key=lambda name: -covered_s(by_name[name]))[:_MAX_SPANS]
    spans = [
        {
            "name": printable(name, 60) + (f" ({len(each):,} times)" if each[1:] else ""),
            "duration_s": covered_s(each),
            "energy_rough": analysis.is_brief(each),
            **analysis.over(union(each)),
        }
        for name, each in by_name.items()
        if name in longest
    ]
    phases = [] if analysis.recording.traffic else analysis.phase_rows  # Under load they overlap.
    rows = phases + spans
    keys = [key for key in _INTERVAL_COLUMNS if any(row[key] is not None for row in rows)]
    if not children_did_the_work(analysis.recording):
        keys = [key for key in keys if key != "children_ram_peak_bytes"]
    if "torch_peak_bytes" in keys and analysis.summary["vram_cached_bytes"]:
        keys = [key for key in keys if key != "vram_peak_bytes"]  # It would show only the cache.
    body = [[row["name"], *(cell(row, key) for key in keys)] for row in rows]
    kind = "Phase" if not spans else "Phase or span" if phases else "Span"
    notes = [SHARED_PAGES] if spans and "children_ram_peak_bytes" in keys else []
    parts_s = {part: analysis.summary[f"load_{part}_s"] or 0 for part in LOAD_PARTS}
    if parts := [f"{part} {show('_s', s)}" for part, s in parts_s.items() if s >= 0.005]:
        notes.append(f"Loading: {', '.join(parts)}.")
    if len(by_name) > _MAX_SPANS:
        shown = f"The {_MAX_SPANS} longest of {len(by_name):,} spans"
        notes.append(f"{shown}; the result's `.spans` has them all.")
    titles = [summed_title(analysis, key, title_of(key)) for key in keys]
    title = "Phases" if not spans else "Phases and spans" if phases else "Spans"
    return Fold(title, is_open=bool(spans), table=Table.of([kind, *titles], body), notes=notes)


def _unmeasured(analysis: Analysis, notes: list[Note]) -> Fold:
    recording = analysis.recording
    titles = [title for quantity, title in QUANTITIES.items() if quantity in recording.missing]
    reasons = [note.message for note in missing_sensors(recording)]
    is_explained = any(note.code in ("children_unfollowed", "engine_unseen") for note in notes)
    if not (recording.calls or recording.passes or is_explained):
        titles.append("token")
        reasons.append(_NO_TOKENS)
    return Fold(f"No {listed(titles, 'or')} readings", notes=reasons)


def started(recording: Recording) -> str:
    """Return when a run began, in this machine's time zone."""
    if not recording.started_at:
        return ""
    return f"{datetime.fromisoformat(recording.started_at).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _state(recording: Recording) -> str:
    if recording.out_of_memory:
        return "out of memory"
    if recording.status == "error" and recording.error:
        return printable(f"stopped by {recording.error}", _LONGEST_LABEL)
    return "" if recording.status == "ok" else recording.status


def hardware_of(recording: Recording) -> str:
    names = [gpu.name for gpu in cards_of(recording).counted]
    hardware = [
        f"{names.count(name)} \N{MULTIPLICATION SIGN} {name}" if names.count(name) > 1 else name
        for name in dict.fromkeys(names)
    ]
    if cores := recording.cpu_limit_cores:
        hardware.append(counted(cores, "CPU core"))
    return ", ".join(hardware)


def _model_and_hardware(recording: Recording) -> str:
    ran = [recording.models[work.model] for work in (recording.calls or recording.passes)[:1]]
    parts = []
    for model in ran or recording.models[-1:]:
        name = None if model.short_name == recording.label else model.short_name
        parts.append(joined(name, model.dtype, model.device, by=", "))
    others = [model.short_name for model in recording.models_run() if model not in ran]
    if others := [*dict.fromkeys(others)]:
        parts.append(f"with {listed(others) if len(others) < 3 else counted(len(others), 'other')}")
    return printable(joined(*parts, hardware_of(recording)), 2 * _LONGEST_LABEL)


def _gpu_lines(analysis: Analysis) -> Iterator[str]:
    for gpu in analysis.gpus:
        if len(analysis.counted_gpus) > 1 and gpu in analysis.counted_gpus:
            continue  # The table of cards has it.
        row = gpu.row()
        parts = [
            f"{title} {show(peak, row[peak])}"
            + (f" of {show(limit, row[limit])} ({show(share, row[share])})" if row[limit] else "")
            for title, peak, limit, share in (
                ("peak VRAM", "vram_peak_bytes", "vram_total_bytes", "vram_peak_pct"),
                ("peak power", "power_peak_w", "power_limit_w", "power_peak_pct"),
            )
            if row[peak] is not None
        ]
        if cached := gpu.cached_bytes:
            parts.insert(1, f"of which {show('_bytes', cached)} only cached")
        yield ", ".join([f"GPU {row['index']}: {printable(row['name'], 80)}", *parts])


def _core_lines(analysis: Analysis) -> list[str]:
    track = analysis.recording.tracks.get("system")
    means = [
        f"{name.removesuffix('_pct')} {mean:.0f}%"
        for name in (track.names if track else [])
        if name.startswith("core")
        and (mean := analysis.series(name).mean(analysis.recording.wall_s)) is not None
    ]
    line = f"Load by core: {', '.join(means)}"
    return textwrap.wrap(line, 96, subsequent_indent="  ") if means else []


def live_card(snapshot: Snapshot) -> Card:
    """Return the head of a run in progress, with its latest readings."""
    recording = snapshot.recording
    tiles = [Tile(title_of("wall_s"), f"{recording.wall_s:.1f} s", "so far")]
    calls = [*recording.calls[-50:], *snapshot.unfinished.calls]
    if recording.traffic:
        tiles.append(Tile("In flight or due", f"{len(snapshot.unfinished.executions):,}"))
        if latest_s := [each.duration_s for each in recording.executions[-20:]]:
            value = show("_s", statistics.median(latest_s))
            tiles.append(Tile(title_of("latency_s"), value, f"median of last {len(latest_s)}"))
    elif stepped := [call for call in calls if call.step_ends_s]:
        call = max(stepped, key=lambda call: call.start_s)
        longest = timed(call, max(call.requests, key=lambda request: request.output_tokens))
        for key, seconds in (("ttft_s", longest.ttft_s), ("tpot_s", longest.tpot_s)):
            if seconds is not None:
                tiles.append(Tile(title_of(key), show(key, seconds), "latest request"))
    columns = {"CPU": "cpu_pct", "RAM": "ram_bytes", "CPU power": "cpu_power_w"}
    if children_did_the_work(recording):
        columns = {"Children's CPU": "children_cpu_pct", "Children's RAM": "children_ram_bytes"}
        columns["CPU power"] = "cpu_power_w"
    in_server = {"Running in server": "server_running", "Waiting in server": "server_waiting"}
    tiles += _latest_tiles(recording, in_server)
    if is_about_gpus(recording, cards_of(recording)):
        tiles += _live_gpu_tiles(recording)
    tiles += _latest_tiles(recording, columns)
    return Card(
        title=printable(recording.label, _LONGEST_LABEL),
        state="running",
        subtitle=_model_and_hardware(recording),
        headline=live_headline(snapshot),
        tiles=one_row(tiles),
    )


def _latest_tiles(recording: Recording, columns: Mapping[str, str]) -> list[Tile]:
    return [
        Tile(title, show(column, value), "of one core" * column.endswith("cpu_pct"))
        for title, column in columns.items()
        if (value := latest(recording, column)) is not None
    ]


def _live_gpu_tiles(recording: Recording) -> Iterator[Tile]:
    gpus = cards_of(recording).counted
    columns = ((gpu, latest(recording, f"{gpu.prefix}vram_bytes")) for gpu in gpus)
    known = [(gpu, value) for gpu, value in columns if value is not None]
    if len(known) > _MAX_VRAM_TILES:
        total = show("_bytes", sum(value for _, value in known))
        yield Tile("VRAM", total, f"total of {len(known)} cards")
    else:
        for gpu, value in known:
            title = f"VRAM, GPU {gpu.index}" if recording.gpus[1:] else "VRAM"
            limit = gpu.vram_total_bytes
            yield Tile(title, show("_bytes", value), f"of {show('_bytes', limit)}" if limit else "")
    for title, name in (("GPU power", "power_w"), ("GPU utilisation", "util_pct")):
        if values := [v for gpu in gpus if (v := latest(recording, gpu.prefix + name)) is not None]:
            is_mean = name == "util_pct"
            detail = (
                f"{'mean' if is_mean else 'total'} of {len(values)} cards" if values[1:] else ""
            )
            yield Tile(title, show(name, sum(values) / (len(values) if is_mean else 1)), detail)


def latest(recording: Recording, column: str) -> float | None:
    """Return a column's newest reading, unless the last three readings all failed."""
    track = recording.track_of(column)
    values = track.series(column, max(len(track) - 3, 0))[1].tolist() if track else []
    return next((value for value in reversed(values) if math.isfinite(value)), None)
