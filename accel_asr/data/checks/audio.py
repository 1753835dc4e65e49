"""The checks of `accel-asr check` that go beyond file headers: audio that fails to decode, and audio that occurs twice.

A row is one utterance, and a set is the rows of the training data, or of one validation or test set. A scored set is a
validation or test set.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio import audio_io
from accel_asr.data.index import overlap
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.hashes import Hashes, isin_sorted, repeated_values
from accel_asr.data.index.rows import Rows
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils.parallel import chunk_ranges, parallel_map

_ROWS_PER_TASK = 500


@dataclass(frozen=True)
class HashedRows:
    """Rows, with a hash of each one's decoded samples."""

    rows: Rows
    sample_hashes: Hashes  # 0 where the samples are all zero, or were not decoded

    def take(self, keep: NDArray[np.bool_]) -> "HashedRows":
        """Returns the rows for which the mask `keep` is true."""
        return HashedRows(self.rows.take(np.flatnonzero(keep)), self.sample_hashes[keep])


def decode_all(rows: Rows) -> tuple[HashedRows, dict[int, Fault]]:
    """Decodes every row, in several processes. Returns the rows with their hashes, and the faults by row.

    A row has a fault if it cannot be decoded, or if it has a transcript although its samples are all zero.
    """
    sample_hashes = np.zeros(len(rows), np.uint64)
    faults = {}
    decode_chunk = partial(_decode_chunk, Corpus.of(rows))
    with closing(parallel_map(decode_chunk, chunk_ranges(len(rows), _ROWS_PER_TASK))) as chunks:
        for row, hash_or_fault in enumerate(chain.from_iterable(chunks)):
            if isinstance(hash_or_fault, Fault):
                faults[row] = hash_or_fault
            else:
                sample_hashes[row] = hash_or_fault
    return HashedRows(rows, sample_hashes), faults


def _decode_chunk(corpus: Corpus, rows: range) -> list[int | Fault]:
    return [_decode_row(corpus.utterances[row], float(corpus.seconds[row])) for row in rows]


def _decode_row(utterance: Utterance, seconds: float) -> int | Fault:
    hash_or_fault = overlap.hash_samples(utterance, seconds)
    is_all_zeros = hash_or_fault == 0 and seconds > 0  # audio with no samples has the hash 0 too
    if is_all_zeros and utterance.target:
        return audio_io.make_all_zeros_fault(utterance)
    return hash_or_fault


def shared_audio(train: HashedRows, scored: HashedRows) -> Iterator[tuple[Utterance, Utterance]]:
    """Yields pairs of a scored utterance and a training utterance, where one overlaps the other or is a copy of it."""
    train_row_of: dict[int, int] = {}  # maps a scored row to a training row that has its audio
    for scored_row, train_row in enumerate(overlap.shared_audio(scored.rows, train.rows).twins.tolist()):
        if train_row != overlap.NONE:
            train_row_of[scored_row] = train_row

    # `overlap.shared_audio` decodes only the likely copies. `decode_all` has hashed every row, which may show more.
    train_row_by_hash = {
        sample_hash: train_row for train_row, sample_hash in _find_among(train.sample_hashes, scored.sample_hashes)
    }
    for scored_row, sample_hash in enumerate(scored.sample_hashes.tolist()):
        if sample_hash and sample_hash in train_row_by_hash:
            train_row_of[scored_row] = train_row_by_hash[sample_hash]

    for scored_row, train_row in sorted(train_row_of.items()):
        yield scored.rows[scored_row], train.rows[train_row]


def find_copied_audio(hashed: HashedRows) -> Iterator[tuple[int, Utterance]]:
    """Yields each row that has the samples of an earlier row of its set, with that earlier utterance.

    A row that names the same file, offset and channel as the earlier one is left to `find_repeated_audio`.
    """
    locations = hashed.rows.column("audio")  # a hash of each row's file, offset and channel
    repeated_hashes = repeated_values(hashed.sample_hashes[hashed.sample_hashes != 0])
    first_rows: dict[int, int] = {}
    for row, sample_hash in _find_among(hashed.sample_hashes, repeated_hashes):
        first_row = first_rows.setdefault(sample_hash, row)
        if locations[first_row] != locations[row]:
            yield row, hashed.rows[first_row]


def find_repeated_audio(rows: Rows) -> Iterator[tuple[int, Utterance]]:
    """Yields each row that has the file, offset, channel and length of an earlier row, with that earlier utterance."""
    locations = rows.column("audio")  # a hash of each row's file, offset and channel
    seconds = rows.column("seconds")
    first_rows: dict[tuple[int, int], int] = {}
    for row, location in _find_among(locations, repeated_values(locations)):
        centiseconds = round(seconds[row] * 100)  # two segments may start at the same place and end at different ones
        first_row = first_rows.setdefault((location, centiseconds), row)
        if first_row != row:
            yield row, rows[first_row]


def _find_among(hashes: Hashes, wanted: Hashes) -> Iterator[tuple[int, int]]:
    """Yields the position and the value of each of `hashes` that is in `wanted`."""
    positions = np.flatnonzero(isin_sorted(hashes, np.unique(wanted)))
    return zip(positions.tolist(), hashes[positions].tolist(), strict=True)
