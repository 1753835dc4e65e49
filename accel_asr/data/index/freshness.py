"""Tells whether the audio files still match a cached index, which is the parsed and measured form of a manifest.

A new run needs an index that matches the files as they are. A resumed run is more lenient: it keeps its index if files
have come or gone, because a new index would have other rows (utterances), and that would change the order of batches.

Both checks look at every row of a small index, and at a sample of a large one. They compare two hashes that the index
may have for a row, each of which is 0 if it was not computed:

- The *stamp* covers the name, size and times of the audio file. Comparing it does not read the audio.
- The *fingerprint* covers a few places in the audio itself.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

from accel_asr.data.audio import sources
from accel_asr.data.audio.audio_io import AudioInfo
from accel_asr.data.audio.lengths import find_lengths, measure_or_fault
from accel_asr.data.index.building import ALWAYS_MEASURED
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.utterance import Fault, Utterance

_SAMPLED_ROWS = 500  # about this many rows are compared in an index that has more than ALWAYS_MEASURED


class _AudioState(Enum):
    """How a row's audio compares with what was indexed."""

    SAME = auto()
    REPLACED = auto()
    UNREADABLE = auto()


def is_valid_for_new_run(index: Index) -> bool:
    """Returns whether no audio was fixed, removed or touched since the index was built, as far as a sample shows."""
    # Retry the utterances that were left out because of their audio. If one can be read now, the index lacks a row.
    # Only the first ALWAYS_MEASURED are retried, so that a start stays quick when very many files are missing.
    with_audio_faults = (utterance for _, utterance in index.faults() if utterance)
    retried = find_lengths(list(itertools.islice(with_audio_faults, ALWAYS_MEASURED)), trust=False)
    if any(isinstance(measurement, AudioInfo) for measurement in retried):
        return False

    without_stamp = {}  # only the first ALWAYS_MEASURED rows are sure to have one, so the others are measured again
    for row, utterance in _sample_rows(index).items():
        indexed_stamp = index.columns["stamp"].item(row)
        if not indexed_stamp:
            without_stamp[row] = utterance
        elif indexed_stamp != sources.compute_stamp(utterance):
            return False
    return all(state is _AudioState.SAME for state in _compare_audio(index, without_stamp))


def is_valid_for_resume(index: Index) -> bool:
    """Returns whether no audio was replaced since the index was built, as far as a sample shows.

    Some files may be missing, since training skips a row that it cannot read. If all are missing, as on a disk that is
    not mounted, it returns False, so that indexing runs again and reports them.
    """
    rows = _sample_rows(index)
    if rows and not any(utterance.path.exists() for utterance in rows.values()):
        return False

    # A copied or touched file has a new stamp but the same audio, so here a new stamp only leads to a closer look.
    possibly_changed = {}
    for row, utterance in rows.items():
        indexed_stamp = index.columns["stamp"].item(row)
        if not indexed_stamp or indexed_stamp != sources.compute_stamp(utterance):
            possibly_changed[row] = utterance
    for utterance, state in zip(possibly_changed.values(), _compare_audio(index, possibly_changed), strict=True):
        if state is _AudioState.REPLACED:
            return False
        # The audio of a Parquet file is copied into the index's folder. If that copy is damaged, so is the index.
        if state is _AudioState.UNREADABLE and utterance.root == index.folder:
            return False
    return True


def _sample_rows(index: Index) -> dict[int, Utterance]:
    """Returns the rows to compare, by position. A row whose audio comes from a shell command has no file to compare."""
    stride = 1 if len(index) <= ALWAYS_MEASURED else len(index) // _SAMPLED_ROWS
    rows = {}
    for row in range(0, len(index), stride):
        utterance = index.row(row)
        if not utterance.is_command:
            rows[row] = utterance
    return rows


def _compare_audio(index: Index, rows: dict[int, Utterance]) -> Iterator[_AudioState]:
    """Measures the audio of these rows again, and yields the state of each."""
    measurements = find_lengths(list(rows.values()), trust=False, with_fingerprints=True)
    for (row, utterance), measurement in zip(rows.items(), measurements, strict=True):
        yield _compare_row(index, row, utterance, measurement)


def _compare_row(index: Index, row: int, utterance: Utterance, measurement: AudioInfo | Fault) -> _AudioState:
    """Compares a new measurement of a row with the index. If measuring failed, it opens the file once more."""
    if not isinstance(measurement, AudioInfo):
        # If the file can be read but no longer holds the row's segment or channel, it is another recording.
        # `limit=False` keeps a file of over 24 hours from counting as unreadable.
        whole_file = measure_or_fault(replace(utterance, offset=None, channel=None), limit=False)
        return _AudioState.REPLACED if isinstance(whole_file, AudioInfo) else _AudioState.UNREADABLE

    indexed_fingerprint = index.columns["fingerprint"].item(row)
    if indexed_fingerprint and not measurement.fingerprint:  # the header could be read, but the samples could not
        return _AudioState.UNREADABLE
    if indexed_fingerprint and indexed_fingerprint != measurement.fingerprint:
        return _AudioState.REPLACED
    was_measured = index.columns["rate"].item(row) != 0  # otherwise its length is only the manifest's claim
    if was_measured and measurement.seconds != index.columns["seconds"].item(row):
        return _AudioState.REPLACED
    return _AudioState.SAME
