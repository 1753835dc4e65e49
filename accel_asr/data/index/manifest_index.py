"""Defines the files of an index, and reads them. An index is the parsed form of one manifest, in a folder of its own.

    rows.bin         each utterance (a row) as JSON, one directly after another
    COLUMN.bin       for each entry of `COLUMNS`, a plain array with one value for each row
    faults.jsonl     the lines of the manifest that gave no row, each with the reason
    uncovered.jsonl  the gaps between cues (timed lines of subtitles) that hold speech
    index.json       the `IndexMetadata`

Every process reads these files in place, so the size of a corpus does not add to the memory of ranks and workers.
"""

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
from pydantic import BaseModel, Field

from accel_asr.data.index.hashes import SPREADING_MULTIPLIER, isin_sorted, repeated_values
from accel_asr.data.index.row_encoding import decode_fault, decode_row
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils import disk

# The version of the index format, which is hashed into the names of cached indexes. Increase it when the format of the
# files changes, or when the same manifest would now give different rows.
VERSION = 5

METADATA_FILE = "index.json"
ROWS_FILE = "rows.bin"
FAULTS_FILE = "faults.jsonl"
UNCOVERED_FILE = "uncovered.jsonl"

ALL_CHANNELS = -1  # in the "channel" column: the row picks no channel

# The name and the NumPy type of each column.
COLUMNS = {
    "end": "<u8",  # where the row's bytes end in ROWS_FILE
    "origin": "<u4",  # which manifest file the row came from, as a position in `IndexMetadata.origins`
    "seconds": "<f8",  # the length of the row's audio
    "rate": "<u4",  # the sample rate, or 0 if the manifest's duration was trusted and the file was not opened
    "flags": "<u2",  # `Flag` bits
    "marks": "u1",  # `ReadFlag` bits: how the row was read from the manifest
    "quirks": "<u2",  # `Quirk` bits: what is unusual about the audio file, as far as it was read
    "offset": "<f8",  # where the row starts in its file, in seconds
    "channel": "<i4",  # the channel that the row picks, or ALL_CHANNELS
    "size": "<u8",  # the size in bytes of the audio file, or of the row's member of a container such as a tar file
    # The remaining columns are hashes. They let rows be compared without being read.
    "key": "<u8",  # a hash of the utterance's key (its ID)
    "speaker": "<u8",  # a hash of the speaker, or 0 if the row has none
    "recording": "<u8",  # a hash of the path of the audio file
    "audio": "<u8",  # a hash of that path together with the row's byte range, offset and channel
    "text": "<u4",  # a hash of the transcript in lower case. `overlap.py` packs its 32 bits into one key with a length.
    "fingerprint": "<u8",  # a hash of a few places in the audio, or 0 if none was computed
    "stamp": "<u8",  # a hash of the file's name, size and times when the fingerprint was computed, or else 0
}
COLUMN_FILES = {name: f"{name}.bin" for name in COLUMNS}
DATA_FILES = [ROWS_FILE, FAULTS_FILE, UNCOVERED_FILE, *COLUMN_FILES.values()]

_READ_BLOCK_BYTES = 1 << 20


class Flag(IntFlag):
    """The bits of the "flags" column."""

    MIXED = 1  # the file has several channels and the row picks none, so they are mixed
    MISDECLARED = 2  # the manifest's duration differs from the measured one
    EMPTY = 4  # the transcript is empty
    IN_SHARD = 8  # the audio is a member of a tar file. Such a row also has IN_CONTAINER.
    OWN_KEY = 16  # the key is from the manifest, and was not made up for the row. Only such keys must be unique.
    IN_CONTAINER = 32  # the audio is a byte range (`Utterance.span`) in a file that stores many audio files
    EMPTY_OVER_SPEECH = 64  # the transcript is empty, but the audio holds speech
    CUES_SKIP_SPEECH = 128  # the row lists its own timed cues, and there is speech outside them
    UNTIMED = 256  # the row has no offset, so it is the whole of its audio file


class IndexMetadata(BaseModel):
    """The content of index.json. That file is written last, so an index that has it is complete."""

    manifest: str
    rows: int = 0
    size: int = 0  # the size of ROWS_FILE in bytes
    faults: int = 0  # how many lines of the manifest gave no row
    uncovered_seconds: float = 0.0  # the total length of speech between cues, and in rows with an empty transcript
    # Pairs of a manifest file and the folder that its relative paths start at. A manifest may list other manifests.
    origins: list[tuple[str, str]] = []
    extra: list[str] = []  # the keys of `Utterance.extra` in all rows: fields that only the model's own code reads
    # Rows that together have every character, every language, and every combination of having cues and having an empty
    # transcript. `Corpus.sample` adds them to its sample. The alias is the field's name in index.json.
    representative_rows: list[int] = Field(default=[], alias="witnesses")
    stamps: dict[str, str] = {}  # for each file that the rows were read from, a text that changes when the file does
    checksums: dict[str, int] = {}  # the CRC-32 of each of DATA_FILES


