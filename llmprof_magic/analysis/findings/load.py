"""Findings about a run under load."""

from llmprof_magic.analysis.findings.advice import HALF, LOWER_THE_LOAD, Advice
from llmprof_magic.analysis.load.requests import LoadedTokens
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.units import show

_KEEPING_UP = 0.9  # A server keeps up if requests end at this share of the rate at which they come.


def overloaded(analysis: Analysis) -> Advice | None:
    tokens, accounts = analysis.tokens, analysis.accounts
    if not (isinstance(tokens, LoadedTokens) and accounts and (rate := tokens.traffic.rate)):
        return None
    if (difference := tokens.delivery.difference) and difference.code == "fell_behind":
        return None  # The queue may be the load generator's own.
    busy_s = max(tokens.busy[0].end_s, 1e-9)
    ended_per_s = (accounts.answered + accounts.counts["failed"]) / busy_s
    if analysis.recording.status != "ok" or ended_per_s >= _KEEPING_UP * rate:
        return None
    if tokens.is_queue_growing:
        sign = f"the last third took {tokens.growth:.1f} times as long as the first"
    elif accounts.timed_out and accounts.answered:
        sign = f"{accounts.timed_out:,} timed out"
    else:
        return None
    queueing_share = 1 - 1 / max(tokens.growth or 1, 1)  # Of a late request's latency.
    return Advice(
        f"The server is overloaded: {tokens.traffic} were due and {show('_per_s', ended_per_s)} "
        f"ended, and {sign}. These latencies would grow with a longer duration. {LOWER_THE_LOAD} "
        "`llmprof_magic.load_test` finds the highest load that it can serve.",
        max(queueing_share, HALF),
    )
