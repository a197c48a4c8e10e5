import subprocess
import sys

import pytest

from llmprof_magic import cli


@pytest.mark.parametrize("command", ["", "estimate", "bench", "tune", "run", "report", "doctor"])
def test_each_command_prints_its_help(command, capsys):
    with pytest.raises(SystemExit) as exit:
        cli.main([*command.split(), "--help"])
    printed = capsys.readouterr().out
    assert exit.value.code == 0
    assert printed.startswith(f"usage: llmprof {command}")
    assert "%%" not in printed


def test_options_are_parsed_without_importing_numpy():
    code = "import sys, llmprof_magic.options; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
