"""Runs a command in a new process, and measures its peak memory. It needs Linux."""

import re
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Measured:
    output: str  # the standard output
    peak_bytes: int  # the most resident memory, which includes the pages of mapped files


def run_measured(command: Sequence[str | Path], log: Path, should_kill: Callable[[], bool] | None = None) -> Measured:
    """Runs the command, with its output in `log`, and raises if it fails.

    `should_kill` is asked again and again. Once it is true the process gets SIGKILL, and it must not end before.
    """
    peak_bytes = 0
    was_killed = False
    with log.open("w") as output, subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, _read_peak_bytes(process.pid))
            if should_kill is not None and not was_killed and should_kill():
                process.kill()
                was_killed = True
            time.sleep(_POLL_SECONDS)
    if not was_killed and (process.returncode or should_kill is not None):
        raise RuntimeError(f"{command} ended with the code {process.returncode}:\n{log.read_text()}")
    return Measured(log.read_text(), peak_bytes)


def _read_peak_bytes(pid: int) -> int:
    """`getrusage` would not do, since its figure for a child starts at that of the parent."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0  # a process that has just ended has no such line
