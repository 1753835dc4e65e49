"""The package refuses to start on Windows, and points to WSL."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

AS_ON_WINDOWS = """
import runpy, signal, sys
sys.platform, sys.modules["fcntl"] = "win32", None
del signal.SIGUSR1, signal.SIGHUP
"""


@pytest.mark.parametrize(
    "start",
    [
        "from accel_asr.cli.app import main; main()",
        "runpy.run_module('accel_asr', run_name='__main__')",
        "import accel_asr; accel_asr.train('job.toml')",
        "from accel_asr.models import Family",
    ],
)
def test_windows_gets_one_line_that_names_wsl(start):
    words = [sys.executable, "-c", AS_ON_WINDOWS + start]
    done = subprocess.run(words, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    (line,) = (done.stdout + done.stderr).splitlines()
    assert "WSL" in line and done.returncode == 1
