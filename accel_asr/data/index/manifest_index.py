"""A manifest's index: its rows in one file and their numbers in columns, read in place by every process."""

import fcntl
import json
import os
import weakref
import zlib
from collections.abc import Iterator
from enum import IntFlag
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from accel_asr.data.utterance import UNCOVERED, Fault, Utterance
from accel_asr.utils import disk

VERSION = 5  # raised when the same manifest gives other rows, too
ABOUT_FILE, ROWS_FILE, FAULTS_FILE, UNCOVERED_FILE = "index.json", "rows.bin", "faults.jsonl", "uncovered.jsonl"
ALL_CHANNELS = -1

# From `key` on, they are hashes. A row's `recording` is its file, and its `audio` is its place in that file too.
COLUMNS = {
    "end": "<u8",  # of the row's bytes
    "origin": "<u4",
    "seconds": "<f8",
    "rate": "<u4",
    "flags": "<u2",
    "marks": "u1",  # of `Mark`
    "quirks": "<u2",  # of `Quirk`, as far as the audio was looked at
    "offset": "<f8",
    "channel": "<i4",
    "size": "<u8",  # of the file, or of its part of a shard
    "key": "<u8",
    "speaker": "<u8",
    "recording": "<u8",
    "audio": "<u8",
    "text": "<u4",
    "fingerprint": "<u8",  # of the audio's content; 0 where none was taken
    "stamp": "<u8",  # of the file at that time
}
FILES = [ROWS_FILE, FAULTS_FILE, UNCOVERED_FILE, *(f"{name}.bin" for name in COLUMNS)]

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str)
_DECODER = json.JSONDecoder()


class Flag(IntFlag):
    MIXED = 1  # several channels, and none picked
    MISDECLARED = 2
    EMPTY = 4  # the transcript
    IN_SHARD = 8
    OWN_KEY = 16
    PART_OF_A_FILE = 32  # it has a `span`
    EMPTY_OVER_SPEECH = 64
    CUES_SKIP_SPEECH = 128  # the cues that the row itself lists
    UNTIMED = 256  # it has no offset


class About(BaseModel):
    """Written last, so an index that has it is whole."""

    manifest: str
    rows: int = 0
    size: int = 0
    faults: int = 0
    uncovered_seconds: float = 0.0  # of speech between cues, or under an empty transcript
    origins: list[tuple[str, str]] = []  # each a manifest and a root
    extra: list[str] = []  # the names of fields that only a family reads
    witnesses: list[int] = []  # rows that between them have every character and every language
    stamps: dict[str, str] = {}
    checksums: dict[str, int] = {}


def encode_row(one: Utterance) -> bytes:
    fields = [one.key, one.source, one.target, one.offset, one.duration, one.channel, one.language, one.speaker]
    fields += [one.extra, one.line, one.span, one.is_command, one.has_own_key]  # type: ignore[list-item]
    return _ENCODER.encode(fields).encode(errors="surrogatepass")


def decode_row(content: bytes, manifest: Path, root: Path, allow_pipes: bool) -> Utterance:
    """A cache may have come with someone else's run, so its word is not enough to run a command."""
    key, source, target, *middle, line, span, is_command, own = _DECODER.raw_decode(
        content.decode(errors="surrogatepass")
    )[0]
    is_command = is_command and allow_pipes
    return Utterance(key, source, target, root, *middle, manifest, line, span and tuple(span), is_command, own)  # type: ignore[call-arg]


def encode_fault(fault: Fault, of: Utterance | None) -> bytes:
    """With the utterance whose audio is at fault, so that it can be tried again."""
    row = of and [encode_row(of).decode(errors="surrogatepass"), str(of.root)]
    return json.dumps([str(fault.file), fault.line, fault.message, fault.kind, row]).encode() + b"\n"


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def mapped(path: Path, kind: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, kind, "r")) if path.stat().st_size else np.zeros(0, kind)


class Index:
    """Raises `OSError` or `ValueError` if the folder holds no whole one."""

    def __init__(self, folder: Path, allow_pipes: bool = False) -> None:
        self.folder, self._allow_pipes = folder, allow_pipes
        self._rows = os.open(folder / ROWS_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._rows)
        with disk.if_supported():
            fcntl.flock(self._rows, fcntl.LOCK_SH)  # keeps it from being cleared away
        self.about = About.model_validate(json.loads((folder / ABOUT_FILE).read_bytes()))
        self.columns = {name: mapped(folder / f"{name}.bin", kind) for name, kind in COLUMNS.items()}
        if {*map(len, self.columns.values())} != {len(self)} or os.fstat(self._rows).st_size != self.about.size:
            raise ValueError(f"{folder} is damaged")

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.folder, self._allow_pipes)

    def is_intact(self) -> bool:
        """It reads every file of the index."""
        try:
            return all(checksum(self.folder / name) == self.about.checksums.get(name) for name in FILES)
        except OSError:
            return False

    def __len__(self) -> int:
        return self.about.rows

    @cached_property
    def _origins(self) -> list[tuple[Path, Path]]:
        return [(Path(manifest), Path(root)) for manifest, root in self.about.origins]

    def row(self, number: int) -> Utterance:
        """Read, not mapped, so that the rows of an epoch do not pile up in the process's memory."""
        ends = self.columns["end"]
        start = ends.item(number - 1) if number else 0
        content = os.pread(self._rows, ends.item(number) - start, start)
        manifest, root = self._origins[self.columns["origin"].item(number)]
        return decode_row(content, manifest, root, self._allow_pipes)

    def faults(self) -> Iterator[tuple[Fault, Utterance | None]]:
        with (self.folder / FAULTS_FILE).open("rb") as file:
            for file_name, line, message, kind, row in map(json.loads, file):
                content = row and row[0].encode(errors="surrogatepass")
                utterance = row and decode_row(content, Path(file_name), Path(row[1]), self._allow_pipes)
                yield Fault(Path(file_name), line, message, kind), utterance

    def uncovered_speech(self) -> Iterator[Fault]:
        """Each gap between cues that holds speech."""
        with (self.folder / UNCOVERED_FILE).open("rb") as file:
            for file_name, line, message, *_ in map(json.loads, file):
                yield Fault(Path(file_name), line, message, UNCOVERED)

    def repeated_keys(self) -> Iterator[tuple[int, Fault]]:
        """Each row whose key an earlier row of its manifest has."""
        names = self.columns["key"] + self.columns["origin"] * np.uint64(0x9E3779B97F4A7C15)
        has_own = self.columns["flags"] & Flag.OWN_KEY > 0
        repeated = repeated_values(names[has_own])
        lines: dict[tuple[Path | None, str], int] = {}
        for number in np.flatnonzero(has_own & isin_sorted(names, repeated)).tolist():
            one = self.row(number)
            if (one.manifest, one.key) in lines:
                first = lines[one.manifest, one.key]
                yield (
                    number,
                    Fault(one.manifest, one.line, f'the key "{one.key}" is also on line {first}. Keys must differ.'),
                )
            lines.setdefault((one.manifest, one.key), one.line)


def repeated_values(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The values that occur more than once, sorted."""
    ordered = np.sort(values)
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])


def isin_sorted(values: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """As `np.isin`, without sorting the values, which may be many."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[np.searchsorted(ordered[:-1], values)] == values
