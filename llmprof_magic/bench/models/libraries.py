"""Saying what to install when an optional library is missing or too old."""

import importlib.metadata
import importlib.util
import re
import sys

from packaging.version import Version

from llmprof_magic.errors import LLMProfError

# The oldest releases that have what our recipes import, or that transformers asks for in its code.
_OLDEST = {"torchao": "0.10.0", "optimum-quanto": "0.2.6"}


def require(module: str, user: str, package: str | None = None) -> None:
    """Raise an error with the command to run, unless the library is installed and new enough."""
    package = package or module
    if not importlib.util.find_spec(module):
        raise LLMProfError(f"{user} needs a library that is missing: `pip install {package}`")
    if advice := _advice_if_old(package, user):
        raise LLMProfError(advice)


def outdated_library(error: BaseException) -> str | None:
    """Explain an error that asks for a library which is installed, but is too old.

    transformers takes an old library for a missing one, and the command that it gives does nothing.
    """
    message = str(error).lower()
    if not (isinstance(error, ImportError) or "install" in message):
        return None
    named = (name for name in _oldest_versions() if re.search(rf"\b{name}\b", message))
    return next(filter(None, (_advice_if_old(name, "This set-up") for name in named)), None)


def _oldest_versions() -> dict[str, Version]:
    """Return the oldest usable version of each package. transformers raises its own over time."""
    oldest = {package: Version(version) for package, version in _OLDEST.items()}
    checks = sys.modules.get("transformers.utils.import_utils")
    for name, value in vars(checks).items() if checks else ():
        if name.endswith("_MIN_VERSION"):
            package = name.removesuffix("_MIN_VERSION").lower().replace("_", "-")
            oldest[package] = max(Version(value), oldest.get(package, Version(value)))
    return oldest


def _advice_if_old(package: str, user: str) -> str | None:
    oldest = _oldest_versions().get(package)
    try:
        installed = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
    if oldest is None or Version(installed) >= oldest:
        return None
    return (
        f"{user} needs {package} {oldest} or later, but {installed} is installed: "
        f'`pip install --upgrade "{package}>={oldest}"`'
    )
