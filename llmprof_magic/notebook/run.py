"""A profiler set up from the magic's options."""

from __future__ import annotations

import sys
from typing import Any

from IPython.core.error import UsageError

from llmprof_magic.errors import LLMProfError, describe
from llmprof_magic.notebook.options import Options, parse
from llmprof_magic.profile import Profile
from llmprof_magic.profiler import Profiler
from llmprof_magic.views.output import TextOutput, output_here

RESULT_NAME = "llmprof_result"


class MagicRun(Profiler):
    """Leaves its result in the user's variables, and in the files they asked for."""

    def __init__(self, shell: Any, options: Options) -> None:
        super().__init__(
            label=options.name if options.label is None else options.label,
            interval=options.interval,
            gpus=options.gpu,
            keep_text=not options.no_text,
            reset_peaks=not options.no_reset_peaks,
        )
        self._shell = shell
        self._options = options

    @classmethod
    def started(cls, shell: Any, line: str) -> MagicRun:
        """Start a run, or refuse the option line with one line and no traceback."""
        try:
            run = cls(shell, parse(line))
            run.start()
        except LLMProfError as error:
            raise UsageError(str(error)) from None
        return run

    def __enter__(self) -> MagicRun:
        return self  # It is running already.

    def finish(self, error: BaseException | None = None) -> None:
        self.__exit__(None, error, None)

    def _new_output(self) -> TextOutput | None:
        return None if self._options.quiet else output_here(live=not self._options.no_live)

    def _keep(self, profile: Profile) -> None:
        name = self._options.name or RESULT_NAME
        self._shell.user_ns.update({RESULT_NAME: profile, name: profile})
        for path in self._options.save:
            try:
                profile.save(path)
            except Exception as error:
                reason = error if isinstance(error, LLMProfError) else describe(error)
                print(f"Not saved. {reason} The result is in `{name}`.", file=sys.stderr)
