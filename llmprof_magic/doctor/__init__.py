"""What works on this machine, and whether its figures can be trusted."""

import sys
from dataclasses import dataclass

from llmprof_magic.core.threads import with_cleanup
from llmprof_magic.display.page import notebook_shell
from llmprof_magic.display.progress import Update, current_progress
from llmprof_magic.doctor.sensors import Survey, report, survey
from llmprof_magic.doctor.verification import Verification, verify
from llmprof_magic.errors import OptionError
from llmprof_magic.options import Options, checked_count, option
from llmprof_magic.render.backends import html

__all__ = ["DoctorOptions", "examine", "report", "verify"]

_WAITING = "Running known loads. This takes about half a minute."


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(Options):
    verify: bool = option(
        False,
        bool,
        "Run known loads, and compare the profiler's figures with independent ones.",
        "--verify",
    )
    gpu: int | None = option(
        None,
        lambda index: None if index is None else checked_count("--gpu", index, 0),
        "The GPU to verify, by its index in nvidia-smi. Default: the least busy.",
        "--gpu I",
        int,
    )


def examine(options: DoctorOptions) -> bool:
    """Show the report that the options ask for, and return whether every check passed."""
    if not options.verify:
        if options.gpu is not None:
            raise OptionError("--gpu applies only together with --verify.")
        _show(survey())
        return True
    verification = _verify_with_progress(options.gpu)
    _show(verification)
    return verification.passed


def _verify_with_progress(gpu: int | None) -> Verification:
    if not notebook_shell():
        print(f"{_WAITING}\n", file=sys.stderr, flush=True)
        return verify(gpu)
    progress = current_progress(wanted=True)

    def work() -> Verification:
        progress.update(Update(_WAITING, share=0))
        return verify(gpu)

    return with_cleanup(work, lambda: progress.close(None))


def _show(findings: Survey | Verification) -> None:
    """Show a card in a notebook, and print text elsewhere."""
    if shell := notebook_shell():
        card = html.render("card", card=findings.card(), chart="")
        shell.display_pub.publish({"text/html": str(card), "text/plain": str(findings)})
    else:
        print(findings)
