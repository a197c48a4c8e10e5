"""Running a cell or a statement once under the magic, and leaving its result for the user."""

from __future__ import annotations

import ast
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from IPython.core.error import UsageError

from llmprof_magic.api.comparison import Comparison
from llmprof_magic.api.profile import Profile, show_as_typed
from llmprof_magic.api.profiler import ProgramProfiler
from llmprof_magic.collect.program import Program
from llmprof_magic.core import faults
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import printable
from llmprof_magic.display.output import Output, current_output
from llmprof_magic.errors import LLMProfError
from llmprof_magic.ipython import tracebacks
from llmprof_magic.ipython.options import MagicOptions
from llmprof_magic.ipython.reruns import identify

RESULT_NAME = "llmprof_result"
_REPLACED_NAME = "llmprof_replaced"

T = TypeVar("T")


class as_usage_errors:
    """Show our errors as one line with no traceback, `unless` the user's code raised them."""

    def __init__(self, unless: Callable[[], bool] = lambda: False) -> None:
        self._unless = unless

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        if isinstance(error, LLMProfError) and not self._unless():
            raise UsageError(printable(str(error), 1000)) from None


def store(
    shell: Any, options: MagicOptions, result: Profile | Comparison, program: Program | None = None
) -> None:
    """Leave a result in the user's variables, and in the files they asked for."""
    if program and isinstance(result, Profile):
        show_as_typed(result, program.typed_listing)
    name = options.name or RESULT_NAME
    before = shell.user_ns.get(name)
    shell.user_ns.update({RESULT_NAME: result, name: result})
    if not isinstance(before, Profile | Comparison | None):
        shell.user_ns[_REPLACED_NAME] = before
        print(
            f"The profile has replaced `{name}`, a {type(before).__name__}, which is now "
            f"`{_REPLACED_NAME}`. Choose another name after %%llmprof.",
            file=sys.stderr,
        )
    for path in options.cell.save:
        try:
            result.save(path)
        except Exception as error:
            reason = error if isinstance(error, LLMProfError) else faults.report("Saving", error)
            print(f"Not saved. {reason} The result is in `{name}`.", file=sys.stderr)


class MagicRun(ProgramProfiler):
    """A profiler that the magic's options have set up."""

    def __init__(self, shell: Any, options: MagicOptions, program: Program | None) -> None:
        self._shell = shell
        self._options = options
        if options.repeats:
            raise UsageError("Options that repeat a cell cannot come from a {variable}.")
        super().__init__(program, options.sampling)

    def run(self, work: Callable[[], T]) -> T:
        """Profile `work`, and return its value."""
        __tracebackhide__ = True
        values: list[T] = []

        def call() -> None:
            __tracebackhide__ = True
            values.append(work())

        with as_usage_errors(unless=lambda: self._result is not None):
            self._new_session().run(call)
        return values.pop()

    def finish(self, error: BaseException | None = None) -> None:
        """End the run, unless it has ended."""
        __tracebackhide__ = True
        if session := self._session:
            session.stop(error)

    def _new_output(self) -> Output | None:
        cell = self._options.cell
        return None if cell.quiet else current_output(live=cell.live)

    def _complete(self, recording: Recording) -> None:
        if self._program and self._program.text:
            identify(recording, self._program.text)

    def _keep(self, profile: Profile) -> None:
        store(self._shell, self._options, profile, self._program)


class Code:
    """Code that we run ourselves: the line form, repeats, and direct calls of `run_cell_magic`.

    It is compiled once, before the window opens, and kept where tracebacks find its lines.
    """

    def __init__(
        self, shell: Any, source: str, magic_line: str | None = None, *, may_await: bool = False
    ) -> None:
        """With `magic_line`, the source is a cell's body, and keeps the cell's line numbers."""
        self._shell = shell
        first = "" if magic_line is None else tracebacks.commented(magic_line)
        # IPython drops leading blank lines.
        blank = itertools.takewhile(str.isspace, source.splitlines(keepends=True))
        text = first + "\n" * len(list(blank)) + shell.transform_cell(source)
        cell = shell.displayhook.exec_result
        number = getattr(cell, "execution_count", None) or shell.execution_count
        name = shell.compile.cache(text, number, raw_code=source)
        tree = shell.transform_ast(shell.compile.ast_parse(text, filename=name))
        self.program = Program(tree.body)
        tree.body = self.program.marked
        self._last: CodeType | None = None
        self._silenced = text.rstrip().endswith(";")
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            if tree.body and isinstance(tree.body[-1], ast.Expr):
                self._last = shell.compile(ast.Expression(tree.body.pop().value), name, "eval")
            self._body: CodeType = shell.compile(tree, name, "exec")
        self._parts = [code for code in (self._body, self._last) if code]
        self.is_async = any(code.co_flags & inspect.CO_COROUTINE for code in self._parts)
        if self.is_async and not may_await:
            raise UsageError(
                "Top-level await needs %%llmprof as the first line of the cell, and a single run; "
                "or else --rate or --users."
            )

    async def await_in(self, names: dict[str, Any]) -> None:
        __tracebackhide__ = True
        for code in self._parts:
            value = eval(code, names)
            if code.co_flags & inspect.CO_COROUTINE:
                await value

    def run(self, local_ns: dict[str, Any] | None = None) -> Any:
        """Run it, and return the value of a last expression, as a cell would show it."""
        __tracebackhide__ = True
        local_ns = self._shell.user_ns if local_ns is None else local_ns
        return self.run_in(self._shell.user_global_ns, local_ns)

    def run_in(self, global_ns: dict[str, Any], local_ns: dict[str, Any] | None = None) -> Any:
        __tracebackhide__ = True
        try:
            exec(self._body, global_ns, local_ns)
            value = eval(self._last, global_ns, local_ns) if self._last else None
        except BaseException:
            tracebacks.uncomment(self._body.co_filename)
            raise
        self.program.leave()
        return None if self._silenced else value
