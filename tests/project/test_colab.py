"""Installing the project over the packages that Colab comes with, and running the quickstart.

The environment differs from Colab's in these ways:

- It has only the packages in colab-packages.txt, and the Python that runs the tests.
- Its torch is the one that runs the tests, recorded for pip under Colab's version and without
  dependencies. Colab's own is a CUDA build of several gigabytes.
- It has no GPU, and nbclient takes the place of Colab's front end.
"""

import importlib.metadata
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.tools import ROOT, clean_environment, lacking

pytestmark = [pytest.mark.example, pytest.mark.colab, pytest.mark.model, pytest.mark.timeout(900)]

# Before adding a name here, check that Colab's list lacks it. If not, add it to our copy instead.
NOT_IN_COLAB = {"llmprof-magic", "ijson", "msgspec", "jedi"}
# As in docs/recipes.md. Colab lacks the jedi that its IPython needs; a newer one upgrades parso.
JEDI = "jedi<0.20"
HOSTED_EXTRAS = ("models", "quantize", "tables", "dask")
PIP_INSTALL = ("install", "--quiet", "--no-compile", "--disable-pip-version-check")
RUN_NOTEBOOK = """
import sys, nbclient, nbformat
notebook = nbformat.read(sys.argv[1], 4)
nbclient.execute(notebook)
nbformat.write(notebook, "executed.ipynb")
"""


def versions_in(text):
    pins = (line.split("==") for line in text.splitlines() if "==" in line)
    return {canonicalize_name(name): version for name, version in pins}


_, INSTALLED, ONLY_COMPARED = map(
    versions_in, Path(__file__).with_name("colab-packages.txt").read_text().split("\n\n")
)


class Colab:
    def __init__(self, folder):
        self.folder = folder
        home = folder / "env"
        venv.create(home, symlinks=True)
        self.python = home / "bin/python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
        pins = [f"{name}=={version}" for name, version in INSTALLED.items()]
        pip = (sys.executable, "-m", "pip", "--python", self.python)
        self.run(*pip, *PIP_INSTALL, "--no-deps", *pins)
        self._borrow_torch()

    def _borrow_torch(self):
        torch = importlib.metadata.distribution("torch")
        for name in torch.read_text("top_level.txt").split():
            (self.packages / name).symlink_to(torch.locate_file(name))
        version = ONLY_COMPARED["torch"]
        (record := self.packages / f"torch-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}")
        (record / "top_level.txt").write_text("torch")

    def run(self, *command):
        environment = clean_environment(self.folder) | {"PYTHONPATH": ""}
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def distributions(self):
        found = importlib.metadata.distributions(path=[str(self.packages)])
        return {canonicalize_name(each.name): each for each in found}


@pytest.fixture
def colab(tmp_path):
    if sys.platform != "linux" or sys.version_info[:2] not in ((3, 11), (3, 12)):
        lacking("This test needs Linux with Python 3.11 or 3.12, as Colab's packages do.")
    return Colab(tmp_path)


def test_installing_keeps_colabs_versions_and_the_quickstart_runs(colab):
    before = {name: each.version for name, each in colab.distributions().items()}
    colab.run(colab.python, "-m", "pip", *PIP_INSTALL, f"{ROOT}[models]", JEDI)
    after = colab.distributions()
    assert {name: after[name].version for name in before} == before
    assert set(after) - set(before) <= NOT_IN_COLAB
    assert colab.run(colab.python, "-W", "error", "-c", "import requests").stderr == ""

    preinstalled = INSTALLED | ONLY_COMPARED
    for needed in map(Requirement, after["llmprof-magic"].requires):
        if needed.marker and any(needed.marker.evaluate({"extra": e}) for e in HOSTED_EXTRAS):
            version = preinstalled.get(canonicalize_name(needed.name))
            assert version is None or version in needed.specifier, needed

    (colab.folder / "p.csv").write_bytes("id;prompt\n1;Où est le café ?\n".encode("cp1252"))
    reading = "import llmprof_magic; print(ascii(llmprof_magic.read_prompts('p.csv')))"
    assert colab.run(colab.python, "-c", reading).stdout.strip() == ascii(["Où est le café ?"])

    colab.run(colab.python, "-c", RUN_NOTEBOOK, ROOT / "notebooks/01_quickstart.ipynb")
    cells = nbformat.read(colab.folder / "executed.ipynb", 4).cells
    profiled = [cell for cell in cells if cell.source.startswith("%%llmprof ")]
    assert profiled
    for cell in profiled:
        shown = [output.get("data", {}).get("text/html", "") for output in cell.outputs]
        (card,) = (html for html in shown if "llmprof-card" in html)
        assert "tok/s" in card
