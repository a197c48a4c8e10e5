"""The folds of a card for several models, and for the turns of a conversation."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.analysis.run.models import model_rows
from llmprof_magic.analysis.run.turns import turns_of
from llmprof_magic.data.metrics import heading_of
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.units import counted, printable, show
from llmprof_magic.render.spec.report import Fold, Table, joined

_MAX_ROWS = 8
_TURN_COLUMNS = (
    "gap_s",
    "prompt_tokens",
    "new_prompt_tokens",
    "repeated_tokens",
    "cached_tokens",
    "ttft_s",
    "output_tokens",
    "latency_s",
)


def model_folds(analysis: Analysis) -> Iterator[Fold]:
    if len(models := model_rows(analysis)) > 1:
        longest = sorted(models, key=lambda row: -(row["duration_s"] or 0))[:_MAX_ROWS]
        body = [_model_cells(row) for row in models if row in longest]
        header = ["Model", "Work", "Speed", "Time"]
        header += ["Weights"] * any(cells[-1] for cells in body)  # A server's are unknown.
        table = Table.of(header, [cells[: len(header)] for cells in body], words=3)
        rest = f"The {_MAX_ROWS} longest of {len(models):,}; the result's `.models` has them all."
        yield Fold("Models", is_open=True, table=table, notes=[rest] * (len(models) > _MAX_ROWS))
    if turns := turns_of(analysis):
        keys = [key for key in _TURN_COLUMNS if any(row[key] for row in turns)]
        numbered = list(enumerate(turns, 1))
        if is_cut := len(turns) > _MAX_ROWS:
            del numbered[_MAX_ROWS // 2 : -_MAX_ROWS // 2]
        body = [[str(n), *(_cell(key, row) for key in keys)] for n, row in numbered]
        table = Table.of(["Turn", *map(heading_of, keys)], body)
        rest = f"The first and last of {len(turns):,} turns; the result's `.requests` has them all."
        yield Fold("Turns", is_open=True, table=table, notes=[rest] * is_cut)


def _cell(key: str, row: Mapping[str, Any]) -> str:
    return "" if row[key] is None else show(key, row[key])


def _model_cells(row: Mapping[str, Any]) -> list[str]:
    if row["audio_s"]:
        work = f"{_cell('audio_s', row)} of audio"
        speed = f"real-time factor {_cell('real_time_factor', row)}"
    elif row["requests"]:
        tokens = row["output_tokens"] and f"{row['output_tokens']:,} tokens out"
        work = joined(counted(row["requests"], "request"), tokens, by=", ")
        speed = _cell("output_tokens_per_s", row)
    else:
        passes = f"{row['forward_calls']:,} pass{'es' * (row['forward_calls'] > 1)}"
        tokens = row["prompt_tokens"] and f"{row['prompt_tokens']:,} tokens in"
        work = joined(passes, tokens, by=", ")
        speed = _cell("input_tokens_per_s", row).replace("tok", "input tok")
    name = printable(Model(row["model"]).short_name, 60)
    return [name, work, speed, _cell("duration_s", row), _cell("weights_bytes", row)]
