"""Sorts utterances into buckets by length, and cuts a list that is sorted by bucket into micro-batches.

A bucket is a narrow range of lengths. Checkpoints depend on where the cuts fall, so a change to the edges or to the
cutting changes the checkpoint format.
"""

import numpy as np
from numpy.typing import NDArray

_FIRST_EDGE_SECONDS = 0.1
# Each bucket ends 10% above the one before it, so padding averages about 5%.
_EDGE_RATIO = 1.1
_RATIO_STEPS = 150  # the last edge is over 24 hours
_BUCKET_EDGES = np.cumprod([_FIRST_EDGE_SECONDS] + [_EDGE_RATIO] * _RATIO_STEPS)

BUCKET_COUNT = len(_BUCKET_EDGES) + 1  # one bucket lies above the last edge. A bucket's index must fit in a uint8.
CHUNK_ROWS = 1 << 20  # callers bucket this many rows at a time, which bounds the size of temporary arrays


def find_buckets(seconds: NDArray[np.float64]) -> NDArray[np.intp]:
    """Returns the index of the bucket that each length falls in. Longer audio has a higher index."""
    return np.searchsorted(_BUCKET_EDGES, seconds)


def cut_by_rows(row_count: int, max_rows: int) -> NDArray[np.int64]:
    """Returns where each micro-batch of `max_rows` rows starts, followed by where the last one ends."""
    return np.append(np.arange(0, row_count, max_rows), row_count)


def cut_by_seconds(
    bucket_sizes: NDArray[np.intp], padded_seconds: NDArray[np.float64], max_seconds: float
) -> NDArray[np.int64]:
    """Returns where each micro-batch starts among rows sorted by bucket, followed by where the last one ends.

    For each bucket, `bucket_sizes` gives its number of rows and `padded_seconds` the length that they are padded to.
    A micro-batch takes as many rows as fit in `max_seconds`, and at least one. The rows that are left over at the end
    of a bucket share a micro-batch with the first rows of the next.

    For example, take 7 rows of 2 s, 4 rows of 2.5 s and a maximum of 10 s. The result is [0, 5, 9, 11]: five short
    rows, then two short and two long ones, and then the last two long ones.
    """
    cuts = [0]
    end = 0  # the number of rows in the buckets seen so far
    for bucket in np.flatnonzero(bucket_sizes).tolist():
        # The first bucket reaches down to 0 s. The floor keeps its batch size finite.
        row_seconds = max(padded_seconds.item(bucket), _FIRST_EDGE_SECONDS)
        batch_size = max(1, int(max_seconds / row_seconds))
        leftover_rows = end - cuts[-1]
        if leftover_rows >= batch_size:  # at this bucket's length, they would leave no room for another row
            cuts.append(end)
        end += bucket_sizes.item(bucket)
        # Cut after each full micro-batch. The `+ 1` includes one that ends exactly where the bucket does.
        cuts.extend(range(cuts[-1] + batch_size, end + 1, batch_size))
    if cuts[-1] != end:
        cuts.append(end)
    return np.array(cuts)
