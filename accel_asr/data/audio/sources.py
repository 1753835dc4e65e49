"""Opens the bytes of an utterance's audio: a file, a range of bytes in a shard, or the output of a shell command.

A shard is a file that holds many clips, such as a tar file. Each clip is a member of it, and `Utterance.span` gives the
member's first byte and its size.
"""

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
_MAX_MATCH_BYTES = 64
_STAMP_BYTES = 8
_MAX_QUOTED_CHARACTERS = 200  # of a failed command's error output


class ByteView:
    """A read-only range of bytes. Every read names its position, so reading never moves a file's own position.

    `cache_key` is the key for caching what was learned about the bytes, and changes whenever they do. It comes from
    Python's `hash`, so it is valid only in this process. It is 0, for no caching, if the bytes are a command's output.
    """

    __slots__ = ("_pread", "_start", "cache_key", "size")

    def __init__(self, pread: Callable[[int, int], bytes], start: int, size: int, cache_key: int = 0) -> None:
        """Views `size` bytes from `start` on. `pread` takes a count and a position, as `os.pread` does."""
        self._pread = pread
        self._start = start
        self.size = size
        self.cache_key = cache_key

    def read(self, position: int, count: int) -> bytes:
        """Returns `count` bytes from `position` on, or fewer if the view ends first."""
        count = min(count, self.size - position)
        return self._pread(count, self._start + position) if count > 0 else b""

    def slice(self, start: int, end: int) -> "ByteView":
        """Returns a view of the bytes from `start` up to `end`."""
        cache_key = hash((self.cache_key, start, end)) if self.cache_key else 0
        return ByteView(self._pread, self._start + start, end - start, cache_key)

    def with_header(self, header: bytes) -> "ByteView":
        """Returns a view of the same size, in which `header` replaces the first bytes."""

        def pread(count: int, position: int) -> bytes:
            from_header = header[position : position + count]
            return from_header + self.read(position + len(from_header), count - len(from_header))

        cache_key = hash((self.cache_key, header)) if self.cache_key else 0
        return ByteView(pread, 0, self.size, cache_key)

    def search(self, pattern: re.Pattern[bytes], start: int) -> Iterator[int]:
        """Yields the position of each match from `start` on. A match must not be longer than `_MAX_MATCH_BYTES`."""
        for position in range(start, self.size, _BUFFER_BYTES):
            # The blocks overlap, so that a match across a boundary is found. It belongs to the block it starts in.
            for match in pattern.finditer(self.read(position, _BUFFER_BYTES + _MAX_MATCH_BYTES)):
                if match.start() < _BUFFER_BYTES:
                    yield position + match.start()

    def as_file(self) -> IO[bytes]:
        """Returns a seekable file object over these bytes, with a position of its own."""
        return io.BufferedReader(_ByteViewFile(self), _BUFFER_BYTES)


class _ByteViewFile(io.RawIOBase):
    """Presents a `ByteView` as a file. It reads on demand, so measuring a member of a shard reads just its header."""

    def __init__(self, content: ByteView) -> None:
        self._content = content
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._content.size
        self._position = max(offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._content.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class Source:
    """The open bytes of an utterance's audio, both as a `file` for decoders and as `content` for header parsers.

    The constructor raises `OSError` if they cannot be opened.
    """

    __slots__ = ("_underlying_file", "content", "file")

    def __init__(self, utterance: Utterance) -> None:
        self.file: IO[bytes]
        self._underlying_file: IO[bytes]  # for a member of a shard, this is the whole shard
        if utterance.is_command:
            output = _run_command(utterance.source, utterance.root)
            self.file = self._underlying_file = io.BytesIO(output)
            self.content = ByteView(lambda count, position: output[position : position + count], 0, len(output))
            return

        path = os.path.join(utterance.root, utterance.source)  # noqa: PTH118 - pathlib is slow
        self.file = self._underlying_file = io.FileIO(path)
        status = os.fstat(self.file.fileno())
        cache_key = hash((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        self.content = ByteView(partial(os.pread, self.file.fileno()), 0, status.st_size, cache_key)
        if utterance.span is not None:
            start, size = utterance.span
            if start + size > status.st_size:
                self.close()
                raise OSError(0, f"{utterance.source} is cut short")  # errno 0, so that the text is the `strerror`
            self.content = self.content.slice(start, start + size)
            self.file = self.content.as_file()

    def close(self) -> None:
        self._underlying_file.close()


@contextmanager
def open_bytes(utterance: Utterance) -> Iterator[IO[bytes]]:
    """Opens the undecoded bytes of an utterance's audio as a file. Raises `OSError` if they cannot be opened."""
    with closing(Source(utterance)) as source:
        yield source.file


def compute_stamp(utterance: Utterance) -> int:
    """Returns the file's stamp: a hash of its path, size, mtime and ctime, which changes whenever its bytes do.

    It is 0 for a command or a missing file. Unlike `ByteView.cache_key`, it is the same in every process. A manifest's
    index (its cached table of rows) stores stamps on the disk, so the way they are computed must not change.
    """
    if utterance.is_command:
        return 0
    try:
        status = utterance.path.stat()
    except OSError:
        return 0
    identity = ascii([utterance.path, utterance.span, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:_STAMP_BYTES])


@lru_cache(maxsize=2)  # the segments of one recording are measured in a row, and so share one run of its command
def _run_command(command: str, folder: Path) -> bytes:
    """Runs a shell command in `folder`, and returns its standard output. Raises `OSError` if the command fails.

    The command comes from a manifest, as in Kaldi's wav.scp. Such a manifest is accepted only with `data.allow_pipes`.
    """
    result = subprocess.run(command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode:
        message = f"the command ended with code {result.returncode} in {folder}"
        last_error_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if last_error_line:
            message += f": {last_error_line[:_MAX_QUOTED_CHARACTERS]}"
        raise OSError(0, message)
    return result.stdout
