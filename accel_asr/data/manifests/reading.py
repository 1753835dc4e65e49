"""What the readers of all manifest formats share.

One process goes through a manifest and cuts it into parts: chunks of rows that are not parsed yet. Worker processes
parse the parts. Meanwhile a context records a stamp for each file that the rows depend on. A stamp is a string that
changes when the file does, so it tells whether the manifest's index, the cache of its parsed rows, is still valid.

A cue is one timed line of a long recording's transcript, such as a subtitle. joining.py joins cues into utterances.
"""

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

from accel_asr.data.manifests.columns import ChosenColumns
from accel_asr.data.manifests.cues import Joining
from accel_asr.data.utterance import DataError, Fault, Utterance
from accel_asr.job import DataSection

MAX_LINE_CHARACTERS = 1_000_000
MAX_FAULTS = 100_000  # Faults are held in memory, so reading stops at this many.
TOO_MANY_FAULTS = f"reading stopped after {MAX_FAULTS:,} problems. Is this a manifest?"
PART_ROWS = 5000  # The number of ordinary rows in a part.
# A recording with subtitles counts as this many rows of a part, since searching it for speech is slow.
RECORDING_WEIGHT = 500
# Matches NUL, and the surrogates that replace undecodable bytes. Either one means that the encoding is wrong.
INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
# The entry of `stamps` that holds the options by which subtitle cues were joined, if the manifest has any cues.
CUES_STAMP = "cues:"

_ABSENT_STAMP = "absent"
_MAX_HASHED_BYTES = 1 << 20  # The stamp of a file up to this size is a hash of its content.
_START_CHARACTERS = 1 << 14  # How much of a file's start is read to recognize its format.
_MAX_LEADING_BLANKS = 1 << 20  # How much whitespace is skipped in search of that start, before the file is refused.
# A small gzip file can unpack to billions of blank lines. A file may have the sum of these two allowances.
_MAX_BLANK_LINES = 1_000_000
_MAX_BLANK_LINES_PER_ROW = 10
_CHARACTERS_PER_ROW = 2000  # A longer line counts as several rows, which bounds the memory that a part takes.

Row = Utterance | Fault
NumberedLine = tuple[int, str]  # A line's number, counted from 1, and its text.
Item = TypeVar("Item")


@dataclass(frozen=True)
class ManifestOptions:
    """The settings that decide how a manifest is read. Most are the job's `data` keys of the same name.

    The name of a cached index is a hash of these fields, so reordering them would make every run index its data again.
    """

    audio_root: Path | None = None
    audio_column: str | None = None
    text_column: str | None = None
    encoding: str = "utf-8"
    allow_pipes: bool = False
    subtitles: bool = True
    joining: Joining = field(default_factory=Joining)
    # Whether a table without a header counts as no manifest. It is set to test which of a folder's files are manifests.
    needs_header: bool = False
    # Whether a row must have a transcript. `label` turns it off, and a row without one then gets an empty transcript.
    needs_text: bool = True

    @classmethod
    def of(cls, settings: DataSection, own_root: Path | None = None, whole: bool = False) -> "ManifestOptions":
        """Returns the options that the job's `[data]` section sets.

        `own_root` replaces `data.audio_root` for one manifest. With `whole`, all timed rows of a recording become one
        utterance, so that the recording can be scored whole.
        """
        if whole:
            joining = Joining("whole")
        else:
            joining = Joining(
                which=settings.join,
                seconds=settings.max_seconds,
                gap_seconds=settings.max_gap_seconds,
                gap_share=settings.gap_share,
                finds_speech=settings.find_speech,
            )
        return cls(
            audio_root=own_root or settings.audio_root,
            audio_column=settings.audio_column,
            text_column=settings.text_column,
            encoding=settings.encoding,
            allow_pipes=settings.allow_pipes,
            subtitles=settings.subtitles,
            joining=joining,
        )

    @cached_property
    def chosen_columns(self) -> ChosenColumns:
        return ChosenColumns(self.audio_column, self.text_column)

    @property
    def wrong_encoding_message(self) -> str:
        """The message for bytes that cannot be decoded with `encoding`."""
        return (
            f"this is not {self.encoding.upper()} text. Set data.encoding to the file's encoding, "
            'such as "cp1252" or "utf-16", or save the file as UTF-8.'
        )

    def without_speech_detection(self) -> "ManifestOptions":
        """Returns options that skip the slow search for speech between cues, for a quick look at a manifest."""
        return replace(self, joining=replace(self.joining, finds_speech=False))


