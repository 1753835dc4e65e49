"""Finding the rows of one set whose audio is also in another: the same stretch of a file, or a copy of it.

Lengths, sizes and fingerprints in the indexes rule out nearly all rows. Only the rest have their audio read.
"""

import hashlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio import audio_io, levels, sources
from accel_asr.data.audio.lengths import measured
from accel_asr.data.index.corpus import Numbers, Rows
from accel_asr.data.index.manifest_index import ALL_CHANNELS, Flag, isin_sorted
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.utils.parallel import chunk_ranges, parallel_map

NONE = -1
MOST_SUSPECTS = 10_000  # rows of a large corpus that are decoded because of their length and their transcript

_PIECE_SECONDS = 600
_PART_ROWS = 500
_GLIMPSE_BYTES = 1024
_FILE_MILLISECONDS = 1 << 40  # more than any offset, so that all files lie apart on one timeline

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class Shared:
    twins: NDArray[np.int64]  # for each row, the row of the other set that has its audio, or NONE
    unchecked: int = 0  # suspects beyond MOST_SUSPECTS


def shared_audio(rows: Rows, others: Rows) -> Shared:
    twins = np.full(len(rows), NONE)
    if not len(rows) or not len(others):
        return Shared(twins)
    files, other_files = _files(rows), _files(others)
    _mark_overlaps(twins, rows, files, others, other_files)
    is_same_file = twins != NONE
    if merged := _with_copies_merged(rows, files, others, other_files):
        _mark_overlaps(twins, rows, merged[0], others, merged[1])
    unchecked = _mark_equal_samples(twins, rows, others)
    # One stretch of digital silence is no copy of another.
    for row in np.flatnonzero((twins != NONE) & ~is_same_file & (rows.column("flags") & Flag.EMPTY > 0)).tolist():
        if _sound(rows, row) == 0:
            twins[row] = NONE
    return Shared(twins, unchecked)


def hash_samples(utterance: Utterance, seconds: float) -> int | Fault:
    """A hash of all its samples, or 0 for digital silence."""
    digest = hashlib.sha256()
    is_silent = True
    try:
        for piece in audio_io.pieces(utterance, seconds, _PIECE_SECONDS):
            samples = audio_io.decode(piece)[0]
            digest.update(samples.tobytes())
            is_silent = is_silent and levels.is_silent(samples)
    except audio_io.AudioError as error:
        return error.fault
    return 0 if is_silent else int.from_bytes(digest.digest()[:8])


def _sound(rows: Rows, row: int) -> int:
    found = hash_samples(rows[row], rows.take(np.array([row])).column("seconds").item())
    return 0 if isinstance(found, Fault) else found


def _hashes(rows: Rows, numbers: Numbers, hash_of: Callable[[Rows, int], int]) -> Hashes:
    """`hash_of` gives 0 where it cannot tell."""

    def part(places: range) -> list[int]:
        return [hash_of(rows, row) for row in numbers[places.start : places.stop].tolist()]

    with closing(parallel_map(part, chunk_ranges(len(numbers), _PART_ROWS))) as parts:
        return np.array([value for values in parts for value in values], np.uint64)


def _also_in(values: NDArray[Any], others: NDArray[Any]) -> NDArray[np.bool_]:
    """0 stands for an unknown value, which matches none."""
    return isin_sorted(values, np.unique(others)) & (values != 0)


def _files(rows: Rows) -> Hashes:
    """Each part of a shard is a file of its own."""
    return np.where(rows.column("flags") & Flag.PART_OF_A_FILE > 0, rows.column("audio"), rows.column("recording"))


