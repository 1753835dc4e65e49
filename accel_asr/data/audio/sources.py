"""An utterance's bytes: a file, a part of a shard, or what a command writes."""

import hashlib
import io
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from accel_asr.data.utterance import Utterance

_BUFFER_BYTES = 1 << 16
_LONGEST_MATCH = 64


class Content:
    """Bytes that are read by their position, so that no file's position moves."""

    __slots__ = ("_read", "_start", "size", "version")

    def __init__(self, read: Callable[[int, int], bytes], start: int, size: int, version: int = 0) -> None:
        """`read` takes a count and a position, as `os.pread` does."""
        self._read = read
        self._start = start
        self.size = size
        self.version = version  # changes whenever the bytes do, and so can key a cache in this process; or 0

    def at(self, position: int, count: int) -> bytes:
        count = min(count, self.size - position)
        return self._read(count, self._start + position) if count > 0 else b""

    def between(self, start: int, end: int) -> "Content":
        version = hash((self.version, start, end)) if self.version else 0
        return Content(self._read, self._start + start, end - start, version)

    def with_header(self, header: bytes) -> "Content":
        """The same bytes, but with `header` in place of the first ones."""

        def read(count: int, position: int) -> bytes:
            replaced = header[position : position + count]
            return replaced + self.at(position + len(replaced), count - len(replaced))

        return Content(read, 0, self.size, hash((self.version, header)) if self.version else 0)

    def search(self, pattern: re.Pattern[bytes], start: int) -> Iterator[int]:
        """The positions of the matches from `start` on. A match may be at most `_LONGEST_MATCH` bytes long."""
        for position in range(start, self.size, _BUFFER_BYTES):
            for match in pattern.finditer(self.at(position, _BUFFER_BYTES + _LONGEST_MATCH)):
                if match.start() < _BUFFER_BYTES:
                    yield position + match.start()

    def as_file(self) -> IO[bytes]:
        return io.BufferedReader(_ContentFile(self), _BUFFER_BYTES)


class _ContentFile(io.RawIOBase):
    """Some bytes of a file, as a file. Measuring then reads a header, not the whole of the audio."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._content.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        found = self._content.at(self._position, len(buffer))
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)


class Source:
    """An utterance's open bytes, both as a file and by position. Raises `OSError`."""

    __slots__ = ("_owned", "content", "file")

    def __init__(self, utterance: Utterance) -> None:
        self.file: IO[bytes]
        self._owned: IO[bytes]
        if utterance.is_command:
            whole = _output(utterance.source, utterance.root)
            self.file = self._owned = io.BytesIO(whole)
            self.content = Content(lambda count, position: whole[position : position + count], 0, len(whole))
            return
        path = os.path.join(utterance.root, utterance.source)  # noqa: PTH118 - pathlib is slow
        self.file = self._owned = io.FileIO(path)
        status = os.fstat(self.file.fileno())
        version = hash((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        self.content = Content(partial(os.pread, self.file.fileno()), 0, status.st_size, version)
        if utterance.span is not None:
            if sum(utterance.span) > status.st_size:
                self.close()
                raise OSError(0, f"{utterance.source} is cut short")
            self.content = self.content.between(utterance.span[0], sum(utterance.span))
            self.file = self.content.as_file()

    def close(self) -> None:
        self._owned.close()


@contextmanager
def opened(utterance: Utterance) -> Iterator[IO[bytes]]:
    """Raises `OSError`."""
    with closing(Source(utterance)) as source:
        yield source.file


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