@dataclass(frozen=True)
class Origin:
    """Where some rows come from, and how to read them. It is all that a worker process needs to parse a row."""

    manifest: Path
    root: Path  # The folder in which the rows' relative paths start.
    options: ManifestOptions
    # Whether the rows are JSON. A JSON row with "source" and "target" is in accel-asr's own format, in which other
    # toolkits' names, such as "start" or "id", are only extra fields.
    is_json: bool = False


@dataclass(frozen=True)
class Part:
    """A chunk of a manifest's rows, not parsed yet. It is pickled and sent to a worker process."""

    rows: Callable[[], Iterable[Row]]  # Parses the rows.
    size: int = PART_ROWS  # The number of rows, or an estimate of it.


@dataclass
class ReadContext:
    """The context of one pass over a manifest: its options, and what the readers have recorded so far.

    Readers open and look for files through this object, so that each file gets a stamp.
    """

    options: ManifestOptions
    # A folder for audio that must be extracted before it can be read, as from Parquet. It is the index's folder.
    extraction_folder: Path | None = None
    # By path, the stamp of each file that the rows depend on. A file that was looked for but is absent has one too.
    stamps: dict[str, str] = field(default_factory=dict)
    # Faults that were found while cutting the manifest into parts. They are passed on after the next part.
    faults: list[Fault] = field(default_factory=list)
    # The hashes of the Lhotse supervisions that were read so far. Cuts in different files may repeat one.
    seen_supervisions: set[int] = field(default_factory=set)

    def audio_root_for(self, manifest: Path) -> Path:
        """Returns the folder in which the manifest's relative paths start."""
        return self.options.audio_root or manifest.parent

    def make_origin(self, manifest: Path, is_json: bool = False) -> Origin:
        return Origin(manifest, self.audio_root_for(manifest), self.options, is_json)

    def stamp_joining_options(self) -> None:
        """Records that the rows depend on how cues are joined, so that changing those options builds a new index."""
        self.stamps[CUES_STAMP] = repr(self.options.joining)

    def stamp_file(self, path: Path) -> str:
        """Records that the rows depend on this file, or on its absence. Returns the file's stamp.

        The first stamp is kept. So if the file changes during this pass, the next run sees that the index is stale.
        """
        name = str(path)
        if name not in self.stamps:
            self.stamps[name] = compute_file_stamp(path)
        return self.stamps[name]

    def exists(self, path: Path) -> bool:
        """Returns whether the file or folder exists, and stamps it."""
        return self.stamp_file(path) != _ABSENT_STAMP

    def find_existing(self, paths: Iterable[Path]) -> Path | None:
        """Returns the first of the paths that exists, and stamps those that it tried."""
        return next(filter(self.exists, paths), None)

    def open_text(self, path: Path) -> AbstractContextManager[IO[str]]:
        """Opens a text file in the job's encoding, and stamps it."""
        self.stamp_file(path)
        return open_text(path, self.options)

    def read_start(self, path: Path) -> str:
        """Returns enough of a file's start to recognize its format, without leading whitespace."""
        with self.open_text(path) as file:
            for _ in range(_MAX_LEADING_BLANKS // _START_CHARACTERS):
                chunk = file.read(_START_CHARACTERS)
                if not chunk.isspace():  # The empty chunk at the end of the file passes this test too.
                    start = chunk.lstrip()
                    return start + file.read(_START_CHARACTERS - len(start))
        raise DataError(Fault(path, 1, f"the file starts with {_MAX_LEADING_BLANKS:,} blank characters. Remove them."))

    def add_fault(self, fault: Fault) -> None:
        """Records a fault, and raises `DataError` at `MAX_FAULTS`. Use it for a fault that could be on every line.

        A fault with a `kind` never raises. It only leaves one row out, so the rest of the manifest is still usable.
        """
        self.faults.append(fault)
        if fault.kind is None and len(self.faults) >= MAX_FAULTS:
            raise DataError(Fault(fault.file, 0, TOO_MANY_FAULTS))

    def read_lines(self, path: Path) -> Iterator[NumberedLine]:
        """Yields the lines that are not blank, without their line ends. One that cannot be decoded becomes a fault."""
        blank_count = 0
        with self.open_text(path) as file:
            # The limit keeps a file without line breaks from being read into memory whole.
            # One character more than is allowed shows that a line is too long.
            read_line = partial(file.readline, MAX_LINE_CHARACTERS + 1)
            for number, line in enumerate(iter(read_line, ""), 1):
                if "\0" in line and number == 1:  # UTF-16, or a binary file
                    raise DataError(Fault(path, 1, self.options.wrong_encoding_message))
                if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    raise DataError(Fault(path, number, f"the line is over {MAX_LINE_CHARACTERS:,} characters long."))
                # The first two tests spare most lines the slower regular expression.
                if "\0" in line or (not line.isascii() and INVALID_CHARACTER.search(line)):
                    self.add_fault(Fault(path, number, self.options.wrong_encoding_message))
                    continue
                # Files that were joined with `cat` have a byte-order mark in the middle.
                text = line.removeprefix("\ufeff").removesuffix("\n")
                if text and not text.isspace():
                    yield number, text
                    continue
                blank_count += 1
                row_count = number - blank_count
                if blank_count > _MAX_BLANK_LINES + _MAX_BLANK_LINES_PER_ROW * row_count:
                    raise DataError(Fault(path, number, f"over {_MAX_BLANK_LINES:,} lines are blank. Remove them."))


@contextmanager
def open_text(path: Path, options: ManifestOptions, fault_kind: str | None = None) -> Iterator[IO[str]]:
    """Opens a text file, which may be gzipped, and turns any failure to read it into a `DataError`.

    Bytes that cannot be decoded become surrogates, so that the caller can report their line. Give a `fault_kind` if the
    file concerns only one row, as a transcript does. An unreadable file then just leaves that row out. Without a
    `fault_kind`, the file is taken to be a manifest, and the user must fix it.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    encoding = "utf-8-sig" if options.encoding == "utf-8" else options.encoding  # "-sig" skips a byte-order mark.
    try:
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            # An encoding such as cp1252 would decode most UTF-8 files without an error, but to garbled text.
            if not encoding.startswith("utf-8"):
                first_bytes = file.buffer.peek(len(codecs.BOM_UTF8))  # type: ignore[attr-defined]
                if first_bytes.startswith(codecs.BOM_UTF8):
                    raise DataError(Fault(path, 1, f"its byte-order mark says UTF-8, but data.encoding is {encoding}."))
            yield file
    except UnicodeError:  # UTF-16 has errors that cannot be escaped as surrogates.
        raise DataError(Fault(path, 0, options.wrong_encoding_message)) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        noun = "file" if fault_kind else "manifest"
        raise DataError(Fault(path, 0, f"cannot read the {noun}: {cause}.", fault_kind)) from None


def compute_file_stamp(path: Path) -> str:
    """Returns a string that changes when the file does.

    A small file is hashed, since it can be rewritten faster than file times tick. A large one gives its size and times.
    """
    try:
        status = path.stat()
        if not path.is_file():  # A folder or a pipe. It exists, so its stamp must differ from `_ABSENT_STAMP`.
            return "no file"
        if status.st_size <= _MAX_HASHED_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return _ABSENT_STAMP
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def weigh_by_length(item: tuple[int, str | list[str], *tuple[object, ...]]) -> int:
    """Returns how many rows an item counts as in a part. The item starts with a line's number and its text or cells."""
    text = item[1]
    length = len(text) if isinstance(text, str) else sum(map(len, text))
    return 1 + length // _CHARACTERS_PER_ROW


def make_parts(
    items: Iterable[Item], parse: Callable[[Item], Iterable[Row]], weigh: Callable[[Item], int] = lambda item: 1
) -> Iterator[Part]:
    """Groups a manifest's unparsed items, such as its lines, into parts of about `PART_ROWS` rows.

    `parse` turns one item into its rows. It runs later, in a worker process, so it and the items must be picklable.
    `weigh` says how many rows an item counts as. If `items` raises `DataError`, the items before it are yielded first,
    so that their faults are reported too.
    """
    chunk: list[Item] = []
    weight = 0
    try:
        for item in items:
            chunk.append(item)
            weight += weigh(item)
            if weight >= PART_ROWS:
                yield _make_part(chunk, parse)
                chunk = []
                weight = 0
    except DataError:
        yield _make_part(chunk, parse)
        raise
    if chunk:
        yield _make_part(chunk, parse)


def _make_part(items: list[Item], parse: Callable[[Item], Iterable[Row]]) -> Part:
    return Part(partial(_parse_items, parse, items), len(items))


def _parse_items(parse: Callable[[Item], Iterable[Row]], items: list[Item]) -> Iterator[Row]:
    return itertools.chain.from_iterable(map(parse, items))
