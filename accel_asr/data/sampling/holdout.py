"""Chooses the share of the training data that `data.hold_out` sets aside for validation.

A row is one utterance. The rows are chosen in the order of the hashes of their keys (utterance IDs), speakers or
recordings (the absolute paths of their audio files). So the choice depends on neither the seed nor the order of the
manifest.
"""

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import Rows
from accel_asr.errors import UserError

# A speaker or a recording is passed over if it has more than this many times the rows that are wanted. Otherwise one
# prolific speaker could take most of the corpus into the validation set.
_MAX_GROUP_RATIO = 2


def choose_held_out(rows: Rows, share: float, by: str) -> NDArray[np.bool_]:
    """Returns a mask of the rows to hold out, which are about `share` of all and at least one.

    `by` is "utterance", "speaker" or "recording". All rows of a speaker, or of a recording, then stay together.
    """
    wanted_rows = max(1, round(share * len(rows)))
    if by == "utterance":
        is_held = np.zeros(len(rows), bool)
        rows_by_key_hash = np.argsort(rows.column("key"), kind="stable")
        is_held[rows_by_key_hash[:wanted_rows]] = True
        return is_held

    group_of_each_row = _read_groups(rows, by)
    groups, sizes = np.unique(group_of_each_row, return_counts=True)  # in the order of their hashes
    if len(groups) < 2:
        raise UserError(f'data.hold_out_by is "{by}", but the training data has only one {by}. Use "utterance".')
    max_size = max(_MAX_GROUP_RATIO * wanted_rows, sizes.min())  # the smallest group is always allowed
    candidates = np.flatnonzero(sizes <= max_size)
    candidates = candidates[: len(groups) - 1]  # at least one group is left to train on
    # Take groups up to and including the one at which the running total of rows reaches `wanted_rows`.
    groups_needed = np.searchsorted(np.cumsum(sizes[candidates]), wanted_rows) + 1
    return np.isin(group_of_each_row, groups[candidates[:groups_needed]])


def _read_groups(rows: Rows, by: str) -> NDArray[np.uint64]:
    """Returns a hash of each row's speaker or recording. Raises `UserError` if that is not known for every row."""
    # For a row in a shard (a tar file of audio), the "recording" column identifies the shard and not the recording.
    if by == "recording" and rows.has_flag(Flag.IN_SHARD).any():
        raise UserError('Shards do not tell recordings apart, so data.hold_out_by cannot be "recording".')
    hashes = rows.column(by)
    if not hashes.all():  # a row without a speaker has the hash 0
        place = rows[int(hashes.argmin())].place
        raise UserError(f'{place} has no "speaker", which data.hold_out_by = "speaker" needs for every row.')
    return hashes
