"""Options as dataclasses, which give the keyword arguments, the flags and their help.

This package must not import NumPy, because `llmprof run` uses it before the user's script starts.
"""

from llmprof_magic.options.checks import (
    checked_amount,
    checked_count,
    number_or_name,
    optional,
    split_key_value,
)
from llmprof_magic.options.fields import Options, Parser, option, refuse_unknown, takes
from llmprof_magic.options.iterables import as_list
from llmprof_magic.options.repeats import MAX_RUNS, RepeatOptions
from llmprof_magic.options.sampling import SamplingOptions

__all__ = [
    "MAX_RUNS",
    "Options",
    "Parser",
    "RepeatOptions",
    "SamplingOptions",
    "as_list",
    "checked_amount",
    "checked_count",
    "number_or_name",
    "option",
    "optional",
    "refuse_unknown",
    "split_key_value",
    "takes",
]
