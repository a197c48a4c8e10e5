"""The flags that `bench` and `tune` share: the prompts, and how models are run."""

import argparse
from typing import Any

from llmprof_magic.bench.models.job import ModelOptions
from llmprof_magic.bench.prompts import PromptFile, read_prompt_file
from llmprof_magic.cli import output
from llmprof_magic.data.notes import Note
from llmprof_magic.errors import OptionError
from llmprof_magic.options import RepeatOptions, SamplingOptions, checked_count


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    ModelOptions.add_flags(parser)
    add("--prompts", dest="file", metavar="FILE", help="Text, CSV, JSON, Parquet, Arrow or xlsx.")
    add("--column", metavar="NAME", help="The file's column or key. Default: prompt or text.")
    add("--encoding", metavar="NAME", help="The file's encoding. Default: detected.")
    add("--limit", metavar="N", type=int, help="Use the first N prompts.")
    add("--stop-at-end", action="store_true", help="Let a sequence stop at its end token.")
    add("--trust-remote-code", action="store_true", help="Let a model run its own code.")
    RepeatOptions.add_flags(parser)
    SamplingOptions.add_flags(parser)
    output.add_options(parser)


def options_of(given: argparse.Namespace) -> tuple[dict[str, Any], list[Note]]:
    """Return the flags as keyword options, and any notes on the file of prompts."""
    source = _prompts(given)
    options = vars(given) | {
        "prompts": source.prompts or None,
        "model_kwargs": {"trust_remote_code": given.trust_remote_code},
        "generate_kwargs": {"min_new_tokens": 0} if given.stop_at_end else None,
    }
    return options, source.notes


def _prompts(given: argparse.Namespace) -> PromptFile:
    limit = None if given.limit is None else checked_count("--limit", given.limit)
    typed = vars(given).get("prompts", [])
    if given.file and typed:
        raise OptionError("Give either --prompt or --prompts, not both.")
    if given.file:
        return read_prompt_file(given.file, given.column, limit, given.encoding)
    if given.column or given.encoding:
        raise OptionError("--column and --encoding apply only together with --prompts FILE.")
    return PromptFile(typed[:limit], [])
