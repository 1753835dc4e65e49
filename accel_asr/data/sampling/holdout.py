"""Chooses the share of the training data that `data.hold_out` sets aside for validation.

A row is one utterance. The rows are chosen in the order of the hashes of their keys (utterance IDs) or speakers. So the
choice does not depend on the seed, on the order of the manifest, or on where the corpus lies.
"""

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.index.hashes import SPREADING_MULTIPLIER, Hashes
from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import Rows
from accel_asr.errors import UserError
from accel_asr.job import DataSection

# A speaker or a recording is passed over if it has more than this many times the rows that are wanted. Otherwise one
# prolific speaker could take most of the corpus into the validation set.
_MAX_GROUP_RATIO = 2


def choose_held_out(rows: Rows, settings: DataSection) -> NDArray[np.bool_]:
    """Returns a mask of the rows to hold out, which are about the share `data.hold_out` of all and at least one.

    If `data.hold_out_by` is "speaker" or "recording", all rows of a speaker or of a recording stay together.
    """
    by = settings.hold_out_by
    wanted_rows = max(1, round(settings.hold_out * len(rows)))
    if by == "utterance":
        is_held = np.zeros(len(rows), bool)
        rows_by_key_hash = np.argsort(rows.column("key"), kind="stable")
        is_held[rows_by_key_hash[:wanted_rows]] = True
        return is_held

    group_of_each_row = _read_groups(rows, by)
    if by == "recording" and settings.hold_out_order == "key":
        group_of_each_row = _number_recordings_by_key(group_of_each_row, rows.column("key"))
    groups, sizes = np.unique(group_of_each_row, return_counts=True)  # in ascending order
    if len(groups) < 2:
        raise UserError(f'data.hold_out_by is "{by}", but the training data has only one {by}. Use "utterance".')
    max_size = max(_MAX_GROUP_RATIO * wanted_rows, sizes.min())  # the smallest group is always allowed
    candidates = np.flatnonzero(sizes <= max_size)
    candidates = candidates[: len(groups) - 1]  # at least one group is left to train on
    # Take groups up to and including the one at which the running total of rows reaches `wanted_rows`.
    groups_needed = np.searchsorted(np.cumsum(sizes[candidates]), wanted_rows) + 1
    return np.isin(group_of_each_row, groups[candidates[:groups_needed]])


def _read_groups(rows: Rows, by: str) -> Hashes:
    """Returns a hash of each row's speaker or audio path. Raises `UserError` if that is not known for every row."""
    # For a row in a shard (a tar file of audio), the "recording" column identifies the shard and not the recording.
    if by == "recording" and rows.has_flag(Flag.IN_SHARD).any():
        raise UserError('Shards do not tell recordings apart, so data.hold_out_by cannot be "recording".')
    hashes = rows.column(by)
    if not hashes.all():  # a row without a speaker has the hash 0
        place = rows[int(hashes.argmin())].place
        raise UserError(f'{place} has no "speaker", which data.hold_out_by = "speaker" needs for every row.')
    return hashes


def _number_recordings_by_key(path_hashes: Hashes, key_hashes: Hashes) -> NDArray[np.uint64]:
    """Returns a number for each row's recording, in a random order that the keys of the rows decide.

    The hash of a path tells recordings apart, but it cannot order them, because it changes when the corpus is moved.
    """
    _, first_rows, recording_of_each_row = np.unique(path_hashes, return_index=True, return_inverse=True)
    lowest_key_hashes = key_hashes[first_rows]
    np.minimum.at(lowest_key_hashes, recording_of_each_row, key_hashes)
    # The more rows a recording has, the smaller its lowest hash tends to be. Unspread, long ones would come first.
    spread_hashes = lowest_key_hashes * SPREADING_MULTIPLIER
    order = np.lexsort((first_rows, spread_hashes))  # two manifests may share a key, and the earlier row then decides
    return np.argsort(order).astype(np.uint64)[recording_of_each_row]
