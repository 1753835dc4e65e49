"""Finds the rows of one set that overlap in time with a row of another set, in the same file and channel.

The files are laid end to end on one timeline, far apart, so that one sorted search covers all of them at once.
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
    """For each row of `left` in the mask `is_unmatched` that overlaps a row of `right`, sets `twins` to that row."""
    left_rows = np.flatnonzero(is_unmatched & isin_nonzero(left.file_ids, right.file_ids))
    if not len(left_rows):
        return
    common_files = np.unique(left.file_ids[left_rows])
    right_rows = np.flatnonzero(isin_sorted(right.file_ids, common_files))
    searched = _place_on_timeline(left, left_rows, common_files)
    targets = _place_on_timeline(right, right_rows, common_files)

    # Rounded times make neighbours seem to overlap a little, so each searched segment is trimmed at both ends.
    trim = np.minimum(TOLERANCE_MS, (searched.ends - searched.starts) // 2)
    starts = searched.starts + trim
    ends = searched.ends - trim

    for channel in np.unique(targets.channels).tolist():
        in_channel = np.flatnonzero(targets.channels == channel)
        by_start = in_channel[np.argsort(targets.starts[in_channel])]
        # For each target in that order: the latest end among the targets up to it, and which target has that end.
        target_ends = targets.ends[by_start]
        latest_end = np.maximum.accumulate(target_ends)
        latest_target = np.maximum.accumulate(np.where(target_ends == latest_end, np.arange(len(by_start)), 0))

        # A segment overlaps a target if, of the targets that start before its end, one ends after its start.
        last_started = np.searchsorted(targets.starts[by_start], ends) - 1
        overlaps = (last_started >= 0) & (latest_end[last_started] > starts)
        if channel != ALL_CHANNELS:
            overlaps &= (searched.channels == channel) | (searched.channels == ALL_CHANNELS)
        twins[searched.rows[overlaps]] = targets.rows[by_start[latest_target[last_started[overlaps]]]]


def to_milliseconds(seconds: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.round(seconds * 1000).astype(np.int64)


def _place_on_timeline(row_files: RowFiles, numbers: RowNumbers, sorted_file_ids: Hashes) -> _Segments:
    """Returns the segments of the rows with these numbers, on a timeline that has the files in the given order."""
    rows = row_files.rows.take(numbers)
    file_starts = np.searchsorted(sorted_file_ids, row_files.file_ids[numbers]) * _FILE_SPACING_MS
    starts = file_starts + to_milliseconds(rows.column("offset"))
    ends = starts + to_milliseconds(rows.column("seconds"))
    return _Segments(numbers, starts, ends, rows.column("channel"))
