"""An utterance's bytes: a file, a part of a shard, or what a command writes."""

import hashlib
import io
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from accel_asr.data.manifest import Utterance

_BUFFER_BYTES = 1 << 16


class _Span(io.RawIOBase):
    """Some bytes of a file, as a file. Measuring then reads a header, not the whole of the audio."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self._descriptor, self._start, self._size, self._position = descriptor, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = max(min(len(buffer), self._size - self._position), 0)
        content = os.pread(self._descriptor, wanted, self._start + self._position)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


@contextmanager
def opened(utterance: Utterance) -> Iterator[IO[bytes]]:
    """Raises `OSError`."""
    if utterance.is_command:
        yield io.BytesIO(_output(utterance.source, utterance.root))
        return
    with utterance.path.open("rb", buffering=0) as file:
        if utterance.span is None:
            yield file
        elif sum(utterance.span) > os.fstat(file.fileno()).st_size:
            raise OSError(0, f"{utterance.source} is cut short")
        else:
            yield io.BufferedReader(_Span(file.fileno(), *utterance.span), _BUFFER_BYTES)


def stamp(utterance: Utterance) -> int:
    """A hash of the file's name, size and times, so it changes whenever its bytes do. 0 where there is no file."""
    if utterance.is_command:
        return 0
    try:
        status = utterance.path.stat()
    except OSError:
        return 0
    facts = ascii([utterance.path, utterance.span, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return int.from_bytes(hashlib.sha256(facts.encode()).digest()[:8])


@lru_cache(maxsize=2)  # the segments of a recording follow each other while they are measured
def _output(command: str, folder: Path) -> bytes:
    done = subprocess.run(command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise OSError(0, f"the command ended with code {done.returncode} in {folder}" + f": {said}" * bool(said))
    return done.stdout
