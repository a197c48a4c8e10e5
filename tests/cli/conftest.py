import subprocess
import sys

import pytest
from support.tools import clean_environment


@pytest.fixture
def llmprof(tmp_path):
    def run(*arguments, status=0, environment=None):
        done = subprocess.run(
            [sys.executable, "-m", "llmprof_magic", *arguments],
            cwd=tmp_path,
            env=clean_environment(tmp_path) | (environment or {}),
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done

    return run
