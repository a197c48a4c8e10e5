"""Profile language-model inference in a notebook.

    %load_ext llmprof_magic

Then put `%%llmprof run` above a cell. `%%llmprof?` is the manual.
"""

from typing import Any

from llmprof_magic.capture.spans import span
from llmprof_magic.errors import FileError, LLMProfError, OptionError
from llmprof_magic.profile import Profile, load
from llmprof_magic.profiler import Profiler, history
from llmprof_magic.version import __version__

__all__ = [
    "FileError",
    "LLMProfError",
    "OptionError",
    "Profile",
    "Profiler",
    "__version__",
    "history",
    "load",
    "span",
]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext llmprof_magic`."""
    from llmprof_magic.notebook.magics import install

    install(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Called by `%unload_ext` and `%reload_ext`."""
    from llmprof_magic.notebook.magics import uninstall

    uninstall(shell)
