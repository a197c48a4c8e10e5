"""Profile language-model inference in a notebook.

    %load_ext llmprof_magic

Then put `%%llmprof run` above a cell. `%%llmprof?` is the manual.
"""

from typing import Any

from llmprof_magic import old_pickles
from llmprof_magic.bench.functions import benchmark, benchmark_each
from llmprof_magic.bench.load import load_test
from llmprof_magic.bench.models import compare_models
from llmprof_magic.bench.prompts import read_prompts
from llmprof_magic.bench.tuning import tune
from llmprof_magic.collect.engines.streams import stream
from llmprof_magic.collect.engines.transformers.forward import watch
from llmprof_magic.collect.recorder import span
from llmprof_magic.comparison import Comparison, compare
from llmprof_magic.errors import FileError, LLMProfError, OptionError, RegressionError
from llmprof_magic.ipython import workbench
from llmprof_magic.profile import Profile
from llmprof_magic.profiler import Profiler
from llmprof_magic.results import history, load, recover
from llmprof_magic.trace_profile import read_trace
from llmprof_magic.version import __version__

__all__ = [
    "Comparison",
    "FileError",
    "LLMProfError",
    "OptionError",
    "Profile",
    "Profiler",
    "RegressionError",
    "__version__",
    "benchmark",
    "benchmark_each",
    "compare",
    "compare_models",
    "history",
    "load",
    "load_test",
    "read_prompts",
    "read_trace",
    "recover",
    "span",
    "stream",
    "tune",
    "watch",
    "workbench",
]

old_pickles.register()


def load_ipython_extension(shell: Any) -> None:
    """Install the magics. IPython calls this at `%load_ext llmprof_magic`."""
    from llmprof_magic.ipython.magics import install

    install(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Remove the magics. IPython calls this at `%unload_ext` and `%reload_ext`."""
    from llmprof_magic.ipython.magics import uninstall

    uninstall(shell)
