"""What `check` finds out about a set beyond its index: audio that fails to decode, and audio that two sets share."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from accel_asr.data import audio
from accel_asr.data.corpus import Corpus, Rows
from accel_asr.data.index import among
from accel_asr.data.manifest import Fault, Utterance
from accel_asr.data.parallel import in_parallel, stretches

_PIECE_SECONDS = 600
_PART_ROWS = 500


@dataclass(frozen=True)
class Heard:
    """Rows, with a hash of each one's samples. It is 0 for silence, and where the audio was not decoded."""

    rows: Rows
    sounds: NDArray[np.uint64]

    def take(self, keep: NDArray[np.bool_]) -> "Heard":
        return Heard(self.rows.take(np.flatnonzero(keep)), self.sounds[keep])


def decode_all(rows: Rows) -> tuple[Heard, dict[int, Fault]]:
    sounds, faults = np.zeros(len(rows), np.uint64), {}
    with closing(in_parallel(partial(_decode_part, Corpus.of(rows)), stretches(len(rows), _PART_ROWS))) as parts:
        for row, found in enumerate(one for part in parts for one in part):
            if isinstance(found, Fault):
                faults[row] = found
            else:
                sounds[row] = found
    return Heard(rows, sounds), faults


def _decode_part(corpus: Corpus, rows: range) -> list[int | Fault]:
    return [_sound(corpus.utterances[row], float(corpus.seconds[row])) for row in rows]


def _sound(utterance: Utterance, seconds: float) -> int | Fault:
    pieces, digest, is_silent = [utterance], hashlib.sha256(), True
    if (count := math.ceil(seconds / _PIECE_SECONDS)) > 1:
        starts = ((utterance.offset or 0) + seconds * number / count for number in range(count))
        pieces = [replace(utterance, offset=start, duration=seconds / count) for start in starts]
    try:
        for piece in pieces:
            samples = audio.decode(piece)[0]
            digest.update(samples.tobytes())
            is_silent = is_silent and not samples.any()
    except audio.AudioError as error:
        return error.fault
    return 0 if is_silent else int.from_bytes(digest.digest()[:8])


def shared_audio(train: Heard, scored: Heard) -> Iterator[tuple[Utterance, Utterance]]:
    """Each scored utterance that is a copy of a training one or overlaps it, with that one."""
    twins: dict[int, int] = {}
    sounds = {sound: row for row, sound in _rows_among(train.sounds, scored.sounds)}
    twins |= {row: sounds[sound] for row, sound in enumerate(scored.sounds.tolist()) if sound and sound in sounds}

    spans: dict[object, list[tuple[float, float, int | None, int]]] = defaultdict(list)
    seconds, recordings = train.rows.column("seconds"), scored.rows.column("recording")
    for row, recording in _rows_among(train.rows.column("recording"), recordings):
        one = train.rows[row]
        spans[recording, one.span].append((one.offset or 0, (one.offset or 0) + seconds[row], one.channel, row))
    for row, (one, length) in enumerate(Corpus.of(scored.rows)):
        for start, end, channel, twin in spans.get((recordings.item(row), one.span), ()):
            overlap = min(end, (one.offset or 0) + length) - max(start, one.offset or 0)
            if overlap > min(audio.TOLERANCE_SECONDS, length / 2) and (
                None in (channel, one.channel) or channel == one.channel
            ):
                twins[row] = twin
                break
    return ((scored.rows[row], train.rows[twin]) for row, twin in sorted(twins.items()))


def _rows_among(values: NDArray[np.uint64], others: NDArray[np.uint64]) -> Iterator[tuple[int, int]]:
    rows = np.flatnonzero(among(values, np.unique(others)))
    return zip(rows.tolist(), values[rows].tolist(), strict=True)


def repeated_audio(rows: Rows) -> Iterator[tuple[int, Utterance]]:
    """Each row that names the same stretch of audio as an earlier one of its set, with that one."""
    ordered, firsts = np.sort(places := rows.column("audio")), dict[tuple[int, int], int]()
    seconds = rows.column("seconds")
    for row, place in _rows_among(places, ordered[1:][ordered[1:] == ordered[:-1]]):
        if (first := firsts.setdefault((place, round(seconds[row] * 100)), row)) != row:
            yield row, rows[first]
