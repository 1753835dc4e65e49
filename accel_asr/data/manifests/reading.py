"""What the readers of all formats share: lines of text, parts to work on in parallel, and a record of what was read."""

import codecs
import gzip
import hashlib
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TypeVar

from accel_asr.data.manifests.columns import Chosen
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.utterance import DataError, Fault, Utterance
from accel_asr.job import DataSection

MAX_LINE_CHARACTERS = 1_000_000
MAX_FAULTS = 100_000  # that are held in memory. Reading stops there.
TOO_MANY_FAULTS = f"reading stopped after {MAX_FAULTS:,} problems. Is this a manifest?"
PART_ROWS = 5000
RECORDING_ROWS = 500  # what a recording with cues counts for in a part, since its gaps are searched for speech
NOT_TEXT = re.compile("[\0\ud800-\udfff]")

CUES_STAMP = "cues:"

_HASHED_BYTES = 1 << 20
_SPARE_BLANK_LINES, _BLANK_LINES_PER_ROW = 1_000_000, 10
_CHARACTERS_PER_ROW = 2000  # longer lines count for more rows, which bounds a part's memory

Row = Utterance | Fault
T = TypeVar("T")


@dataclass(frozen=True)
class ManifestOptions:
    audio_root: Path | None = None
    audio_column: str | None = None
    text_column: str | None = None
    encoding: str = "utf-8"
    allow_pipes: bool = False
    subtitles: bool = True
    joining: Joining = field(default_factory=Joining)
    needs_header: bool = False  # a table without one is not taken for a manifest

    @classmethod
    def of(cls, settings: DataSection, own_root: Path | None = None, whole: bool = False) -> "ManifestOptions":
        """`own_root` is one manifest's, in place of `data.audio_root`."""
        joining = Joining(
            settings.join, settings.max_seconds, settings.max_gap_seconds, settings.gap_share, settings.find_speech
        )
        return cls(
            audio_root=own_root or settings.audio_root,
            audio_column=settings.audio_column,
            text_column=settings.text_column,
            encoding=settings.encoding,
            allow_pipes=settings.allow_pipes,
            subtitles=settings.subtitles,
            joining=Joining("whole") if whole else joining,
        )

    @cached_property
    def columns(self) -> Chosen:
        return Chosen(self.audio_column, self.text_column)

    @property
    def wrong_encoding(self) -> str:
        """The message for bytes that are no text in this encoding."""
        return (
            f"this is not {self.encoding.upper()} text. Set data.encoding to the file's encoding, "
            'such as "cp1252" or "utf-16", or save the file as UTF-8.'
        )

    @property
    def without_listening(self) -> "ManifestOptions":
        """For a quick look at a manifest."""
        return replace(self, joining=replace(self.joining, finds_speech=False))


@dataclass(frozen=True)
class Origin:
    """Where rows come from."""

    manifest: Path
    root: Path
    options: ManifestOptions
    is_json: bool = False  # then a row with `source` and `target` is in our own format, and has only our names


@dataclass(frozen=True)
class Part:
    """Some rows of a manifest, not yet parsed. It travels to another process."""

    rows: Callable[[], Iterable[Row]]
    size: int = PART_ROWS  # or a guess


@dataclass
class Reading:
    options: ManifestOptions
    store: Path | None = None  # a folder for audio that cannot be read where it lies
    stamps: dict[str, str] = field(default_factory=dict)  # of each file that the rows depend on, present or not
    faults: list[Fault] = field(default_factory=list)  # that belong to no part
    supervisions: set[int] = field(default_factory=set)  # hashes of those that Lhotse's cuts have listed so far

    def origin(self, manifest: Path, is_json: bool = False) -> Origin:
        return Origin(manifest, self.options.audio_root or manifest.parent, self.options, is_json)

    def note_cues(self) -> None:
        """The rows depend on how cues are joined."""
        self.stamps[CUES_STAMP] = repr(self.options.joining)

    def has(self, path: Path) -> bool:
        return self.stamps.setdefault(str(path), stamp(path)) != "absent"

    def text(self, path: Path) -> AbstractContextManager[IO[str]]:
        self.has(path)
        return open_text(path, self.options)

    def start(self, path: Path) -> str:
        with self.text(path) as file:
            return file.read(1 << 14).lstrip()

    def add_fault(self, fault: Fault) -> None:
        """For one that could be on every line."""
        self.faults.append(fault)
        if fault.kind is None and len(self.faults) >= MAX_FAULTS:
            raise DataError(Fault(fault.file, 0, TOO_MANY_FAULTS))

    def lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        blank = 0
        with self.text(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if "\0" in line and number == 1:
                    raise DataError(Fault(path, 1, self.options.wrong_encoding))
                if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    raise DataError(Fault(path, number, f"the line is over {MAX_LINE_CHARACTERS:,} characters long."))
                if "\0" in line or (not line.isascii() and NOT_TEXT.search(line)):
                    self.add_fault(Fault(path, number, self.options.wrong_encoding))
                # Files joined with `cat` carry a byte-order mark in the middle.
                elif (line := line.removeprefix("\ufeff").removesuffix("\n")) and not line.isspace():
                    yield number, line
                elif (blank := blank + 1) > _SPARE_BLANK_LINES + _BLANK_LINES_PER_ROW * (number - blank):
                    raise DataError(Fault(path, number, f"over {_SPARE_BLANK_LINES:,} lines are blank. Remove them."))


Reader = Callable[[Path, Reading], Iterator[Part]]


@contextmanager
def open_text(path: Path, options: ManifestOptions, kind: str | None = None) -> Iterator[IO[str]]:
    """Bad bytes become surrogates, so that a message can give their line. `kind` is that of a failure to read."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    encoding = "utf-8-sig" if options.encoding == "utf-8" else options.encoding
    try:
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            if not encoding.startswith("utf-8") and file.buffer.peek(3).startswith(codecs.BOM_UTF8):  # type: ignore[attr-defined]
                raise DataError(Fault(path, 1, f"its byte-order mark says UTF-8, but data.encoding is {encoding}."))
            yield file
    except UnicodeError:  # UTF-16 has errors that no surrogate stands for
        raise DataError(Fault(path, 0, options.wrong_encoding)) from None
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise DataError(Fault(path, 0, f"cannot read the {'file' if kind else 'manifest'}: {why}.", kind)) from None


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


def by_characters(entry: tuple[int, str | list[str], *tuple[object, ...]]) -> int:
    """How many rows a numbered line, or its cells, count for in a part."""
    text = entry[1]
    return 1 + (len(text) if isinstance(text, str) else sum(map(len, text))) // _CHARACTERS_PER_ROW


def in_parts(
    items: Iterable[T], parse: Callable[[T], Iterable[Row]], weigh: Callable[[T], int] = lambda item: 1
) -> Iterator[Part]:
    """`weigh` gives the rows that an item counts for. If the file turns out broken, what came before is yielded."""
    taken: list[T] = []
    weight = 0
    try:
        for item in items:
            taken.append(item)
            if (weight := weight + weigh(item)) >= PART_ROWS:
                yield Part(partial(_parse_all, parse, taken), len(taken))
                taken, weight = [], 0
    except DataError:
        yield Part(partial(_parse_all, parse, taken), len(taken))
        raise
    if taken:
        yield Part(partial(_parse_all, parse, taken), len(taken))


def _parse_all(parse: Callable[[T], Iterable[Row]], items: list[T]) -> Iterator[Row]:
    return itertools.chain.from_iterable(map(parse, items))
