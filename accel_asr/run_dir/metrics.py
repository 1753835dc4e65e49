"""`metrics.jsonl` and `train.log`."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from accel_asr.utils import disk

METRICS_FILE, LOG_FILE = "metrics.jsonl", "train.log"
WANDB_ID = "wandb-id.txt"


class LineFile:
    """Appends whole lines. On a full disk they wait in memory, so that training goes on and none is lost."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting = bytearray()
        self._lock = threading.Lock()

    def add(self, line: str) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._waiting += f"{line}\n".encode(errors="backslashreplace")
            self._write(sync=False)

    def sync(self) -> None:
        with self._lock:
            self._write(sync=True)

    def _write(self, sync: bool) -> None:
        with self.path.open("ab", buffering=0) as file:
            while self._waiting:
                del self._waiting[: file.write(self._waiting)]
            if sync:
                disk.fsync(file.fileno())


def whole_lines(path: Path) -> list[bytes]:
    """Without a last line that a kill cut short."""
    return [line + b"\n" for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines that are sound."""
    return [fields for line in whole_lines(path) if (fields := _parsed(line))]


def base_line_for(test: Mapping[str, Any], lines: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """The base's line for a `test` line. There is none if the set or the way to score it has changed since."""
    names = ("set", "digest", "decoder", "normalizer", "scoring")
    bases = (line for line in lines if line["event"] == "base")
    return next((line for line in bases if all(line.get(name) == test.get(name) for name in names)), None)


def truncate_metrics(path: Path, length: int, keep: Callable[[str], bool]) -> int:
    """Drop what a resumed run will write again: the lines after `length`, except the events to keep."""
    lines = whole_lines(path)
    kept = lines[:length] + [line for line in lines[length:] if keep(_parsed(line).get("event", ""))]
    if path.exists() and path.stat().st_size != sum(map(len, kept)):
        disk.write_file(path, b"".join(kept))
    return len(kept)


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line)
        return fields if isinstance(fields["event"], str) and isinstance(fields["step"], int) else {}
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}  # a power cut can leave zeros where unsynced lines were
