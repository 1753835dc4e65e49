"""Writes the files of a new index, from parts of a manifest that worker processes have already parsed and measured.

An index is the parsed form of one manifest. It has a row for each usable utterance, a fault for each line that gave no
row, and columns, which are arrays with one value for each row. `manifest_index.py` describes its files and columns.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.index.manifest_index import (
    COLUMN_FILES,
    COLUMNS,
    DATA_FILES,
    FAULTS_FILE,
    METADATA_FILE,
    ROWS_FILE,
    UNCOVERED_FILE,
    IndexMetadata,
    file_checksum,
)
from accel_asr.data.index.row_encoding import encode_fault
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils import disk


@dataclass
class IndexedPart:
    """Some consecutive rows of a manifest, ready to be written. Rows and bytes count from the part's start."""

    encoded_rows: bytes = b""  # the JSON of each row, one directly after another
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)
    # Pairs of a manifest file and its root folder. The "origin" column has positions in this list.
    origins: list[tuple[str, str]] = field(default_factory=list)
    # What is wrong with the lines that gave no row, each with its utterance if the cause is the audio.
    faults: list[tuple[Fault, Utterance | None]] = field(default_factory=list)
    uncovered_seconds: float = 0.0  # the total length of the speech that no text covers
    extra_fields: dict[str, None] = field(default_factory=dict)  # an ordered set of the keys of `Utterance.extra`
    # For each trait of an utterance, such as a character or a language, the first row that has it.
    first_row_with: dict[str, int] = field(default_factory=dict)


class IndexWriter:
    """Appends rows and faults to the files in `folder`. The index is complete once `finish` has run.

    The files are registered with `open_files`, which closes them if building fails.
    """

    def __init__(self, folder: Path, manifest: Path, open_files: ExitStack) -> None:
        self._folder = folder
        self._files = {name: open_files.enter_context((folder / name).open("wb")) for name in DATA_FILES}
        self._metadata = IndexMetadata(manifest=str(manifest))
        self._origin_ids: dict[tuple[str, str], int] = {}  # each origin's position in `IndexMetadata.origins`
        self._first_row_with: dict[str, int] = {}
        self._extra_fields: dict[str, None] = {}

    @property
    def row_count(self) -> int:
        return self._metadata.rows

    @property
    def fault_count(self) -> int:
        return self._metadata.faults

    def add_fault(self, fault: Fault, utterance: Utterance | None) -> None:
        """Records a line of the manifest that gave no row, with its utterance if the cause is the audio."""
        self._files[FAULTS_FILE].write(encode_fault(fault, utterance))
        self._metadata.faults += 1

    def add_stop_notice(self, notice: Fault) -> None:
        """Records why the rest of the manifest was not read. It is listed with the faults, but not counted as one."""
        self._files[FAULTS_FILE].write(encode_fault(notice))

    def add_uncovered_speech(self, gap: Fault) -> None:
        """Records a gap between two cues (timed lines of subtitles) that holds speech."""
        self._files[UNCOVERED_FILE].write(encode_fault(gap))

    def add_rows(self, part: IndexedPart) -> None:
        """Appends the rows of a part. It does not write the part's faults."""
        metadata = self._metadata
        # The "origin" and "end" columns count within the part. Convert them to count within the whole index.
        origin_ids = [self._origin_ids.setdefault(origin, len(self._origin_ids)) for origin in part.origins]
        columns = dict(part.columns)
        columns["origin"] = np.array(origin_ids, COLUMNS["origin"])[columns["origin"]]
        columns["end"] = columns["end"] + np.uint64(metadata.size)
        for name, values in columns.items():
            self._files[COLUMN_FILES[name]].write(values.astype(COLUMNS[name], copy=False).tobytes())
        self._files[ROWS_FILE].write(part.encoded_rows)

        for trait, row in part.first_row_with.items():
            self._first_row_with.setdefault(trait, metadata.rows + row)
        self._extra_fields |= part.extra_fields
        metadata.uncovered_seconds += part.uncovered_seconds
        metadata.rows += len(columns["end"])
        metadata.size += len(part.encoded_rows)

    def finish(self, stamps: dict[str, str]) -> None:
        """Flushes the files to disk, and then writes the metadata.

        For each file that the rows were read from, `stamps` has a text that changes when the file does.
        """
        metadata = self._metadata
        for name, file in self._files.items():
            file.close()
            disk.sync(self._folder / name)
            metadata.checksums[name] = file_checksum(self._folder / name)
        metadata.origins = list(self._origin_ids)
        metadata.extra = list(self._extra_fields)
        metadata.representative_rows = sorted(set(self._first_row_with.values()))
        metadata.stamps = stamps
        disk.write_file(self._folder / METADATA_FILE, json.dumps(metadata.model_dump(by_alias=True)).encode())
