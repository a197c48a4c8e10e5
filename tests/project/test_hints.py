"""Whatever a message tells the user to type exists. `tests/why/test_advice.py` also runs it."""

import argparse
import ast
import builtins
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import llmprof_magic
from llmprof_magic import cli
from llmprof_magic.ipython.magics import LLMProfMagics
from llmprof_magic.ipython.options import option_help

PACKAGE = Path(llmprof_magic.__file__).parent
# The flags of vLLM, SGLang, llama-server, pip and Docker that messages name.
FOREIGN_FLAGS = {
    *("--enable-metrics", "--gpu-memory-utilization", "--kv-cache-dtype", "--max-num-seqs"),
    *("--max-running-requests", "--mem-fraction-static", "--metrics", "--parallel", "--upgrade"),
}
FLAG = re.compile(r"(?<![\w(-])--[a-z][a-z-]*[a-z]\b(?!-)")
VALUE = "'value'"  # What stands for a field of an f-string.


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or VALUE for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def texts_in(node):
    if text := text_of(node):
        yield text
    elif not (isinstance(node, ast.Expr) and text_of(node.value)):  # That is a docstring.
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


@functools.cache
def trees():
    return [ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")]


@functools.cache
def sentences():
    """Every text of several words in the package, apart from the programs that it runs."""
    texts = (text for tree in trees() for text in texts_in(tree))
    return [text for text in texts if " " in text and not text.startswith("import sys")]


def declared_flags():
    """Those of the commands and of `%%llmprof`, and those that the other magics add themselves."""
    flags = set(FLAG.findall(option_help()))
    for name in cli._COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"llmprof_magic.cli.{name}").add_options(parser)
        flags |= {flag for action in parser._actions for flag in action.option_strings}
    return flags | set(re.findall(r'add_argument\("(--[\w-]+)', inspect.getsource(LLMProfMagics)))


def undefined_names(code):
    """The names that code reads, and that neither it nor `%load_ext` defines."""
    nodes = list(ast.walk(ast.parse(code)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {"llmprof_magic", *vars(builtins)}
    defined |= {node.name for node in nodes if isinstance(node, ast.alias)}
    defined |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    holes = {"..." for node in nodes if isinstance(node, ast.Constant) and node.value is ...}
    return holes | {name.id for name in names} - defined


def named(pattern):
    found = {name for text in sentences() for name in re.findall(pattern, text)}
    assert found
    return found


def test_every_flag_is_declared():
    assert named(FLAG) - declared_flags() - FOREIGN_FLAGS == set()


def test_every_magic_and_function_exists():
    assert named(r"%llmprof_(\w+)") <= set(vars(LLMProfMagics))
    assert named(r"\bllmprof_magic\.(\w+)") <= set(llmprof_magic.__all__)


def test_every_call_in_backticks_needs_only_load_ext():
    calls = named(r"`((?:import |with |\w[\w.]*\()[^`]*)`")
    undefined = {code: undefined_names(code + " pass" * code.endswith(":")) for code in calls}
    assert {code: names for code, names in undefined.items() if names} == {}


def test_no_sentence_passes_an_invented_variable_to_one_of_our_functions():
    ours = {*llmprof_magic.__all__, *dir(llmprof_magic.Profile), *dir(llmprof_magic.Comparison)}
    calls = named(r"\b(\w+)\(([a-z_]\w*[,)]|\.\.\.)")
    assert {(function, start) for function, start in calls if function in ours} == set()


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("llmprof_magic.tune(model, max_kl=...)", {"model", "..."}),
        ("torch.set_num_threads(1)", {"torch"}),
        ("import gc; found = gc.collect(); print(found)", set()),
    ],
)
def test_the_check_itself_finds_what_a_hint_assumes(code, names):
    assert undefined_names(code) == names
