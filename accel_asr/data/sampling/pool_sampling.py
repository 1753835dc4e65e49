"""Applies the manifests' weights: chooses which rows of a pool an epoch uses, and how many times.

A row is the position of an utterance in the corpus, and a pool is a set of rows that are shuffled together. A bucket is
a narrow range of lengths. A weight of 2 uses each row twice in an epoch. A weight of 0.5 uses half of the rows, and the
other half in the next epoch.

A checkpoint stores only a position in the resulting order, so changing the random draws would break resuming.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.sampling.buckets import BUCKET_COUNT, CHUNK_ROWS, find_buckets
from accel_asr.data.sampling.pools import Pool
from accel_asr.utils.seeding import Stream, generator


@dataclass(frozen=True)
class PoolSample:
    """The rows that a pool gives to one epoch.

    Only `rows` may change with the epoch. The other fields do not, so all epochs have equally many micro-batches.
    """

    rows: NDArray[np.uint32]
    buckets: NDArray[np.uint8]  # the bucket that each of `rows` is batched in
    longest_seconds: NDArray[np.float64]  # for each bucket, the length of the pool's longest utterance in it


def sample_pool(pool: Pool, seconds: NDArray[np.float64], seed: int, epoch: int) -> PoolSample:
    """Returns the rows of the pool that this epoch uses. `seconds` has the length of every row of the corpus."""
    sampled_rows: list[NDArray[np.uint32]] = []
    sampled_buckets: list[NDArray[np.uint8]] = []
    longest_seconds = np.zeros(BUCKET_COUNT)
    for rows, weight in pool.weighted_rows():
        buckets = np.empty(len(rows), np.uint8)
        for start in range(0, len(rows), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            chunk_seconds = seconds[rows[chunk]]
            chunk_buckets = find_buckets(chunk_seconds)
            buckets[chunk] = chunk_buckets
            np.maximum.at(longest_seconds, chunk_buckets, chunk_seconds)
        for _ in range(int(weight)):
            sampled_rows.append(rows)
            sampled_buckets.append(buckets)
        fraction = weight % 1
        if fraction:
            fraction_rows, fraction_buckets = _sample_fraction(rows, buckets, fraction, seed, epoch)
            sampled_rows.append(fraction_rows)
            sampled_buckets.append(fraction_buckets)
    return PoolSample(np.concatenate(sampled_rows), np.concatenate(sampled_buckets), longest_seconds)


def _sample_fraction(
    rows: NDArray[np.uint32], buckets: NDArray[np.uint8], fraction: float, seed: int, epoch: int
) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
    """Returns a fraction of the rows for this epoch, and the bucket that each is batched in.

    The rows are sorted by bucket and divided into as many groups as rows are wanted. Each epoch takes the next row of
    every group. After a cycle of epochs in which every row has had its turn, the groups are drawn again.

    For example, 0.3 of 10 rows gives groups of 3, 3 and 4 rows, and a cycle of 4 epochs. In the fourth, the two smaller
    groups start again with their first row.
    """
    group_count = max(round(len(rows) * fraction), 1)
    group_edges = np.arange(group_count + 1) * len(rows) // group_count
    epochs_per_cycle = math.ceil(len(rows) / group_count)
    cycle, turn = divmod(epoch - 1, epochs_per_cycle)  # epochs count from 1
    random = generator(seed, Stream.MIX, cycle, int(rows[0]))  # the first row gives each set of rows its own seed
    order = np.lexsort((random.random(len(rows)), buckets))  # by bucket, and at random within a bucket
    group_starts = group_edges[:-1]
    group_sizes = np.diff(group_edges)
    chosen = order[group_starts + turn % group_sizes]
    # A row is batched in the highest bucket of its group, which is the same whichever row has its turn. That keeps the
    # sizes of the buckets, and so the number of micro-batches, the same in every epoch.
    last_of_each_group = order[group_edges[1:] - 1]
    return rows[chosen], buckets[last_of_each_group]
