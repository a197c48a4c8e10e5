"""Telling the user's functions from a library's, and from plumbing that a call tree leaves out."""

import contextlib
import functools
import glob
import os
import re
import sys
import sysconfig
from pathlib import Path, PurePath
from types import CodeType

from llmprof_magic.core.shell import current_shell
from llmprof_magic.data.functions import TOP_LEVEL, Function, Kind
from llmprof_magic.data.units import printable

_LONGEST_NAME = 120
_LONGEST_FILE = 300
_OUR_FOLDER = PurePath(__file__).parents[2].as_posix() + "/"
_STANDARD_LIBRARY = PurePath(sysconfig.get_path("stdlib")).as_posix() + "/"
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/|.*/(?=transformers_modules/)")
_OWN_WORK = re.compile(r"collect/(tracers/deep|kineto/)")
# These only pass calls on, or wait for others to make them.
_PLUMBING = re.compile(
    r"(IPython|ipykernel|tornado|traitlets|debugpy|_pydev\w*|anyio|asyncio|concurrent|importlib)/"
    r"|(pexpect|ptyprocess|google/colab)/|pty\.py"  # These run a notebook's `!` lines.
    r"|(zmq|jupyter_client)/"  # These send a cell's output.
    r"|(threading|queue|selectors|contextlib|functools|runpy|typing|abc|nest_asyncio|decorator)\.py"
    r"|multiprocessing/pool\.py|torch/(nn/modules/module|utils/_contextlib)\.py"
    r"|transformers/utils/import_utils\.py|sentence_transformers/.*/[Tt]ransformer\.py"
)
_MODELS = re.compile(r"transformers/(models|generation)/|transformers_modules/|torch/nn/")
_PARTS_OF_MODELS = re.compile(r"(torch|accelerate|transformers\w*)/(?!tokenization)")
_PART_OF_A_LINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


@functools.lru_cache(maxsize=4096)
def _origin_of(file: str) -> tuple[str, str]:
    """Return whose a file is ("ours", "library" or "user"), and its name for a reader."""
    path = file.replace(os.sep, "/")
    if path.startswith(_OUR_FOLDER):
        return "ours", path.removeprefix(_OUR_FOLDER)
    if installed := _INSTALLED.match(path):
        return "library", path[installed.end() :]
    if path.startswith(_STANDARD_LIBRARY):
        return "library", path.removeprefix(_STANDARD_LIBRARY)
    if path.startswith("<frozen "):
        return "library", path[len("<frozen ") : -1].replace(".", "/") + ".py"
    if name := _name_in_a_target_folder(path):
        return "library", name
    compiler = getattr(current_shell(), "compile", None)
    number = getattr(compiler, "_filename_map", {}).get(file)
    return "user", file if number is None else f"In [{number}]"


def _name_in_a_target_folder(path: str) -> str | None:
    """Return a file's name if `pip install --target` put its package in a folder on the path."""
    for folder in list(sys.path):
        with contextlib.suppress(OSError):  # The working folder may have been deleted.
            prefix = Path(str(folder)).absolute().as_posix() + "/"
            name = path.removeprefix(prefix)
            if name != path and _has_metadata(prefix, name.partition("/")[0].removesuffix(".py")):
                return name
    return None


@functools.lru_cache(maxsize=256)
def _has_metadata(folder: str, package: str) -> bool:
    return any(Path(folder).glob(f"{glob.escape(package)}-*.dist-info"))


def is_profilers_work(code: CodeType) -> bool:
    """Return whether nothing that this function calls is the user's doing."""
    owner, file = _origin_of(code.co_filename)
    return owner == "ours" and bool(_OWN_WORK.match(file))


def is_part_of_a_model(code: CodeType) -> bool:
    owner, file = _origin_of(code.co_filename)
    return owner == "library" and bool(_PARTS_OF_MODELS.match(file))


def function_of(code: CodeType) -> Function | None:
    """Describe a function for the call tree, or return None if it is plumbing."""
    owner, file = _origin_of(code.co_filename)
    name: str = getattr(code, "co_qualname", code.co_name)  # Python 3.10 has only the plain name.
    kind: Kind = "user"
    if code.co_name.startswith("<cell line"):  # As IPython 8.0 to 8.4 call it.
        name = TOP_LEVEL
    if owner == "ours" or code.co_name in _PART_OF_A_LINE:
        return None
    if owner == "library":
        if _PLUMBING.match(file):
            return None
        if name == TOP_LEVEL:
            package = re.split(r"[/.]", file)[0]
            return Function(f"import {package}", package, 1, "import")
        if "<" in name or re.fullmatch(r"_(?!_\w+__).*|wrapp?(ed|er)|submit", code.co_name):
            return None  # It is private, a decorator's or a pool's.
        is_model = code.co_name in ("forward", "generate") and _MODELS.match(file)
        kind = "model" if is_model else "library"
    elif file.startswith("<") and "__" in name:  # It was generated, as a dataclass's methods are.
        return None
    return Function(
        printable(name, _LONGEST_NAME), printable(file, _LONGEST_FILE), code.co_firstlineno, kind
    )
