"""A profiler set up from the magic's options."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.error import UsageError

from llmprof_magic.comparison import Comparison
from llmprof_magic.errors import LLMProfError, OptionError, describe
from llmprof_magic.notebook.options import Options
from llmprof_magic.profile import Profile
from llmprof_magic.profiler import Profiler
from llmprof_magic.views.output import TextOutput, output_here

RESULT_NAME = "llmprof_result"


@contextlib.contextmanager
def refusals(unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Our errors become one line and no traceback, `unless` the user's code raised them."""
    __tracebackhide__ = True
    try:
        yield
    except LLMProfError as error:
        if unless():
            raise
        raise UsageError(str(error)) from None


def store(shell: Any, options: Options, result: Profile | Comparison) -> None:
    """Leave a result in the user's variables, and in the files they asked for."""
    name = options.name or RESULT_NAME
    shell.user_ns.update({RESULT_NAME: result, name: result})
    for path in options.save:
        try:
            result.save(path)
        except Exception as error:
            reason = error if isinstance(error, LLMProfError) else describe(error)
            print(f"Not saved. {reason} The result is in `{name}`.", file=sys.stderr)


class MagicRun(Profiler):
    """A single run of a cell or a statement."""

    def __init__(self, shell: Any, options: Options) -> None:
        super().__init__(**options.sampling)
        self._shell = shell
        self._options = options

    @classmethod
    def started(cls, shell: Any, options: Options) -> MagicRun:
        with refusals():
            if options.repeats:
                raise OptionError("Options that repeat a cell cannot come from a {variable}.")
            run = cls(shell, options)
            run.start()
        return run

    def __enter__(self) -> MagicRun:
        return self  # It is running already.

    def finish(self, error: BaseException | None = None) -> None:
        self.__exit__(None, error, None)

    def _new_output(self) -> TextOutput | None:
        return None if self._options.quiet else output_here(live=not self._options.no_live)

    def _keep(self, profile: Profile) -> None:
        store(self._shell, self._options, profile)
