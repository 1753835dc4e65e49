"""Text files that grow a line at a time, such as the log and the metrics, and that survive a kill or a full disk."""

import contextlib
import threading
from pathlib import Path

from accel_asr.utils import disk


class LineFile:
    """Appends lines to a file, from any thread.

    While the disk is full the lines wait in memory, so that training goes on and none is lost.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = bytearray()
        self._lock = threading.Lock()

    def append(self, line: str) -> None:
        """Writes the line, or keeps it for the next call if writing fails."""
        with self._lock, contextlib.suppress(OSError):
            self._unwritten += f"{line}\n".encode(errors="backslashreplace")
            self._write(sync=False)

    def sync(self) -> None:
        """Makes all lines so far durable on the disk, or raises `OSError`."""
        with self._lock:
            self._write(sync=True)

    def _write(self, sync: bool) -> None:
        # An unbuffered write returns how many bytes it took, so after an error exactly the rest is still waiting.
        with self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                written_bytes = file.write(self._unwritten)
                del self._unwritten[:written_bytes]
            if sync:
                disk.fsync(file.fileno())


def read_complete_lines(path: Path) -> list[bytes]:
    """Returns the lines with their newlines, but not a last line that a kill cut short. A missing file has none."""
    if not path.exists():
        return []
    return [line + b"\n" for line in path.read_bytes().split(b"\n")[:-1]]