def _mark_overlaps(twins: NDArray[np.int64], rows: Rows, files: Hashes, others: Rows, other_files: Hashes) -> None:
    mine = np.flatnonzero((twins == NONE) & _also_in(files, other_files))
    if not len(mine):
        return
    common = np.unique(files[mine])
    theirs = np.flatnonzero(isin_sorted(other_files, common))
    starts, ends, channels = _on_one_timeline(rows.take(mine), np.searchsorted(common, files[mine]))
    their_starts, their_ends, their_channels = _on_one_timeline(
        others.take(theirs), np.searchsorted(common, other_files[theirs])
    )
    # Manifests round their times, so neighbours may seem to overlap a little.
    slack = np.minimum(round(audio_io.TOLERANCE_SECONDS * 1000), (ends - starts) // 2)
    for channel in np.unique(their_channels).tolist():
        order = np.flatnonzero(their_channels == channel)
        order = order[np.argsort(their_starts[order])]
        # Of the rows up to each, how far any reaches, and which one does.
        reach = np.maximum.accumulate(their_ends[order])
        reacher = np.maximum.accumulate(np.where(their_ends[order] == reach, np.arange(len(order)), 0))
        last = np.searchsorted(their_starts[order], ends - slack) - 1
        has_channel = (channels == channel) | (channels == ALL_CHANNELS) | (channel == ALL_CHANNELS)
        overlaps = has_channel & (last >= 0) & (reach[last] > starts + slack)
        twins[mine[overlaps]] = theirs[order[reacher[last[overlaps]]]]


def _on_one_timeline(rows: Rows, file_numbers: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Each row's start and end in milliseconds, and its channel."""
    starts = file_numbers * _FILE_MILLISECONDS + np.round(rows.column("offset") * 1000).astype(np.int64)
    return starts, starts + np.round(rows.column("seconds") * 1000).astype(np.int64), rows.column("channel")


def _with_copies_merged(rows: Rows, files: Hashes, others: Rows, other_files: Hashes) -> tuple[Hashes, Hashes] | None:
    """Both sets' files again, where those with the same bytes have one name. None if there are no such files."""
    sizes, other_sizes = rows.column("size"), others.column("size")
    mine = _first_rows(files, _also_in(sizes, other_sizes))
    theirs = _first_rows(other_files, _also_in(other_sizes, sizes[mine]))
    for hash_of in (_glimpse, _all_bytes):
        hashes, their_hashes = _hashes(rows, mine, hash_of), _hashes(others, theirs, hash_of)
        # A file that both sets name is no copy of itself.
        pairs = np.unique(
            np.stack([np.append(hashes, their_hashes), np.append(files[mine], other_files[theirs])]), axis=1
        )
        repeated = pairs[0, 1:][pairs[0, 1:] == pairs[0, :-1]]
        repeated = repeated[_also_in(repeated, hashes) & _also_in(repeated, their_hashes)]
        keep, their_keep = _also_in(hashes, repeated), _also_in(their_hashes, repeated)
        mine, theirs, hashes, their_hashes = mine[keep], theirs[their_keep], hashes[keep], their_hashes[their_keep]
    if not len(mine):
        return None
    return _renamed(files, files[mine], hashes), _renamed(other_files, other_files[theirs], their_hashes)


def _first_rows(files: Hashes, mask: NDArray[np.bool_]) -> Numbers:
    """One row for each file that the mask covers, in the order of the files' hashes."""
    chosen = np.flatnonzero(mask)
    return chosen[np.unique(files[chosen], return_index=True)[1]]


def _renamed(files: Hashes, ordered: Hashes, names: Hashes) -> Hashes:
    places = np.searchsorted(ordered[:-1], files)
    return np.where(ordered[places] == files, names[places], files)


def _glimpse(rows: Rows, row: int) -> int:
    """A hash of the file's size and of a few bytes from its middle."""
    try:
        with sources.opened(rows[row]) as file:
            middle = file.seek(file.seek(0, 2) // 2)
            return int.from_bytes(hashlib.sha256(b"%d " % middle + file.read(_GLIMPSE_BYTES)).digest()[:8])
    except OSError:
        return 0


def _all_bytes(rows: Rows, row: int) -> int:
    try:
        with sources.opened(rows[row]) as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])  # type: ignore[call-overload]
    except OSError:
        return 0


def _mark_equal_samples(twins: NDArray[np.int64], rows: Rows, others: Rows) -> int:
    """Finds copies in another lossless format, or cut from a recording. Returns how many suspects were not read."""
    fingerprints, unchecked = _fingerprints(rows, twins == NONE, others)
    their_fingerprints, their_unchecked = _fingerprints(others, np.ones(len(others), bool), rows)
    mine = np.flatnonzero((twins == NONE) & _also_in(fingerprints, their_fingerprints))
    theirs = np.flatnonzero(_also_in(their_fingerprints, fingerprints[mine]))
    sounds = dict(zip(_hashes(others, theirs, _sound).tolist(), theirs.tolist(), strict=True))
    sounds.pop(0, None)
    twins[mine] = [sounds.get(sound, NONE) for sound in _hashes(rows, mine, _sound).tolist()]
    return unchecked + their_unchecked


def _fingerprints(rows: Rows, wanted: NDArray[np.bool_], others: Rows) -> tuple[Hashes, int]:
    """An index has them for its first rows. A later row gets one if a row of the others has its length and text."""
    fingerprints = rows.column("fingerprint").copy()
    suspects = np.flatnonzero(
        wanted & (fingerprints == 0) & isin_sorted(rows.column("text"), np.unique(others.column("text")))
    )
    if not len(suspects):
        return fingerprints, 0
    known, tolerance = np.sort(_texts_and_lengths(others)), round(audio_io.TOLERANCE_SECONDS * 1000)
    own = _texts_and_lengths(rows.take(suspects))
    suspects = suspects[np.searchsorted(known, own - tolerance) < np.searchsorted(known, own + tolerance, "right")]
    fingerprints[suspects[:MOST_SUSPECTS]] = _hashes(rows, suspects[:MOST_SUSPECTS], _fingerprint)
    return fingerprints, max(len(suspects) - MOST_SUSPECTS, 0)


def _texts_and_lengths(rows: Rows) -> Numbers:
    """One number for both, whose low bits are the milliseconds."""
    return (rows.column("text").astype(np.int64) << 30) + np.round(rows.column("seconds") * 1000).astype(np.int64)


def _fingerprint(rows: Rows, row: int) -> int:
    length = measured(rows[row], with_fingerprint=True)
    return 0 if isinstance(length, Fault) else length.fingerprint
