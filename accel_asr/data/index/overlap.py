"""Finds the rows of one set whose audio is also in another set, so that a model is not trained on what it is scored on.

A row is one utterance of an index, which is a parsed manifest on disk. A row of the other set that has the same audio
is called the row's twin. There are three searches, the cheapest first:

1. Both rows name the same file, and their time ranges overlap.
2. Their files are copies with the same bytes, and their time ranges overlap.
3. They decode to the same samples, as with a WAV and its FLAC, or a clip and the recording that it was cut from.

The lengths, file sizes and fingerprints (hashes of a few places in the audio) that the indexes hold rule out nearly all
rows. Only the rest have their audio read.
"""

import hashlib
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio import audio_io, levels
from accel_asr.data.audio.lengths import measure_or_fault
from accel_asr.data.index.file_identity import RowFiles, merge_copies
from accel_asr.data.index.hashes import HASH_BYTES, Hashes, hash_in_parallel, isin_nonzero, isin_sorted
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import Rows
from accel_asr.data.index.time_overlap import TOLERANCE_MS, mark_time_overlaps, to_milliseconds
from accel_asr.data.utterance import Fault, Utterance

NONE = -1  # in an array of twins: the row has no twin

# An index has fingerprints only for its first rows. To bound the time, at most this many more are computed for a set.
_MAX_EXTRA_FINGERPRINTS = 10_000
_DECODED_PIECE_SECONDS = 600  # long audio is hashed in pieces, which bounds the memory
_MILLISECOND_BITS = 30  # enough for 12 days, and no row of an index is longer than 24 hours


@dataclass(frozen=True)
class SharedAudio:
    """The result of comparing a set of rows with another."""

    twins: NDArray[np.int64]  # for each row, a row of the other set that has its audio, or NONE
    unchecked: int = 0  # how many rows may be copies by their length and transcript, but were too many to decode


def shared_audio(rows: Rows, others: Rows) -> SharedAudio:
    """Finds a twin among `others` for each of `rows` that has one."""
    twins = np.full(len(rows), NONE)
    if not len(rows) or not len(others):
        return SharedAudio(twins)

    # Each of the three searches fills in `twins` in place, for the rows that have no twin yet.
    files = RowFiles.by_path(rows)
    other_files = RowFiles.by_path(others)
    mark_time_overlaps(twins, twins == NONE, files, other_files)
    has_twin_in_same_file = twins != NONE
    merged = merge_copies(files, other_files)
    if merged is not None:
        mark_time_overlaps(twins, twins == NONE, *merged)
    unchecked = _mark_equal_samples(twins, rows, others)

    # Two files of digital silence can have the same bytes without one being a copy of the other. So a match between
    # different files is undone if the row has an empty transcript and its samples are all zero.
    may_be_silence = (twins != NONE) & ~has_twin_in_same_file & rows.has_flag(Flag.EMPTY)
    for row in np.flatnonzero(may_be_silence).tolist():
        if _hash_row_samples(rows, row) == 0:
            twins[row] = NONE
    return SharedAudio(twins, unchecked)


def hash_samples(utterance: Utterance, seconds: float) -> int | Fault:
    """Decodes an utterance of this length, and returns a hash of all its samples.

    Returns 0 if the samples are all zero, and a `Fault` if they cannot be decoded.
    """
    digest = hashlib.sha256()
    is_silent = True
    try:
        for piece in audio_io.split_into_pieces(utterance, seconds, _DECODED_PIECE_SECONDS):
            samples = audio_io.decode(piece)[0]
            digest.update(samples.tobytes())
            is_silent = is_silent and levels.is_silent(samples)
    except audio_io.AudioError as error:
        return error.fault
    return 0 if is_silent else int.from_bytes(digest.digest()[:HASH_BYTES])


def _hash_row_samples(rows: Rows, row: int) -> int:
    """Returns a hash of a row's samples, or 0 if they are all zero or cannot be decoded."""
    seconds = rows.take(np.array([row])).column("seconds").item()
    sample_hash = hash_samples(rows[row], seconds)
    return 0 if isinstance(sample_hash, Fault) else sample_hash


def _mark_equal_samples(twins: NDArray[np.int64], rows: Rows, others: Rows) -> int:
    """Sets `twins` for the rows that have none yet, and that decode to the same samples as one of `others`.

    Returns the number of rows in both sets that were left unchecked.
    """
    fingerprints, unchecked = _gather_fingerprints(rows, twins == NONE, others)
    other_fingerprints, others_unchecked = _gather_fingerprints(others, np.ones(len(others), bool), rows)
    candidates = np.flatnonzero((twins == NONE) & isin_nonzero(fingerprints, other_fingerprints))
    other_candidates = np.flatnonzero(isin_nonzero(other_fingerprints, fingerprints[candidates]))

    # A fingerprint covers only a few places, so the candidates are decoded whole.
    other_hashes = hash_in_parallel(partial(_hash_row_samples, others), other_candidates)
    other_row_by_hash = dict(zip(other_hashes.tolist(), other_candidates.tolist(), strict=True))
    other_row_by_hash.pop(0, None)  # silent or undecodable audio is no row's twin
    hashes = hash_in_parallel(partial(_hash_row_samples, rows), candidates)
    twins[candidates] = [other_row_by_hash.get(sample_hash, NONE) for sample_hash in hashes.tolist()]
    return unchecked + others_unchecked


def _gather_fingerprints(rows: Rows, is_wanted: NDArray[np.bool_], others: Rows) -> tuple[Hashes, int]:
    """Returns a fingerprint or 0 for each row, and the number of rows that needed one but were over the limit.

    An index has fingerprints only for its first rows. A later row in the mask `is_wanted` gets one here if one of
    `others` has the same transcript and about the same length.
    """
    fingerprints = rows.column("fingerprint").copy()
    has_same_text = isin_sorted(rows.column("text"), np.unique(others.column("text")))  # the column holds hashes
    candidates = np.flatnonzero(is_wanted & (fingerprints == 0) & has_same_text)
    if not len(candidates):
        return fingerprints, 0

    # Keep the candidates for which `others` has a key within the tolerance: the same text, and nearly the same length.
    other_keys = np.sort(_pack_text_and_length(others))
    keys = _pack_text_and_length(rows.take(candidates))
    first_match = np.searchsorted(other_keys, keys - TOLERANCE_MS)
    after_last_match = np.searchsorted(other_keys, keys + TOLERANCE_MS, "right")
    candidates = candidates[first_match < after_last_match]

    checked = candidates[:_MAX_EXTRA_FINGERPRINTS]
    fingerprints[checked] = hash_in_parallel(partial(_compute_fingerprint, rows), checked)
    return fingerprints, len(candidates) - len(checked)


def _pack_text_and_length(rows: Rows) -> NDArray[np.int64]:
    """Returns a sort key for each row: the hash of its text in the high bits, and its length in ms in the low bits."""
    return (rows.column("text").astype(np.int64) << _MILLISECOND_BITS) + to_milliseconds(rows.column("seconds"))


def _compute_fingerprint(rows: Rows, row: int) -> int:
    """Returns the fingerprint of a row's audio, or 0 if it cannot be read."""
    measurement = measure_or_fault(rows[row], with_fingerprint=True)
    return 0 if isinstance(measurement, Fault) else measurement.fingerprint
