"""Running code ourselves: the line form, repeats, and direct calls of `run_cell_magic`."""

from __future__ import annotations

import ast
import inspect
from types import CodeType
from typing import Any

from IPython.core.error import UsageError


class Code:
    """Compiled once, before the window opens, and kept where tracebacks find its lines."""

    def __init__(self, shell: Any, source: str) -> None:
        self._shell = shell
        text = shell.transform_cell(source)
        name = shell.compile.cache(text, shell.execution_count, raw_code=source)
        tree = shell.transform_ast(shell.compile.ast_parse(text, filename=name))
        self._last: CodeType | None = None
        self._silenced = text.rstrip().endswith(";")
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            if tree.body and isinstance(tree.body[-1], ast.Expr):
                self._last = shell.compile(ast.Expression(tree.body.pop().value), name, "eval")
            self._body: CodeType = shell.compile(tree, name, "exec")
        if any(code and code.co_flags & inspect.CO_COROUTINE for code in (self._body, self._last)):
            raise UsageError(
                "Top-level await needs %%llmprof as the first line of the cell, and a single run."
            )

    def run(self, local_ns: dict[str, Any] | None = None) -> Any:
        """Returns the value of a last expression, as a cell would show it."""
        __tracebackhide__ = True
        local_ns = self._shell.user_ns if local_ns is None else local_ns
        return self.run_in(self._shell.user_global_ns, local_ns)

    def run_in(self, global_ns: dict[str, Any], local_ns: dict[str, Any] | None = None) -> Any:
        __tracebackhide__ = True
        exec(self._body, global_ns, local_ns)
        value = eval(self._last, global_ns, local_ns) if self._last else None
        return None if self._silenced else value
