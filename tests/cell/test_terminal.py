import sys

import pexpect
from support.tools import clean_environment


def test_terminal_ipython_prints_the_figures_as_text(tmp_path):
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    shell = pexpect.spawn(
        sys.executable, arguments, env=clean_environment(tmp_path), encoding="utf-8", timeout=60
    )

    def enter(text, then):
        shell.sendline(text)
        shell.expect_exact(f"In [{then}]:")
        return shell.before

    with shell:
        shell.expect_exact("In [1]:")
        enter("%load_ext llmprof_magic", 2)
        shown = enter("%%llmprof demo\nx = 6 * 7\nx\n\n", 3)
        assert "Out[2]: 42" in shown
        assert "Peak RAM" in shown
        assert "No VRAM, GPU power or GPU utilisation: " in shown
        assert "<div" not in shown
        assert "Wall time" in enter("demo", 4)
