"""What `check` finds out about a set beyond its index: audio that fails to decode, and audio that two sets share."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio import audio_io
from accel_asr.data.index import overlap
from accel_asr.data.index.corpus import Corpus, Rows
from accel_asr.data.index.manifest_index import isin_sorted, repeated_values
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils.parallel import chunk_ranges, parallel_map

_PART_ROWS = 500


@dataclass(frozen=True)
class HashedRows:
    """Rows, with a hash of each one's samples. It is 0 for silence, and where the audio was not decoded."""

    rows: Rows
    sample_hashes: NDArray[np.uint64]

    def take(self, keep: NDArray[np.bool_]) -> "HashedRows":
        return HashedRows(self.rows.take(np.flatnonzero(keep)), self.sample_hashes[keep])


def decode_all(rows: Rows) -> tuple[HashedRows, dict[int, Fault]]:
    sounds, faults = np.zeros(len(rows), np.uint64), {}
    with closing(parallel_map(partial(_decode_part, Corpus.of(rows)), chunk_ranges(len(rows), _PART_ROWS))) as parts:
        for row, found in enumerate(one for part in parts for one in part):
            if isinstance(found, Fault):
                faults[row] = found
            else:
                sounds[row] = found
    return HashedRows(rows, sounds), faults


def _decode_part(corpus: Corpus, rows: range) -> list[int | Fault]:
    return [_decode_row(corpus.utterances[row], float(corpus.seconds[row])) for row in rows]


def _decode_row(utterance: Utterance, seconds: float) -> int | Fault:
    sound = overlap.hash_samples(utterance, seconds)
    if sound == 0 and seconds and utterance.target:
        return audio_io.all_zeros(utterance)
    return sound


def shared_audio(train: HashedRows, scored: HashedRows) -> Iterator[tuple[Utterance, Utterance]]:
    """Each scored utterance that is a copy of a training one or overlaps it, with that one."""
    found = overlap.shared_audio(scored.rows, train.rows).twins.tolist()
    twins = {row: twin for row, twin in enumerate(found) if twin != overlap.NONE}
    sounds = {sound: row for row, sound in _rows_among(train.sample_hashes, scored.sample_hashes)}
    twins |= {
        row: sounds[sound] for row, sound in enumerate(scored.sample_hashes.tolist()) if sound and sound in sounds
    }
    return ((scored.rows[row], train.rows[twin]) for row, twin in sorted(twins.items()))


def _rows_among(values: NDArray[np.uint64], others: NDArray[np.uint64]) -> Iterator[tuple[int, int]]:
    rows = np.flatnonzero(isin_sorted(values, np.unique(others)))
    return zip(rows.tolist(), values[rows].tolist(), strict=True)


def copied_audio(heard: HashedRows) -> Iterator[tuple[int, Utterance]]:
    """Each row that has the samples of an earlier one of its set, but from another place, with that one."""
    places = heard.rows.column("audio")
    firsts: dict[int, int] = {}
    for row, sound in _rows_among(heard.sample_hashes, repeated_values(heard.sample_hashes[heard.sample_hashes != 0])):
        if places[first := firsts.setdefault(sound, row)] != places[row]:
            yield row, heard.rows[first]


def repeated_audio(rows: Rows) -> Iterator[tuple[int, Utterance]]:
    """Each row that names the same stretch of audio as an earlier one of its set, with that one."""
    places, seconds = rows.column("audio"), rows.column("seconds")
    firsts: dict[tuple[int, int], int] = {}
    for row, place in _rows_among(places, repeated_values(places)):
        if (first := firsts.setdefault((place, round(seconds[row] * 100)), row)) != row:
            yield row, rows[first]
