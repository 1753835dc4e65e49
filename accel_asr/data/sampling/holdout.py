"""Keeping a share of the training data back for validation. Hashes decide, so the order of the rows does not."""

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.manifest_index import Flag
from accel_asr.errors import UserError

_LARGEST_GROUP = 2  # times the share


def held_out(rows: Rows, share: float, by: str) -> NDArray[np.bool_]:
    """`by` is utterance, speaker or recording."""
    wanted, held = max(1, round(share * len(rows))), np.zeros(len(rows), bool)
    if by == "utterance":
        held[np.argsort(rows.column("key"), kind="stable")[:wanted]] = True
        return held
    if by == "recording" and (rows.column("flags") & Flag.IN_SHARD).any():
        raise UserError('Shards do not tell recordings apart, so data.hold_out_by cannot be "recording".')
    if not (column := rows.column(by)).all():
        unnamed = rows[int(column.argmin())].place
        raise UserError(f'{unnamed} has no "speaker", which data.hold_out_by = "speaker" needs for every row.')
    groups, sizes = np.unique(column, return_counts=True)
    if len(groups) < 2:
        raise UserError(f'data.hold_out_by is "{by}", but the training data has only one. Use "utterance".')
    # One prolific speaker must not take most of the corpus along.
    fitting = np.flatnonzero(sizes <= max(_LARGEST_GROUP * wanted, sizes.min()))[: len(groups) - 1]
    taken = fitting[: np.searchsorted(np.cumsum(sizes[fitting]), wanted) + 1]
    return np.isin(column, groups[taken])
