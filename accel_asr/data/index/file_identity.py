"""Gives each row an ID for its audio file, so that two sets of rows can be compared file by file.

A row is one utterance of an index, which is a parsed manifest on disk. At first a file's ID is a hash of its path.
`merge_copies` then gives one ID to all files that have the same bytes.
"""

import hashlib
import os
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.audio import sources
from accel_asr.data.index.hashes import HASH_BYTES, Hashes, find_sorted, hash_in_parallel, isin_nonzero, repeated_values
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import RowNumbers, Rows

_QUICK_HASH_BYTES = 1024


@dataclass(frozen=True)
class RowFiles:
    """Rows, with the ID of each one's audio file."""

    rows: Rows
    file_ids: Hashes

    @classmethod
    def by_path(cls, rows: Rows) -> "RowFiles":
        """Identifies the files by their paths. Each member of a container, such as a tar file, counts as a file."""
        path_hashes = rows.column("recording")
        # All members of a container have its path. The "audio" hash also covers the byte range, so it tells them apart.
        member_hashes = rows.column("audio")
        return cls(rows, np.where(rows.has_flag(Flag.IN_CONTAINER), member_hashes, path_hashes))

    def pick_row_per_file(self, mask: NDArray[np.bool_]) -> RowNumbers:
        """Returns the first row of each file among the rows of the mask, in the order of the files' IDs."""
        masked_rows = np.flatnonzero(mask)
        _, first_positions = np.unique(self.file_ids[masked_rows], return_index=True)
        return masked_rows[first_positions]

    def with_new_ids(self, picked_rows: RowNumbers, new_ids: Hashes) -> "RowFiles":
        """Returns a copy in which every row that shares a file with `picked_rows[i]` has the ID `new_ids[i]`.

        `picked_rows` must be in the order of their files' IDs, as `pick_row_per_file` returns them.
        """
        old_ids = self.file_ids[picked_rows]
        positions = find_sorted(self.file_ids, old_ids)
        gets_new_id = old_ids[positions] == self.file_ids
        return RowFiles(self.rows, np.where(gets_new_id, new_ids[positions], self.file_ids))


def merge_copies(left: RowFiles, right: RowFiles) -> tuple[RowFiles, RowFiles] | None:
    """Returns both sets, changed so that a file in one and its byte-for-byte copy in the other have the same ID.

    Returns None if there is no such pair. To read little audio, it narrows the candidates down by their size, and then
    by a hash of a few bytes. Only the files that remain are read whole.
    """
    left_sizes = left.rows.column("size")
    right_sizes = right.rows.column("size")
    # From here on, each candidate file is represented by one of its rows.
    left_rows = left.pick_row_per_file(isin_nonzero(left_sizes, right_sizes))
    right_rows = right.pick_row_per_file(isin_nonzero(right_sizes, left_sizes[left_rows]))

    for hash_file in (_hash_middle_of_file, _hash_whole_file):
        left_hashes = hash_in_parallel(partial(hash_file, left.rows), left_rows)
        right_hashes = hash_in_parallel(partial(hash_file, right.rows), right_rows)
        copied = _find_copied_hashes(left_hashes, left.file_ids[left_rows], right_hashes, right.file_ids[right_rows])
        is_left_copied = isin_nonzero(left_hashes, copied)
        is_right_copied = isin_nonzero(right_hashes, copied)
        left_rows = left_rows[is_left_copied]
        right_rows = right_rows[is_right_copied]
    if not len(left_rows):
        return None
    # The hashes of the last round, which cover all bytes, become the IDs.
    return (
        left.with_new_ids(left_rows, left_hashes[is_left_copied]),
        right.with_new_ids(right_rows, right_hashes[is_right_copied]),
    )


def _find_copied_hashes(left_hashes: Hashes, left_ids: Hashes, right_hashes: Hashes, right_ids: Hashes) -> Hashes:
    """Returns the content hashes that occur on both sides, and that belong to more than one file ID."""
    hashes_and_ids = np.stack([np.append(left_hashes, right_hashes), np.append(left_ids, right_ids)])  # [2, n]
    # A file that both sets name is not a copy of itself, so each pair of a hash and an ID counts once.
    hash_of_each_file = np.unique(hashes_and_ids, axis=1)[0]
    repeated = repeated_values(hash_of_each_file)
    return repeated[isin_nonzero(repeated, left_hashes) & isin_nonzero(repeated, right_hashes)]


def _hash_middle_of_file(rows: Rows, row: int) -> int:
    """Returns a hash of the size of a row's file and of a few bytes from its middle, or 0 if it cannot be read.

    The start would tell less, since different recordings often begin with the same header and with silence.
    """
    try:
        with sources.open_bytes(rows[row]) as file:
            size = file.seek(0, os.SEEK_END)
            middle = file.seek(size // 2)
            content = b"%d " % middle + file.read(_QUICK_HASH_BYTES)
    except OSError:
        return 0
    return int.from_bytes(hashlib.sha256(content).digest()[:HASH_BYTES])


def _hash_whole_file(rows: Rows, row: int) -> int:
    """Returns a hash of all bytes of a row's file, or 0 if it cannot be read."""
    try:
        with sources.open_bytes(rows[row]) as file:
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    except OSError:
        return 0
    return int.from_bytes(digest.digest()[:HASH_BYTES])
