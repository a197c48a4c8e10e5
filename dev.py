"""Set up .venv in this checkout, then run something in it.

python3 dev.py lab             open the quickstart in JupyterLab
python3 dev.py test [ARGS]     run the tests; ARGS go to pytest
python3 dev.py oldest          run the token tests on the oldest transformers that is supported
python3 dev.py lint            run ruff, mypy and import-linter
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PROGRAMS = HOME / ("Scripts" if os.name == "nt" else "bin")
TESTED_TORCH = "torch==2.13.0"
OLDEST_TRANSFORMERS = ("transformers==4.57.*", "huggingface_hub<1", "tokenizers>=0.22,<=0.23.0")
INSTALL = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")


def call(program: str, *arguments: str) -> int:
    # As if the environment were activated, so that kernels start from it too.
    environment = {**os.environ, "PATH": f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"}
    with subprocess.Popen([PROGRAMS / program, *arguments], cwd=ROOT, env=environment) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:  # The program got it too, and decides when to end.
                continue


def must(program: str, *arguments: str) -> None:
    if status := call(program, *arguments):
        sys.exit(status)


def set_up(extra: str) -> None:
    """Install the project with an extra, unless this pyproject.toml is installed already."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = HOME / f"installed-{extra}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing the '{extra}' packages into {HOME}. This takes a few minutes.", flush=True)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
    if call("python", *INSTALL, TESTED_TORCH):
        print(f"{TESTED_TORCH} is not available here; pip will choose another.", flush=True)
    must("python", *INSTALL, "--editable", f".[{extra}]")
    stamp.write_text(wanted)


def test_oldest(*arguments: str) -> None:
    """The old releases go into a folder of their own, ahead of the new ones on the path."""
    folder = HOME / "oldest"
    if not folder.exists():
        must("python", *INSTALL, "--no-deps", "--target", str(folder), *OLDEST_TRANSFORMERS)
    os.environ["PYTHONPATH"] = str(folder)
    # The new hub client lists a pytest plug-in that the old one lacks.
    must("pytest", "-p", "no:huggingface_hub", *(arguments or ["tests/tokens"]))


def main(command: str = "", *arguments: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("llmprof-magic needs Python 3.10 or later.")
    if command not in ("lab", "test", "oldest", "lint"):
        sys.exit(__doc__)
    set_up("test" if command == "oldest" else command)
    if command == "lab":
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        must("jupyter", "lab", "notebooks/01_quickstart.ipynb", *as_root, *arguments)
    elif command == "test":
        must("pytest", *arguments)
    elif command == "oldest":
        test_oldest(*arguments)
    else:
        must("ruff", "check", ".")
        must("ruff", "format", "--check", ".")
        must("mypy", "--strict")
        must("lint-imports")


if __name__ == "__main__":
    main(*sys.argv[1:])
