"""A manifest's index: its rows in one file and their numbers in columns, read in place by every process."""

import fcntl
import json
import os
import weakref
from collections.abc import Iterator
from enum import IntFlag
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from accel_asr.data.manifest import Fault, Utterance

VERSION = 2  # raised when the same manifest gives other rows, too
ABOUT_FILE, ROWS_FILE, FAULTS_FILE = "index.json", "rows.bin", "faults.jsonl"

# The last four are hashes. A row's `recording` is its file, and its `audio` is its place in that file too.
COLUMNS = {
    "end": "<u8",  # of the row's bytes
    "origin": "<u4",
    "seconds": "<f8",
    "rate": "<u4",
    "flags": "u1",
    "key": "<u8",
    "speaker": "<u8",
    "recording": "<u8",
    "audio": "<u8",
}

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str)
_DECODER = json.JSONDecoder()


class Flag(IntFlag):
    MIXED = 1  # several channels, and none picked
    MISDECLARED = 2
    EMPTY = 4  # the transcript
    IN_SHARD = 8
    OWN_KEY = 16


class About(BaseModel):
    """Written last, so an index that has it is whole."""

    manifest: str
    rows: int = 0
    size: int = 0
    faults: int = 0
    origins: list[tuple[str, str]] = []  # each a manifest and a root
    extra: list[str] = []  # the names of fields that only a family reads
    witnesses: list[int] = []  # rows that between them have every character and every language
    stamps: dict[str, str] = {}


def encode_row(one: Utterance) -> bytes:
    fields = [one.key, one.source, one.target, one.offset, one.duration, one.channel, one.language, one.speaker]
    fields += [one.extra, one.line, one.span, one.is_command, one.has_own_key]  # type: ignore[list-item]
    return _ENCODER.encode(fields).encode(errors="surrogatepass")


def decode_row(content: bytes, manifest: Path, root: Path) -> Utterance:
    key, source, target, *middle, line, span, is_command, own = _DECODER.raw_decode(
        content.decode(errors="surrogatepass")
    )[0]
    return Utterance(key, source, target, root, *middle, manifest, line, span and tuple(span), is_command, own)  # type: ignore[call-arg]


def encode_fault(fault: Fault, of: Utterance | None) -> bytes:
    """With the utterance whose audio is at fault, so that it can be tried again."""
    row = of and [encode_row(of).decode(errors="surrogatepass"), str(of.root)]
    return json.dumps([str(fault.file), fault.line, fault.message, fault.kind, row]).encode() + b"\n"


def mapped(path: Path, kind: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, kind, "r")) if path.stat().st_size else np.zeros(0, kind)


class Index:
    """Raises `OSError` or `ValueError` if the folder holds no whole one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rows = os.open(folder / ROWS_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._rows)
        fcntl.flock(self._rows, fcntl.LOCK_SH)  # keeps it from being cleared away
        self.about = About.model_validate(json.loads((folder / ABOUT_FILE).read_bytes()))
        self.columns = {name: mapped(folder / f"{name}.bin", kind) for name, kind in COLUMNS.items()}
        if {*map(len, self.columns.values())} != {len(self)} or os.fstat(self._rows).st_size != self.about.size:
            raise ValueError(f"{folder} is damaged")

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.folder,)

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
        return decode_row(content, *self._origins[self.columns["origin"].item(number)])

    def faults(self) -> Iterator[tuple[Fault, Utterance | None]]:
        with (self.folder / FAULTS_FILE).open("rb") as file:
            for file_name, line, message, kind, row in map(json.loads, file):
                utterance = row and decode_row(row[0].encode(errors="surrogatepass"), Path(file_name), Path(row[1]))
                yield Fault(Path(file_name), line, message, kind), utterance

    def repeated_keys(self) -> Iterator[tuple[int, Fault]]:
        """Each row whose key an earlier row of its manifest has."""
        names = self.columns["key"] + self.columns["origin"] * np.uint64(0x9E3779B97F4A7C15)
        has_own = self.columns["flags"] & Flag.OWN_KEY > 0
        ordered = np.sort(names[has_own])
        repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        lines: dict[tuple[Path | None, str], int] = {}
        for number in np.flatnonzero(has_own & among(names, repeated)).tolist():
            one = self.row(number)
            if (one.manifest, one.key) in lines:
                first = lines[one.manifest, one.key]
                yield (
                    number,
                    Fault(one.manifest, one.line, f'the key "{one.key}" is also on line {first}. Keys must differ.'),
                )
            lines.setdefault((one.manifest, one.key), one.line)


def among(values: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """As `np.isin`, without sorting the values, which may be many."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[np.searchsorted(ordered[:-1], values)] == values
