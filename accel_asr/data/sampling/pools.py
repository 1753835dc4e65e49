"""Divides the rows of the training corpus into slices, and each slice into pools.

A row is the position of an utterance in the corpus. A slice is one of the `data.slices` parts that an epoch visits one
after another. A pool is a set of rows that are bucketed by length and shuffled together. The division is the same in
every epoch. There are two types of pool:

- A shard pool is a run of neighbouring rows in one shard (a tar file of audio), so that reads stay close together.
- The plain-file pool of a slice has that slice's share of all rows that are not in shards.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.index.manifest_index import Flag
from accel_asr.data.index.rows import Rows

# A compromise: a larger pool has more rows of similar length to batch together, and a smaller one keeps reads closer.
_MAX_SHARD_POOL_ROWS = 2000

# Rows that are not in shards are dealt to the slices in turn, in blocks of neighbouring rows. Each slice gets about
# _BLOCKS_PER_SLICE blocks of a manifest, and so a sample from all over it. A very large manifest gives more blocks,
# because none has more than _MAX_BLOCK_ROWS rows. Both numbers are rules of thumb, but the order of batches, and so
# resuming, depends on them.
_BLOCKS_PER_SLICE = 64
_MAX_BLOCK_ROWS = 8192


@dataclass(frozen=True)
class RowRange:
    """The rows from `start` to `stop`, all from one manifest. They lie in a single shard, or are all read as files.

    The fields are hashed in this order into a digest that checkpoints store. Do not add, remove or reorder any.
    """

    start: int
    stop: int
    weight: float = 1.0  # how many times an epoch sees each row, on average
    is_shard: bool = False

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Pool:
    """A set of rows that are bucketed and shuffled together.

    Each of `row_ranges` is cut into blocks, which are dealt to `slice_count` slices in turn. The pool takes those of
    slice `slice_number`. That makes each slice an even sample of every manifest. For example, with three slices and
    blocks of two rows, slice 1 takes the rows 2, 3, 8, 9, 14, 15 and so on. With the defaults, the pool takes all rows.
    """

    row_ranges: tuple[RowRange, ...]
    slice_number: int = 0
    slice_count: int = 1

    @property
    def is_shard(self) -> bool:
        return self.row_ranges[0].is_shard

    def weighted_rows(self) -> Iterator[tuple[NDArray[np.uint32], float]]:
        """Yields the rows that the pool takes from each range, with the weight of that range."""
        for row_range in self.row_ranges:
            rows = self._take_rows(row_range)
            if len(rows):
                yield rows, row_range.weight

    def _take_rows(self, row_range: RowRange) -> NDArray[np.uint32]:
        if self.slice_count == 1:
            return np.arange(row_range.start, row_range.stop, dtype=np.uint32)
        block_rows = row_range.size // (self.slice_count * _BLOCKS_PER_SLICE)
        block_rows = min(max(block_rows, 1), _MAX_BLOCK_ROWS)
        first_row = row_range.start + self.slice_number * block_rows
        block_starts = np.arange(first_row, row_range.stop, self.slice_count * block_rows, dtype=np.uint32)
        rows = np.add.outer(block_starts, np.arange(block_rows, dtype=np.uint32)).ravel()
        return rows[rows < row_range.stop]


def row_ranges(rows: Rows, weights: Sequence[float]) -> list[RowRange]:
    """Splits the rows wherever the manifest or the shard changes. `weights` has one entry for each manifest."""
    in_shard = rows.has_flag(Flag.IN_SHARD)
    # A hash of the path of each row's shard, or 0 for a row that is in none.
    shard_hashes = np.where(in_shard, rows.column("recording"), 0) if in_shard.any() else None
    ranges = []
    for (start, stop), weight in zip(itertools.pairwise(rows.bounds), weights, strict=True):
        if shard_hashes is not None and in_shard[start:stop].any():
            ranges += _split_by_shard(RowRange(start, stop, weight), shard_hashes, in_shard)
        elif stop > start:
            ranges.append(RowRange(start, stop, weight))
    return ranges


def _split_by_shard(
    manifest: RowRange, shard_hashes: NDArray[np.uint64], in_shard: NDArray[np.bool_]
) -> list[RowRange]:
    """Splits the rows of one manifest wherever the shard changes.

    A manifest whose rows jump back and forth between shards cannot be read in order. It stays one range, and is
    sampled as if its rows were plain files.
    """
    start = manifest.start
    stop = manifest.stop
    # The rows that are in a different shard from the row before them.
    changes = start + 1 + np.flatnonzero(shard_hashes[start + 1 : stop] != shard_hashes[start : stop - 1])
    shard_count = len(np.unique(shard_hashes[[start, *changes]]))
    # As a rule of thumb, the rows jump back and forth if on average they enter each shard more than twice.
    if len(changes) >= 2 * shard_count:
        return [manifest]
    edges = [start, *changes.tolist(), stop]
    return [RowRange(first, end, manifest.weight, bool(in_shard[first])) for first, end in itertools.pairwise(edges)]


def split_into_slices(ranges: Sequence[RowRange], slice_count: int) -> list[list[Pool]]:
    """Returns the pools of each slice: first its plain-file pool, if it has one, then its share of the shard pools.

    A slice that would be empty is omitted, so a tiny corpus has fewer than `slice_count`.
    """
    plain_ranges = tuple(row_range for row_range in ranges if not row_range.is_shard)
    max_plain_rows = max((row_range.size for row_range in plain_ranges), default=0)
    shard_pools = [pool for row_range in ranges if row_range.is_shard for pool in _split_shard(row_range)]
    slices = []
    for number in range(slice_count):
        pools = shard_pools[number::slice_count]
        if number < max_plain_rows:  # otherwise the earlier slices have taken every row of these ranges
            pools.insert(0, Pool(plain_ranges, number, slice_count))
        if pools:
            slices.append(pools)
    return slices


def _split_shard(shard: RowRange) -> Iterator[Pool]:
    """Yields pools of nearly equal size that cover the shard, once for each pass that an epoch makes over it.

    A weight of 2.5 makes three passes, with the weights 1, 1 and 0.5.
    """
    whole_passes, fraction = divmod(shard.weight, 1)
    pass_weights = [1.0] * int(whole_passes)
    if fraction > 0:
        pass_weights.append(fraction)
    pool_count = math.ceil(shard.size / _MAX_SHARD_POOL_ROWS)
    for weight in pass_weights:
        for number in range(pool_count):
            start = shard.start + shard.size * number // pool_count
            stop = shard.start + shard.size * (number + 1) // pool_count
            yield Pool((replace(shard, start=start, stop=stop, weight=weight),))
