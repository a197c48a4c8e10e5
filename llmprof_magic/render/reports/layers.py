"""The sections of a card that show traced steps."""

from collections.abc import Mapping, Sequence
from typing import Any

from llmprof_magic.analysis.deep.layers import TypicalStep, layers_side_by_side, typical_steps
from llmprof_magic.analysis.deep.step_verdict import main_step, seconds_by_category, verdict_on_step
from llmprof_magic.analysis.findings.waiting import contention_first
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.metrics import heading_of
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import printable, show
from llmprof_magic.render.spec.icicle import icicle_of
from llmprof_magic.render.spec.report import Section, Table

_SIZES = ("weights_bytes", "activations_bytes")
_MAX_MODELS = 2
_MAX_LAYERS = 3
_MAX_COMPARED_LAYERS = 8
_MAX_COMPARED_ROWS = 5


def traced_sections(analysis: Analysis) -> list[Section]:
    steps = typical_steps(analysis.recording)
    main = main_step(analysis)
    models = list(dict.fromkeys([main.model, *(step.model for step in steps)])) if main else []
    sections: list[Section] = []
    for model in models[:_MAX_MODELS]:
        own = [step for step in steps if step.model == model]
        layers = largest_layers(own)
        notes = []
        if layers and not analysis.recording.calibration:
            notes.append(
                "The result's `.explain` method compares these layers with the device's roofline."
            )
        if len(models) > _MAX_MODELS:
            notes.append(f"{len(models)} models were traced; the result's `.layers` has them all.")
        step = main if main and main.model == model else own[-1]
        categories = category_table({step.phase: step.operators for step in own})
        verdict = verdict_on_step(analysis, step)
        sections.append(
            Section(
                f"Inside a step of {model}" if models[1:] else "Inside a step",
                verdict if sections else contention_first(analysis, verdict),
                [icicle_of(step) for step in own if step.layers],
                list(filter(None, [layers, categories])),
                " ".join(notes),
            )
        )
    return sections


def largest_layers(steps: Sequence[TypicalStep]) -> Table | None:
    rows = [
        row
        for step in steps
        for row in sorted(step.layers, key=lambda row: -row["duration_s"])[:_MAX_LAYERS]
    ]
    columns = ["duration_s", "share_pct"]
    columns += [key for key in _SIZES if any(row[key] for row in rows)]
    # The bandwidth stands in for the share of the roofline until the device has been measured.
    columns += [key for key in ("roof_pct", "bytes_per_s") if any(row[key] for row in rows)][:1]
    body = [
        [row["phase"], _name(row["module"]), *(show(k, row[k]) if row[k] else "" for k in columns)]
        for row in rows
    ]
    return Table.of(["Phase", "Largest layers", *map(heading_of, columns)], body, words=2)


def _name(module: str) -> str:
    return printable(module, 70) or "(the model itself)"


def category_table(operators: Mapping[str, Sequence[Mapping[str, Any]]]) -> Table | None:
    """Return a row for each category of operator, and a column for each heading."""
    columns = [seconds_by_category(rows) for rows in operators.values()]
    body = [
        [category, *(_time_and_share(column.get(category, 0), column) for column in columns)]
        for category in dict.fromkeys(name for column in reversed(columns) for name in column)
    ]
    return Table.of(["Operators", *operators], body)


def _time_and_share(seconds: float, column: Mapping[str, float]) -> str:
    return f"{show('_s', seconds)} ({seconds / sum(column.values()):.0%})" if seconds else ""


def compared_sections(recordings: Mapping[str, Recording]) -> list[Section]:
    """Return the layers that differ most, if two rows or more have layers."""
    found = layers_side_by_side(recordings)
    labels = [label for label in recordings if any(label in row for row in found.values())]
    labels = labels[:_MAX_COMPARED_ROWS]
    if len(labels) < 2:
        return []
    steps_s = {
        phase: max(
            sum(row.get(label, 0) for key, row in found.items() if key[0] == phase)
            for label in labels
        )
        for phase, _ in found
    }

    def spread(key: tuple[str, str]) -> float:
        seconds = [found[key].get(label, 0.0) for label in labels]
        return (max(seconds) - min(seconds)) / (steps_s[key[0]] or 1)

    def cell(row: dict[str, float], label: str) -> str:
        if label not in row:
            return ""
        first = row.get(labels[0]) if label != labels[0] else None
        ratio = f" ({row[label] / first:.2f}\N{MULTIPLICATION SIGN})" if first else ""
        return show("_s", row[label]) + ratio

    keys = sorted(found, key=spread, reverse=True)[:_MAX_COMPARED_LAYERS]
    keys.sort(key=lambda key: key[0])
    body = [[key[0], _name(key[1]), *(cell(found[key], label) for label in labels)] for key in keys]
    table = Table.of(["Phase", "Layer", *(printable(label, 30) for label in labels)], body, words=2)
    note = "Few steps were traced, so a small difference may be noise. `.layers` has every layer."
    return [Section("The layers that differ most", "", [], list(filter(None, [table])), note)]
