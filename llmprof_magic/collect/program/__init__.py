"""A cell or a script whose statements say when they begin."""

from __future__ import annotations

import ast
import itertools
import linecache
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from types import CodeType, FrameType, MethodType
from typing import Any

from llmprof_magic.collect.program.listing import listing_of
from llmprof_magic.core.frames import frames_of
from llmprof_magic.core.undo import Changes
from llmprof_magic.data.lines import SourceLine

NO_LINE = 0
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

_numbers = itertools.count(1)
# A program is here once for each profile that is listening to it.
_listened_to: list[Program] = []

_skipped: deque[tuple[int, int]] = deque(maxlen=1)


class Program:
    """Statements, with a marker before each that is in no loop and no function.

    A statement is identified by its first line.
    """

    def __init__(self, statements: list[ast.stmt]) -> None:
        self._number = next(_numbers)
        self._owners: dict[int, int] = {}
        self._after: dict[int, int] = {}
        self._read(statements, NO_LINE)
        nodes = [node for statement in statements for node in ast.walk(statement)]
        has_functions = any(isinstance(node, _FUNCTIONS) for node in nodes)
        self.loops = {node.lineno for node in nodes if isinstance(node, _LOOPS)}
        self.sampled = set(self._after) if has_functions else self.loops
        """The marked statements inside which other statements may run."""
        self._last_lines: dict[int, int] = {}
        """The last line of each marked statement."""
        self.marked = self._with_markers(statements)
        self._listeners: list[Callable[[int], None]] = []
        self.statement = NO_LINE
        self.markers_passed = 0
        self._frame: FrameType | None = None
        self._thread = 0
        self._text: list[str] | None = None
        self.code: CodeType | None = None
        """That of its first statement, once it has begun to run."""

    @property
    def text(self) -> str:
        """Its source, once it has begun to run."""
        return "".join(self._text or ())

    @property
    def file(self) -> str | None:
        return self.code.co_filename if self.code else None

    def statement_at(self, line: int) -> int:
        return self._owners.get(line, NO_LINE)

    def __len__(self) -> int:
        return len(self._after)

    def _read(self, block: list[ast.stmt], previous: int) -> None:
        """Note the statement that each line belongs to, and the one that it must come after."""
        for node in block:
            line = node.lineno
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
            self._owners |= dict.fromkeys(range(first, (node.end_lineno or first) + 1), line)
            self._after.setdefault(line, previous)
            for inner in _blocks(node):
                self._read(inner, line)
            previous = line

    def _with_markers(self, block: list[ast.stmt]) -> list[ast.stmt]:
        marked: list[ast.stmt] = []
        for node in block:
            if isinstance(node, _LOOPS):
                # IPython runs each top-level node in a frame of its own, and we need the loop's.
                node.orelse = self._with_markers(node.orelse)
                both = ast.If(ast.Constant(True), [self._marker(node), node], [])
                ast.copy_location(both.test, node)
                marked.append(ast.copy_location(both, node))
                continue
            marked += [node] if _must_stay_first(node, marked) else [self._marker(node), node]
            if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                for inner in _blocks(node):
                    inner[:] = self._with_markers(inner)
            if isinstance(node, ast.With | ast.AsyncWith):
                node.body.append(self._marker(node))  # The time of `__exit__` goes to that line.
        return marked

    def _marker(self, node: ast.stmt) -> ast.stmt:
        last = max(node.end_lineno or node.lineno, self._last_lines.get(node.lineno, NO_LINE))
        self._last_lines[node.lineno] = last
        choice = ast.Call(_reference_to(__name__, "choose_marker"), [], [])
        identity: Any = (self._number, node.lineno)
        marker = ast.Expr(ast.Call(choice, [ast.Constant(identity)], []))
        # Python gives a call the line on which its attribute ends, so the marker has no width.
        marker.lineno = marker.end_lineno = node.lineno
        marker.col_offset = marker.end_col_offset = node.col_offset
        return ast.fix_missing_locations(marker)

    def listen(self, listener: Callable[[int], None], changes: Changes) -> None:
        """Tell `listener` the line of each marked statement as it begins, and `NO_LINE` last."""
        changes.push(self._forget_frame)
        changes.append_to(self._listeners, listener)
        changes.append_to(_listened_to, self)

    def _forget_frame(self) -> None:
        if not self._listeners:
            self.leave()

    @property
    def skipped_markers(self) -> bool:
        return any(number == self._number for number, _ in list(_skipped))

    def enter(self, line: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if frame and self._text is None:
            self.code = frame.f_code
            self._text = linecache.getlines(frame.f_code.co_filename)
        for listener in list(self._listeners):
            listener(line)
            self.markers_passed += 1
        self.statement = line
        self._frame = frame
        self._thread = threading.get_ident()

    def leave(self) -> None:
        """Say that the last statement has ended."""
        __tracebackhide__ = True
        self.enter(NO_LINE, None)

    def current_line(self) -> int:
        """Return the innermost statement that is running. Any thread may ask."""
        statement, top = self.statement, self._frame
        if top is None or statement not in self.sampled:
            return statement
        # While a cell awaits, its frame is on no stack, but it still knows its line.
        frame = _innermost_of(top, threading.get_ident())
        if frame is None and threading.get_ident() != self._thread:
            frame = _innermost_of(top, self._thread)
        if frame in (None, top) and statement not in self.loops:
            return statement
        return self._owners.get((frame or top).f_lineno, statement)

    def can_be_at(self, line: int, statement: int, *, in_a_call: bool) -> bool:
        """Return whether the top-level code can be at a line while a marked statement runs."""
        if line not in self._last_lines:
            return statement < line <= self._last_lines[statement]
        # After an exception, a `with` statement calls `__exit__` without passing its marker.
        return line == statement or (in_a_call and line < statement <= self._last_lines[line])

    def implied_by(self, line: int) -> Iterator[int]:
        """Yield the statements that must have run if this one has, nearest first."""
        while line := self._after.get(line, NO_LINE):
            yield line

    @property
    def listing(self) -> list[SourceLine]:
        return [] if self._text is None else self._listing

    @cached_property
    def _listing(self) -> list[SourceLine]:
        return self._listed(with_strings=False)

    @property
    def typed_listing(self) -> list[SourceLine]:
        """The listing with its strings. It must not go into a recording, as those are saved."""
        return [] if self._text is None else self._typed_listing

    @cached_property
    def _typed_listing(self) -> list[SourceLine]:
        return self._listed(with_strings=True)

    def _listed(self, *, with_strings: bool) -> list[SourceLine]:
        first = min(self._owners, default=0)
        lines = listing_of(self._text or [], with_strings=with_strings)
        return [each for each in lines if each.line >= first]


def begin(marker: tuple[int, int]) -> None:
    """Say that a statement begins. The profiled code calls this."""
    __tracebackhide__ = True
    number, line = marker
    for program in list(_listened_to):
        if program._number == number:
            program.enter(line, sys._getframe(1))
            return


# This returns `begin`, unless the trace function is a method, as a debugger's is. Then the marker
# only notes that it was skipped. It is all C, so that stepping never enters the profiler.
_tracer_types = map(type, iter(sys.gettrace, object()))
_when_traced: Any = {MethodType: _skipped.append}
choose_marker = map(_when_traced.get, _tracer_types, itertools.repeat(begin)).__next__


def _reference_to(module: str, name: str) -> ast.expr:
    """Return an expression for one of our names, which needs none in the user's namespace."""
    system = ast.Call(ast.Name("__import__", ast.Load()), [ast.Constant("sys")], [])
    modules = ast.Attribute(system, "modules", ast.Load())
    return ast.Attribute(ast.Subscript(modules, ast.Constant(module), ast.Load()), name, ast.Load())


def call_to(function: Callable[..., object], *arguments: ast.expr) -> ast.expr:
    return ast.Call(_reference_to(function.__module__, function.__name__), list(arguments), [])


def _blocks(node: ast.stmt) -> Iterator[list[ast.stmt]]:
    clauses = [node, *getattr(node, "handlers", []), *getattr(node, "cases", [])]
    for clause, name in itertools.product(clauses, ("body", "orelse", "finalbody")):
        if block := getattr(clause, name, None):
            yield block


def _must_stay_first(node: ast.stmt, before: list[ast.stmt]) -> bool:
    match node:
        case ast.Expr(ast.Constant(str())):
            return not before
        case ast.ImportFrom("__future__"):
            return True
    return False


def _innermost_of(top: FrameType, thread: int) -> FrameType | None:
    """Return the innermost frame of a thread that runs the program's own code."""
    frames = reversed(frames_of(thread)[0])
    return next((each for each in frames if each is top or _is_function_of(each, top)), None)


def _is_function_of(frame: FrameType, top: FrameType) -> bool:
    """A lambda or a generator expression is part of the statement that runs it."""
    code = frame.f_code
    return code.co_filename == top.f_code.co_filename and not code.co_name.startswith("<")