class Index:
    """An open index. Its `len` is its number of rows, `columns` has the arrays, and `about` has the metadata.

    The constructor raises `OSError` or `ValueError` if the folder holds no complete index. `allow_pipes` lets a row's
    source be a shell command.
    """

    def __init__(self, folder: Path, allow_pipes: bool = False) -> None:
        self.folder = folder
        self._allow_pipes = allow_pipes
        self._rows_descriptor = os.open(folder / ROWS_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._rows_descriptor)
        with disk.if_supported():
            fcntl.flock(self._rows_descriptor, fcntl.LOCK_SH)  # the cache does not delete an index that is locked
        self.about = IndexMetadata.model_validate(json.loads((folder / METADATA_FILE).read_bytes()))
        self.columns = {name: map_array(folder / COLUMN_FILES[name], dtype) for name, dtype in COLUMNS.items()}
        has_whole_columns = all(len(column) == len(self) for column in self.columns.values())
        if not has_whole_columns or os.fstat(self._rows_descriptor).st_size != self.about.size:
            raise ValueError(f"{folder} is damaged")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the folder's path. The receiving process opens the files itself."""
        return Index, (self.folder, self._allow_pipes)

    def __len__(self) -> int:
        return self.about.rows

    def is_intact(self) -> bool:
        """Returns whether all files match their checksums. It reads the whole index."""
        try:
            return all(file_checksum(self.folder / name) == self.about.checksums.get(name) for name in DATA_FILES)
        except OSError:
            return False

    def row(self, position: int) -> Utterance:
        """Reads one utterance from disk.

        The file is not memory-mapped, because every page that an epoch touches would then add to the process's memory.
        """
        ends = self.columns["end"]
        start = ends.item(position - 1) if position else 0
        content = os.pread(self._rows_descriptor, ends.item(position) - start, start)
        manifest, root = self._origins[self.columns["origin"].item(position)]
        return decode_row(content, manifest, root, self._allow_pipes)

    @cached_property
    def _origins(self) -> list[tuple[Path, Path]]:
        return [(Path(manifest), Path(root)) for manifest, root in self.about.origins]

    def faults(self) -> Iterator[tuple[Fault, Utterance | None]]:
        """Yields a fault for each line that gave no row. If the cause is the audio, its utterance comes with it."""
        return self._read_faults(FAULTS_FILE)

    def uncovered_speech(self) -> Iterator[Fault]:
        """Yields a fault for each gap between subtitle cues that holds speech."""
        return (fault for fault, _ in self._read_faults(UNCOVERED_FILE))

    def _read_faults(self, file_name: str) -> Iterator[tuple[Fault, Utterance | None]]:
        with (self.folder / file_name).open("rb") as file:
            for line in file:
                yield decode_fault(line, self._allow_pipes)

    def repeated_keys(self) -> Iterator[tuple[int, Fault]]:
        """Yields a position and a fault for each row whose key an earlier row of the same manifest file already has."""
        # The hashes narrow the search down, so that only the rows which probably share a key are read. The origin is
        # mixed into them, because two different manifest files may use the same key.
        hashes = self.columns["key"] + self.columns["origin"] * SPREADING_MULTIPLIER
        has_own_key = (self.columns["flags"] & Flag.OWN_KEY) > 0
        is_candidate = has_own_key & isin_sorted(hashes, repeated_values(hashes[has_own_key]))
        first_lines: dict[tuple[Path | None, str], int] = {}
        for position in np.flatnonzero(is_candidate).tolist():
            utterance = self.row(position)
            manifest_and_key = (utterance.manifest, utterance.key)
            if manifest_and_key in first_lines:
                first_line = first_lines[manifest_and_key]
                message = f'the key "{utterance.key}" is also on line {first_line}. Keys must differ.'
                yield position, Fault(utterance.manifest, utterance.line, message)
            else:
                first_lines[manifest_and_key] = utterance.line


def file_checksum(path: Path) -> int:
    """Returns the CRC-32 of a file."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def map_array(path: Path, dtype: str) -> NDArray[Any]:
    """Returns a file as a read-only array that is memory-mapped."""
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))
