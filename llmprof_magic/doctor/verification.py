"""Running the checks in a fresh process, and their report as a card and in Markdown."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from llmprof_magic.data.metrics import title_of
from llmprof_magic.data.units import counted, printable
from llmprof_magic.doctor.checks import Check
from llmprof_magic.render.spec.plots import GREEN, GREY, RED
from llmprof_magic.render.spec.report import Card, Cell, Table, Verdict, joined
from llmprof_magic.workers.parent import Worker

_FUNCTION = "llmprof_magic.doctor.worker:run_checks"
_TIMEOUT_S = 240
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_TITLES = ("Check", "Ours", "Independent", "Tolerance", "Verdict", "Source or reason")
_FACT_TITLES = {"cpu": "CPU", "gpus": "GPU", "torch": "torch"}  # As they read before a value.
_COLOURS = {"ok": GREEN, "OFF": RED, "skipped": GREY, "measured": ""}
_ABOUT_SENSORS = "To see which sensors work here, and how to get the others, run `{}`."
_ABOUT_MARKDOWN = "For a bug report, `!llmprof doctor --verify` prints this table as Markdown."
_UUID = re.compile(r"((GPU|MIG)-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


class Verification(NamedTuple):
    checks: list[Check]
    facts: dict[str, str]

    @property
    def passed(self) -> bool:
        return all(check.verdict != "OFF" for check in self.checks)

    def __str__(self) -> str:
        table = "\n".join(self._markdown_table())
        hint = _ABOUT_SENSORS.format("llmprof doctor")
        blocks = ["### llmprof doctor --verify", self._facts(), table, self._outcome(), hint]
        return "\n\n".join(filter(None, blocks))

    def card(self) -> Card:
        rows: list[list[str | Cell]] = [
            [
                check.name,
                Cell(check.verdict, colour=_COLOURS[check.verdict]),
                check.ours,
                Cell(check.independent, detail=check.tolerance),
                _anonymous(check.remark),
            ]
            for check in self.checks
        ]
        header = ["Check", "Verdict", "Ours", "Independent (tolerance)", "Source or reason"]
        words = "✓ No figure is off" if self.passed else "✗ Some figures are off"
        return Card(
            "Checks against known loads",
            "doctor",
            subtitle=self._facts(),
            verdict=Verdict(words, GREEN if self.passed else RED, self._outcome()),
            table_above=Table.of(header, rows, words=len(header)),
            notes_below=[_ABOUT_SENSORS.format("%llmprof_doctor"), _ABOUT_MARKDOWN],
        )

    def _facts(self) -> str:
        return joined(
            *(
                f"{_FACT_TITLES.get(key) or title_of(key)} {value}"
                for key, value in self.facts.items()
            )
        )

    def _outcome(self) -> str:
        verdicts = [check.verdict for check in self.checks]
        agreed, off, skipped = (verdicts.count(each) for each in ("ok", "OFF", "skipped"))
        return f"{counted(agreed, 'figure')} agreed, {off} off, {skipped} skipped."

    def _markdown_table(self) -> Iterator[str]:
        rows = [
            [c.name, c.ours, c.independent, c.tolerance, c.verdict, _anonymous(c.remark)]
            for c in self.checks
        ]
        widths = [max(map(len, column)) for column in zip(_TITLES, *rows, strict=True)]
        widths[-1] = len(_TITLES[-1])  # A long remark would make every line wrap.
        for row in (_TITLES, ["-" * width for width in widths], *rows):
            yield f"| {' | '.join(map(str.ljust, row, widths))} |"


def _anonymous(text: str) -> str:
    """Remove the host name, the home folder and GPU UUIDs, which an error may mention."""
    text = _UUID.sub("UUID", printable(text, 300).replace("|", "/"))
    for private, word in ((str(Path.home()), "~"), (platform.node(), "HOST")):
        if len(private) > 1:
            text = re.sub(rf"(?<![\w-]){re.escape(private)}(?![\w-])", word, text)
    return text


def verify(gpu: int | None = None) -> Verification:
    """Run known loads in a fresh process, and compare our figures with independent ones."""
    checks: list[Check] = []
    facts: dict[str, str] = {}

    def keep(event: Check | dict[str, str]) -> None:
        if isinstance(event, Check):
            checks.append(event)
        else:
            facts.update(event)

    worker = Worker(os.environ | _OFFLINE)
    worker.time_out_in(_TIMEOUT_S)
    if failure := worker.run(_FUNCTION, gpu, keep):
        checks.append(Check("The remaining checks", "OFF", remark=failure.cause))
    return Verification(checks, facts)
