"""Runs the commands and the Python program of docs/tutorial.md, with the real models, and shows their output.

python -m scripts.real_models.tutorial
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.measuring import ROOT

PAGE = ROOT / "docs" / "tutorial.md"


def main() -> None:
    """The exit code is that of the first step that fails."""
    steps = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        steps.append(code if language == "sh" else f"python -c {shlex.quote(code)}")
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            ["bash", "-ex", "-c", "\n".join(steps)], cwd=folder, env=os.environ | {"PATH": search_path}
        )
    raise SystemExit(result.returncode)


if __name__ == "__main__":
    main()
