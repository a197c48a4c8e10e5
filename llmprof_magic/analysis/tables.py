"""The recording as DataFrames. pandas is imported only when somebody asks for one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from llmprof_magic.analysis.contrast import FIGURE_KEYS, RATIO_KEYS, Contrast
from llmprof_magic.analysis.figures import REQUEST_KEYS, SPAN_KEYS, Analysis
from llmprof_magic.analysis.gpu import CardReadings
from llmprof_magic.analysis.runs import RUN_KEYS, run_rows
from llmprof_magic.analysis.series import nearest, power_estimate
from llmprof_magic.recording.model import Gpu, Recording
from llmprof_magic.recording.units import scale_for

if TYPE_CHECKING:
    import pandas as pd

_FIRST = ["cpu_pct", "ram_bytes", "system_cpu_pct", "system_ram_bytes"]
_STEP_KEYS = ["call", "phase", "start_s", "duration_s", "tokens", "output_tokens"]


def is_curve(column: str) -> bool:
    """Counters and marks serve the summary, and would mislead as curves."""
    return not column.endswith(("_mark_bytes", "_energy_j", "children_cpu_s"))


def samples(recording: Recording) -> pd.DataFrame:
    """A row per host sample, with every other track's nearest reading, if one is near."""
    host = recording.tracks.get("host")
    t_s = host.times() if host else np.empty(0)
    columns = {"t_s": t_s} | {name: np.full(len(t_s), np.nan) for name in _FIRST}
    for _, track in sorted(recording.tracks.items(), key=lambda item: item[0] != "system"):
        if not len(track):
            continue
        times = track.times()
        rows = np.arange(len(t_s)) if track is host else nearest(times, t_s)
        near = np.abs(times[rows] - t_s) <= min(track.interval_s, 1.0)
        for name in track.names:
            if is_curve(name):
                columns[name] = np.where(near, track.series(name)[1][rows], np.nan)
    if estimate := power_estimate(recording):
        columns["cpu_power_estimate_w"] = estimate[1]
    return _table(columns, list(columns))


def gpus(analysis: Analysis) -> pd.DataFrame:
    columns = list(CardReadings(analysis.recording, Gpu(-1, "", "")).row())
    return _table([card.row() for card in analysis.cards], columns)


def spans(analysis: Analysis) -> pd.DataFrame:
    return _table(analysis.span_rows, ["name", "start_s", "duration_s", *SPAN_KEYS])


def phases(analysis: Analysis) -> pd.DataFrame:
    return _table(analysis.phase_rows, ["name", "duration_s", *SPAN_KEYS])


def requests(analysis: Analysis) -> pd.DataFrame:
    return _with_counts(_table(analysis.request_rows, list(REQUEST_KEYS)))


def runs(analysis: Analysis | None) -> pd.DataFrame:
    rows = run_rows(analysis) if analysis else []
    return _with_counts(_table(rows, list(RUN_KEYS))).rename_axis("run")


def comparison(contrast: Contrast) -> pd.DataFrame:
    import pandas as pd

    table = pd.DataFrame(contrast.rows, columns=contrast.columns).set_index("label")
    figures = [name for name in table.columns if name in FIGURE_KEYS or name in RATIO_KEYS]
    return table.astype(dict.fromkeys(figures, float))


def steps(analysis: Analysis) -> pd.DataFrame:
    blocks = list(analysis.tokens.step_blocks())
    columns = {k: np.concatenate([b[k] for b in blocks] or [np.empty(0)]) for k in _STEP_KEYS}
    table = _table(columns, _STEP_KEYS).sort_values("start_s", kind="stable", ignore_index=True)
    return _with_counts(table)


def _with_counts(table: pd.DataFrame) -> pd.DataFrame:
    """Counts are integers, unless one is unknown and so NaN."""
    counts = [name for name in table.columns if name.endswith(("tokens", "requests", "calls"))]
    return table.astype({name: float if table[name].isna().any() else int for name in counts})


def _table(rows: Any, columns: list[str]) -> pd.DataFrame:
    """Columns with a unit are floats, so that an unknown is NaN even when all of them are."""
    import pandas as pd

    table = pd.DataFrame(rows, columns=columns)
    return table.astype({name: float for name in columns if scale_for(name, 0)})
