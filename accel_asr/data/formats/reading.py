"""What the readers of all formats share: lines of text, parts to work on in parallel, and a record of what was read."""

import gzip
import hashlib
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from accel_asr.data.cues import Joining
from accel_asr.data.manifest import DataError, Fault, Utterance

MAX_LINE_CHARACTERS = 1_000_000
PART_ROWS = 5000
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8."

CUES_STAMP = "cues:"

_HASHED_BYTES = 1 << 20

Row = Utterance | Fault
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    audio_root: Path | None = None
    text_column: str | None = None
    allow_pipes: bool = False
    subtitles: bool = True
    joining: Joining = field(default_factory=Joining)


@dataclass(frozen=True)
class Origin:
    """Where rows come from."""

    manifest: Path
    root: Path
    options: Options
    is_json: bool = False  # then a row with `source` and `target` is in our own format, and has only our names


@dataclass(frozen=True)
class Part:
    """Some rows of a manifest, not yet parsed. It travels to another process."""

    rows: Callable[[], Iterable[Row]]
    size: int = PART_ROWS  # or a guess


@dataclass
class Reading:
    options: Options
    store: Path | None = None  # a folder for audio that cannot be read where it lies
    stamps: dict[str, str] = field(default_factory=dict)  # of each file that the rows depend on, present or not
    faults: list[Fault] = field(default_factory=list)  # that belong to no part

    def origin(self, manifest: Path, is_json: bool = False) -> Origin:
        return Origin(manifest, self.options.audio_root or manifest.parent, self.options, is_json)

    def note_cues(self) -> None:
        """The rows depend on how cues are joined."""
        self.stamps[CUES_STAMP] = repr(self.options.joining)

    def has(self, path: Path) -> bool:
        return self.stamps.setdefault(str(path), stamp(path)) != "absent"

    @contextmanager
    def text(self, path: Path) -> Iterator[IO[str]]:
        """Bad bytes become surrogates, so that a message can give their line."""
        self.has(path)
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        try:
            with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
                yield file
        except (OSError, EOFError, zlib.error) as error:
            why = getattr(error, "strerror", None) or error
            raise DataError(Fault(path, 0, f"cannot read the manifest: {why}.")) from None

    def start(self, path: Path) -> str:
        with self.text(path) as file:
            return file.read(1 << 14).lstrip()

    def lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        with self.text(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if "\0" in line and number == 1:
                    raise DataError(Fault(path, 1, NOT_UTF8))
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DataError(Fault(path, number, f"the line is over {MAX_LINE_CHARACTERS:,} characters long."))
                if "\0" in line or (not line.isascii() and NOT_TEXT.search(line)):
                    self.faults.append(Fault(path, number, NOT_UTF8))
                # Files joined with `cat` carry a byte-order mark in the middle.
                elif (line := line.removeprefix("\ufeff").removesuffix("\n")) and not line.isspace():
                    yield number, line


Reader = Callable[[Path, Reading], Iterator[Part]]


def stamp(path: Path) -> str:
    """Changes when the file does. Times are too coarse for a small file that is rewritten at once."""
    try:
        status = path.stat()
        if not path.is_file():
            return "no file"
        if status.st_size <= _HASHED_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return "absent"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def in_parts(items: Iterable[T], parse: Callable[[T], Iterable[Row]]) -> Iterator[Part]:
    """If the file turns out to be broken, what came before is still yielded."""
    iterator = iter(items)
    while True:
        taken: list[T] = []
        try:
            taken.extend(itertools.islice(iterator, PART_ROWS))
        except DataError:
            yield Part(partial(_parse_all, parse, taken), len(taken))
            raise
        if taken:
            yield Part(partial(_parse_all, parse, taken), len(taken))
        if len(taken) < PART_ROWS:
            return


def _parse_all(parse: Callable[[T], Iterable[Row]], items: list[T]) -> Iterator[Row]:
    return itertools.chain.from_iterable(map(parse, items))
