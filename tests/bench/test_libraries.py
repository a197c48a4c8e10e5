"""Variants whose library is missing, too old or broken, and the type that 4-bit layers use."""

import json
import re

import pytest
import torch
from packaging.requirements import Requirement
from support.models import saved_tiny
from transformers import AutoModelForCausalLM
from transformers.utils import import_utils

from llmprof_magic import compare_models

pytestmark = [pytest.mark.model, pytest.mark.slow]
BRIEF = {"repeat": 1, "warmup": 0, "max_new_tokens": 2, "progress": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_tiny(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a release of a library first on the path, which a worker process inherits."""

    def install(name, version, code=""):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(code)
        (record := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (record / "top_level.txt").write_text(name)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def error_of(folder, variant):
    return compare_models(folder, variants={"v": variant}, **BRIEF).table.error["v"]


HQQ_CACHE = {"cache": "quantized", "generate_kwargs": {"cache_config": {"backend": "hqq"}}}


@pytest.mark.parametrize(
    ("name", "version", "variant"),
    [
        ("torchao", "0.10.0", {"quantize": "int8"}),
        ("bitsandbytes", "0.42.0+cu121", {"quantize": "nf4"}),
        ("accelerate", "0.20.3", {"model_kwargs": {"device_map": "cpu"}}),
        ("hqq", "0.1.8", HQQ_CACHE),
    ],
)
def test_an_old_library_gets_a_command_that_replaces_it(folder, install, name, version, variant):
    install(name, version)
    error = error_of(folder, variant)
    wanted = Requirement(re.search(r'pip install --upgrade "(.+)"`$', error)[1])
    needed = getattr(import_utils, f"{name.upper()}_MIN_VERSION")
    assert wanted.name == name
    assert (version in wanted.specifier, needed in wanted.specifier) == (False, True)
    assert f"{name} {needed} or later, but {version} is installed" in error


def test_a_library_that_cannot_be_imported_is_named(folder, install):
    install("torchao", "99", "import torch; torch.no_such_function")
    error = error_of(folder, {"quantize": "int8"})
    assert re.search("torchao cannot be imported.*no_such_function.*--upgrade torchao", error)


@pytest.mark.usefixtures("workers_in_this_process")
@pytest.mark.parametrize(
    ("saved", "is_in_config", "asked", "expected"),
    [
        ("bfloat16", True, None, torch.bfloat16),
        ("float16", True, None, torch.float16),
        ("float16", False, None, torch.float16),
        ("float16", True, "bfloat16", torch.bfloat16),
        ("float32", True, None, torch.float32),
    ],
)
def test_4_bit_layers_compute_in_the_models_dtype(tmp_path, saved, is_in_config, asked, expected):
    saved_tiny(tmp_path, "llama", hidden_size=64, intermediate_size=64)
    AutoModelForCausalLM.from_pretrained(tmp_path, dtype=saved).save_pretrained(tmp_path / "cast")
    for file in (tmp_path / "cast").iterdir():
        file.replace(tmp_path / file.name)
    if not is_in_config:
        config = json.loads((tmp_path / "config.json").read_text())
        del config["dtype"]
        (tmp_path / "config.json").write_text(json.dumps(config))
    variants = {"v": {"quantize": "nf4", "dtype": asked}}
    exec(compare_models(tmp_path, variants=variants, **BRIEF).code, names := {})
    layers = [each for each in names["model"].modules() if type(each).__name__ == "Linear4bit"]
    assert {layer.compute_dtype for layer in layers} == {expected}
