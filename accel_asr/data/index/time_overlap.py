"""Finds the rows of one set that overlap in time with a row of another set, in the same file and channel.

A row is one utterance, and so a segment of an audio file. The files are laid end to end on one timeline, far apart, so
that one sorted search covers all of them at once.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio.audio_io import TOLERANCE_SECONDS
from accel_asr.data.index.file_identity import RowFiles
from accel_asr.data.index.hashes import Hashes, isin_nonzero, isin_sorted
from accel_asr.data.index.manifest_index import ALL_CHANNELS
from accel_asr.data.index.rows import RowNumbers

TOLERANCE_MS = round(TOLERANCE_SECONDS * 1000)  # manifests round their times, so two may be this far apart and agree

_FILE_SPACING_MS = 1 << 40  # between the starts of two files on the timeline. No recording is that long.


class _Segments(NamedTuple):
    """Some rows of a set, placed on the timeline. All four arrays have one entry for each of those rows."""

    rows: RowNumbers
    starts: NDArray[np.int64]  # in milliseconds
    ends: NDArray[np.int64]
    channels: NDArray[np.int32]


def mark_time_overlaps(
    twins: NDArray[np.int64], is_unmatched: NDArray[np.bool_], left: RowFiles, right: RowFiles
) -> None:
    """Finds a twin for each row of `left` in the mask `is_unmatched`: a row of `right` that overlaps it.

    It writes the results into `twins`, which has one entry for each row of `left`. Other entries stay as they are.
    """
    left_rows = np.flatnonzero(is_unmatched & isin_nonzero(left.file_ids, right.file_ids))
    if not len(left_rows):
        return
    common_files = np.unique(left.file_ids[left_rows])
    right_rows = np.flatnonzero(isin_sorted(right.file_ids, common_files))
    searched = _place_on_timeline(left, left_rows, common_files)
    targets = _place_on_timeline(right, right_rows, common_files)

    # Rounded times make neighbours seem to overlap a little, so each searched segment is trimmed at both ends. A very
    # short one shrinks to its midpoint.
    trim = np.minimum(TOLERANCE_MS, (searched.ends - searched.starts) // 2)
    starts = searched.starts + trim
    ends = searched.ends - trim

    for channel in np.unique(targets.channels).tolist():
        in_channel = np.flatnonzero(targets.channels == channel)
        by_start = in_channel[np.argsort(targets.starts[in_channel])]
        latest_end, latest_target = _accumulate_max(targets.ends[by_start])

        # A segment overlaps a target if, of the targets that start before its end, one ends after its start.
        last_started = np.searchsorted(targets.starts[by_start], ends) - 1  # -1 if no target starts before the end
        overlaps = (last_started >= 0) & (latest_end[last_started] > starts)
        if channel != ALL_CHANNELS:  # a row that picks no channel mixes them all, and so overlaps a row of any channel
            overlaps &= (searched.channels == channel) | (searched.channels == ALL_CHANNELS)
        overlapped_targets = by_start[latest_target[last_started[overlaps]]]
        twins[searched.rows[overlaps]] = targets.rows[overlapped_targets]


def _accumulate_max(values: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Returns the running maximum of the values, and the position of the value that each maximum comes from.

    For [5, 3, 8, 6], it returns [5, 5, 8, 8] and [0, 0, 2, 2].
    """
    running_max = np.maximum.accumulate(values)
    positions = np.maximum.accumulate(np.where(values == running_max, np.arange(len(values)), 0))
    return running_max, positions


def to_milliseconds(seconds: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.round(seconds * 1000).astype(np.int64)


def _place_on_timeline(row_files: RowFiles, positions: RowNumbers, sorted_file_ids: Hashes) -> _Segments:
    """Returns the segments of the rows at these positions, on a timeline that has the files in the given order."""
    rows = row_files.rows.take(positions)
    file_starts = np.searchsorted(sorted_file_ids, row_files.file_ids[positions]) * _FILE_SPACING_MS
    starts = file_starts + to_milliseconds(rows.column("offset"))
    ends = starts + to_milliseconds(rows.column("seconds"))
    return _Segments(positions, starts, ends, rows.column("channel"))
