"""Finds the faults of one manifest that depend neither on a model nor on the other manifests.

A row is one utterance, and a fault is one problem with its file and line. The manifest's index, which is its parsed
form, already holds the faults of the lines that could not be read. Decoding the audio finds more faults. It also gives
each row a hash of its samples, by which copies of the same audio are found later.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.checks.audio import HashedRows, decode_all
from accel_asr.data.index.manifest_index import Flag, Index
from accel_asr.data.index.rows import Rows
from accel_asr.data.index.untimed_rows import untimed_rows
from accel_asr.data.manifests.reading import PART_ROWS
from accel_asr.data.utterance import ALL_ZEROS, EMPTY_OVER_SPEECH, Fault
from accel_asr.utils.terminal import show_progress


@dataclass(frozen=True)
class InspectedManifest:
    """The rows of one manifest, and what is wrong with them."""

    index: Index
    all_rows: HashedRows
    is_usable: NDArray[np.bool_]  # a mask over `all_rows`
    faults: list[Fault]


def inspect_manifest(path: Path, index: Index, decode_audio: bool) -> InspectedManifest:
    """Collects the faults of the manifest at `path`. Without `decode_audio`, it has only the index to go by."""
    rows = Rows([index])
    faults = [fault for fault, _ in index.faults()]
    if len(index) == 0 and not index.about.faults:  # if lines were faulty, their faults already say why it is empty
        faults.append(Fault(path, 0, "the manifest has no utterances."))  # line 0 means the whole file

    unusable: dict[int, Fault] = {}  # the one fault to report for each row that cannot be used
    if decode_audio:
        if len(rows) > PART_ROWS:  # a large manifest takes a while
            show_progress(f"Decoding the {len(rows):,} utterances of {path}. --quick reads their headers only.")
        hashed_rows, unusable = decode_all(rows)
    else:
        hashed_rows = HashedRows(rows, np.zeros(len(rows), np.uint64))  # the hash 0 here means "not decoded"
    for row in np.flatnonzero(rows.has_flag(Flag.EMPTY_OVER_SPEECH)).tolist():
        unusable.setdefault(row, rows[row].fault("holds speech, but its transcript is empty.", EMPTY_OVER_SPEECH))
    for row in np.flatnonzero(_has_text_over_zeros(hashed_rows, decode_audio)).tolist():
        unusable.setdefault(row, rows[row].fault("has a transcript, but its samples are all zero.", ALL_ZEROS))
    # These rows seem to transcribe only a part of their audio file, but do not say where that part starts.
    # A run refuses to start with this fault, so it replaces any other fault of the same row.
    unusable.update(untimed_rows(index))
    repeated_keys = dict(index.repeated_keys())

    faults += index.uncovered_speech()
    faults += unusable.values()
    faults += repeated_keys.values()
    # A row with speech outside its cues (its timed lines of text) is unusable too. It needs no fault of its own,
    # since `uncovered_speech` has already reported each stretch of such speech.
    is_usable = ~rows.has_flag(Flag.CUES_SKIP_SPEECH)
    is_usable[[*unusable, *repeated_keys]] = False
    return InspectedManifest(index, hashed_rows, is_usable, faults)


def _has_text_over_zeros(hashed_rows: HashedRows, was_decoded: bool) -> NDArray[np.bool_]:
    """Returns a mask of the rows that have a transcript although all their samples are zero."""
    rows = hashed_rows.rows
    if not was_decoded:
        return rows.all_zeros
    # Indexing does not read every file's samples. Decoding does, and gives silence the hash 0.
    has_text = ~rows.has_flag(Flag.EMPTY)
    is_silent = (hashed_rows.sample_hashes == 0) & (rows.column("seconds") > 0)
    return rows.all_zeros | (has_text & is_silent)
