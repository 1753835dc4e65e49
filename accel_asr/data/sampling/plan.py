"""The batch plan: which rows of the corpus form each micro-batch of an epoch, and how optimizer steps take them.

A row is the position of an utterance in the corpus, and a micro-batch is the rows of one forward pass on one rank.

In the simplest case, an epoch is built like this. The rows are sorted into *buckets*, which are narrow ranges of
lengths, and are shuffled within each bucket. That list is cut into micro-batches, and the micro-batches are shuffled.

Two more levels serve large corpora. `pools.py` makes both divisions, and they are the same in every epoch:

- A *pool* is a set of rows to which the steps above are applied on their own. Ordinary audio files form one pool.
  Audio that is packed in a *shard* (a tar file) forms many small pools, so that reads stay close together. The
  micro-batches of the pools are then interleaved.
- A *slice* is one of the `data.slices` parts of the corpus, with pools of its own. An epoch visits the slices one after
  another, in a random order.

The plan depends on the lengths, the pools, the budget, the seed and the epoch, and never on ranks or workers. A
checkpoint holds only a position in the plan, so a change to this algorithm or to the order of its random draws changes
the checkpoint format.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.sampling.buckets import BUCKET_COUNT, cut_by_rows, cut_by_seconds
from accel_asr.data.sampling.pool_sampling import PoolSample, sample_pool
from accel_asr.data.sampling.pools import Pool, RowRange, split_into_slices
from accel_asr.job import DataSection
from accel_asr.utils.seeding import Stream, generator

# How many pools of rows in a shard (a tar file of audio) are read from at the same time. It is a compromise: more would
# mix the data better, and fewer would keep the reads closer together.
_MAX_OPEN_SHARD_POOLS = 4


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward pass on one rank, before their audio is loaded."""

    epoch: int
    index: int  # its position in the epoch, from 0
    rows: list[int]
    speed: float = 1.0  # the factor of speed perturbation
    # A filler is a copy of another micro-batch, whose loss gets zero weight. A rank that has no micro-batch left in a
    # step runs one, because the other ranks would otherwise wait for its gradients.
    filler: bool = False


@dataclass(frozen=True)
class StepShape:
    """How the micro-batches of one optimizer step are spread over the ranks."""

    batches: int  # micro-batches in a step over all ranks, without fillers
    world_size: int

    @property
    def accumulate(self) -> int:
        """The number of forward passes that each rank makes in a step."""
        return math.ceil(self.batches / self.world_size)

    @property
    def slots(self) -> int:
        """The number of forward passes in a step over all ranks. Fillers take those that have no micro-batch."""
        return self.accumulate * self.world_size


@dataclass(frozen=True)
class BatchBudget:
    """How much one micro-batch may hold, and how much of that an utterance takes up."""

    max_seconds: float | None = None  # the total length of its audio, padding included
    max_rows: int | None = None  # a fixed batch size, which takes the place of `max_seconds`
    speeds: Sequence[float] = (1.0,)  # the factors of speed perturbation. Each micro-batch gets one of them.
    min_row_seconds: float = 0.0  # the model pads shorter audio to this length, so no row takes up less

    @classmethod
    def of(cls, settings: DataSection, speeds: Sequence[float] = (1.0,), min_row_seconds: float = 0.0) -> "BatchBudget":
        """Returns the budget that `data.batch_seconds` or `data.batch_size` sets."""
        return cls(settings.budget_seconds, settings.batch_size, speeds, min_row_seconds)


class SliceProgress(NamedTuple):
    """Which slice of the corpus an epoch has reached."""

    number: int  # in the order in which this epoch visits the slices, from 1
    total: int  # the number of slices
    end: int  # how many micro-batches of the epoch are done when this slice ends


class BatchPlan:
    """The micro-batches of every epoch. Its `len` is their number in one epoch.

    Each epoch shuffles the rows of a pool within their buckets, and cuts them at the same places. So all epochs have
    the same number of micro-batches, and the length of a run in steps is known at its start.

    `seconds` has the length of every row. `row_ranges` gives their weights and shards; by default all rows have the
    weight 1 and none is in a shard. `slices` is the number of parts that an epoch visits one after another.
    """

    utterances: int  # in one epoch. A row of weight 2 counts twice.
    longest_seconds: NDArray[np.float64]  # for each bucket, the length of its longest utterance
    # For each bucket, the number of rows of the largest micro-batch whose longest row is in that bucket, or 0 if there
    # is none. Together with `longest_seconds`, this bounds the padded size of every micro-batch.
    max_rows: NDArray[np.int64]

    def __init__(
        self,
        seconds: NDArray[np.float64],
        budget: BatchBudget,
        seed: int = 0,
        row_ranges: Sequence[RowRange] | None = None,
        slices: int = 1,
    ) -> None:
        self._seconds = seconds
        self._budget = budget
        self._seed = seed
        if row_ranges is None:
            row_ranges = [RowRange(0, len(seconds))]

        # Pools are numbered through all slices. A pool's number seeds its shuffling.
        self._pools: list[Pool] = []
        self._pools_of_slice: list[NDArray[np.intp]] = []
        for pools in split_into_slices(row_ranges, slices):
            self._pools_of_slice.append(len(self._pools) + np.arange(len(pools)))
            self._pools += pools

        self.utterances = 0
        self.longest_seconds = np.zeros(BUCKET_COUNT)
        self.max_rows = np.zeros(BUCKET_COUNT, np.int64)
        self._batches_in_pool = np.zeros(len(self._pools), np.int64)
        for pool_number in range(len(self._pools)):
            self._count_pool(pool_number)
        self._batches_in_slice = np.array(
            [self._batches_in_pool[pools].sum() for pools in self._pools_of_slice], np.int64
        )

    def _count_pool(self, pool_number: int) -> None:
        """Adds one pool to the plan's totals. They are the same in all epochs, so the first epoch is counted."""
        sample = sample_pool(self._pools[pool_number], self._seconds, self._seed, epoch=1)
        cuts = self._find_cuts(sample)
        self._batches_in_pool[pool_number] = len(cuts) - 1
        self.utterances += len(sample.rows)
        self.longest_seconds = np.maximum(self.longest_seconds, sample.longest_seconds)
        self.max_rows = np.maximum(self.max_rows, _find_max_rows_by_bucket(sample.buckets, cuts))

    def __len__(self) -> int:
        return int(self._batches_in_slice.sum())

    @property
    def max_padded_seconds(self) -> float:
        """The maximum seconds of audio in any micro-batch, with padding and before speed perturbation."""
        row_seconds = self.longest_seconds.clip(self._budget.min_row_seconds)
        return float((self.max_rows * row_seconds).max())

    def slice_at(self, epoch: int, position: int) -> SliceProgress:
        """Returns the slice of the latest micro-batch, when `position` micro-batches of the epoch are done."""
        slice_ends = np.cumsum(self._batches_in_slice[self._order_slices(epoch)])
        current = int(np.searchsorted(slice_ends, position))
        return SliceProgress(current + 1, len(slice_ends), int(slice_ends[current]))

    def batches_with_fillers(self, shape: StepShape, epoch: int, position: int) -> Iterator[MicroBatch]:
        """Yields the micro-batches of all ranks from a position on, and goes on through later epochs without end.

        Each step is filled up to `shape.slots` with fillers, so that dealing the result out in turn gives every rank
        the same number. A step never spans two epochs.
        """
        start = position
        for current_epoch in itertools.count(epoch):
            batches = self.epoch(current_epoch, start)
            while step := list(itertools.islice(batches, shape.batches)):
                yield from step
                # A zero weight does not cancel a NaN, so a bad filler could spoil the gradient of a good step. A copy
                # from the same step is safe: it gives a NaN only where the original spoils that step anyway.
                filler = replace(step[0], filler=True)
                yield from itertools.repeat(filler, shape.slots - len(step))
            start = 0

    def epoch(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        """Yields the micro-batches of one epoch, from position `start` on.

        Training counts its epochs from 1. Evaluation needs only a single pass over rows of weight 1, in any order, and
        asks for epoch 0.

        Only the pools in use are held in memory, and a pool that ends before `start` is never shuffled.
        """
        slice_start = 0
        for slice_number in self._order_slices(epoch).tolist():
            slice_end = slice_start + int(self._batches_in_slice[slice_number])
            if start < slice_end:
                skipped = max(start - slice_start, 0)
                batches = self._iterate_slice(slice_number, epoch, skipped)
                for index, (rows, speed) in enumerate(batches, slice_start + skipped):
                    yield MicroBatch(epoch, index, rows, speed)
            slice_start = slice_end

    def _order_slices(self, epoch: int) -> NDArray[np.intp]:
        """Returns the numbers of the slices in the order in which the epoch visits them."""
        return _random_permutation(generator(self._seed, Stream.ORDER, epoch), len(self._pools_of_slice))

    def _iterate_slice(self, slice_number: int, epoch: int, skipped: int) -> Iterator[tuple[list[int], float]]:
        """Yields the rows and the speed of each micro-batch of a slice, after the first `skipped`."""
        pool_order = self._interleave_pools(slice_number, epoch)
        batches_taken = np.bincount(pool_order[:skipped], minlength=len(self._pools))  # so far, from each pool
        open_pools: dict[int, Iterator[tuple[list[int], float]]] = {}
        for pool_number in map(int, pool_order[skipped:]):
            if pool_number not in open_pools:
                open_pools[pool_number] = self._iterate_pool(pool_number, epoch, batches_taken[pool_number])
            rows_and_speed = next(open_pools[pool_number])
            batches_taken[pool_number] += 1
            if batches_taken[pool_number] == self._batches_in_pool[pool_number]:
                del open_pools[pool_number]
            yield rows_and_speed

    def _interleave_pools(self, slice_number: int, epoch: int) -> NDArray[np.intp]:
        """Returns the number of the pool that each micro-batch of a slice comes from, in training order.

        Each micro-batch gets a random sort key between 0 and 1. The keys of the pool of ordinary audio files are spread
        over that whole range. The shard pools are shuffled, and get keys such that only a few are read at a time.
        """
        # The last argument defaults to 0, and `_order_slices` uses that generator. The `+ 1` gives slice 0 another one.
        random = generator(self._seed, Stream.ORDER, epoch, slice_number + 1)
        pools = self._pools_of_slice[slice_number]
        is_shard = np.array([self._pools[number].is_shard for number in pools])
        plain_file_pools = pools[~is_shard]  # a slice has at most one
        shard_pools = pools[is_shard]
        shard_pools = shard_pools[_random_permutation(random, len(shard_pools))]

        shard_keys = _draw_shard_sort_keys(random, self._batches_in_pool[shard_pools])
        plain_file_keys = random.random(self._batches_in_pool[plain_file_pools].sum())
        sort_keys = np.concatenate([shard_keys, plain_file_keys])
        pools = np.concatenate([shard_pools, plain_file_pools])
        pool_of_each_batch = np.repeat(pools, self._batches_in_pool[pools])
        return pool_of_each_batch[np.argsort(sort_keys, kind="stable")]

    def _iterate_pool(self, pool_number: int, epoch: int, skipped: int) -> Iterator[tuple[list[int], float]]:
        """Yields the rows and the speed of each micro-batch of a pool, after the first `skipped`."""
        pool = self._pools[pool_number]
        random = generator(self._seed, Stream.PLAN, epoch, pool_number)
        sample = sample_pool(pool, self._seconds, self._seed, epoch)
        # Sort the rows by bucket, and at random within a bucket. `lexsort` sorts by its last key first.
        rows = sample.rows[np.lexsort((random.random(len(sample.rows)), sample.buckets))]
        cuts = self._find_cuts(sample)
        del sample  # this generator lives as long as the pool is in use, and would keep the arrays in memory
        batch_order = _random_permutation(random, len(cuts) - 1)
        speeds = self._budget.speeds
        speed_choices = (random.random(len(batch_order)) * len(speeds)).astype(int)
        for position in range(skipped, len(batch_order)):
            batch_number = batch_order[position]
            batch_rows = rows[cuts[batch_number] : cuts[batch_number + 1]].tolist()
            if pool.is_shard:
                batch_rows.sort()  # so that the shard is read forwards
            yield batch_rows, speeds[speed_choices[position]]

    def _find_cuts(self, sample: PoolSample) -> NDArray[np.int64]:
        """Returns where each micro-batch starts among the rows sorted by bucket, followed by where the last ends."""
        budget = self._budget
        if budget.max_rows is not None:
            return cut_by_rows(len(sample.rows), budget.max_rows)
        assert budget.max_seconds is not None
        # The cuts must not depend on the speed that is drawn, so they allow for the speed that gives the longest audio.
        slowed_seconds = sample.longest_seconds / slowest_speed(budget.speeds)
        padded_seconds = np.maximum(slowed_seconds, budget.min_row_seconds)
        return cut_by_seconds(np.bincount(sample.buckets), padded_seconds, budget.max_seconds)


def slowest_speed(speeds: Sequence[float]) -> float:
    """Returns the slowest speed that an utterance may be played at.

    It is never above 1, because an utterance that does not fit its model or its text at the drawn speed is played at 1.
    """
    return min(1.0, *speeds)


def _find_max_rows_by_bucket(buckets: NDArray[np.uint8], cuts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns, for each bucket, the number of rows of the largest micro-batch whose longest row is in that bucket.

    `buckets` has the bucket of each row, and `cuts` has the edges of the micro-batches among the rows sorted by bucket.
    For example, the buckets [0, 0, 0, 2, 2, 2, 2] and the cuts [0, 2, 5, 7] give the micro-batches [0, 0], [0, 2, 2]
    and [2, 2]. The result is 2 for bucket 0, 3 for bucket 2, and 0 for all others.
    """
    bucket_ends = np.cumsum(np.bincount(buckets))  # in the example, [3, 3, 7]
    batch_ends = cuts[1:]  # [2, 5, 7]
    batch_sizes = np.diff(cuts)  # [2, 3, 2]
    bucket_of_last_row = np.searchsorted(bucket_ends, batch_ends)  # [0, 2, 2]
    max_rows = np.zeros(BUCKET_COUNT, np.int64)
    np.maximum.at(max_rows, bucket_of_last_row, batch_sizes)
    return max_rows


def _draw_shard_sort_keys(random: np.random.Generator, batches_in_pool: NDArray[np.int64]) -> NDArray[np.float64]:
    """Returns a sort key between 0 and 1 for each micro-batch of some shard pools, pool after pool.

    The pools form groups of `_MAX_OPEN_SHARD_POOLS`. Each group gets an interval of its own, in proportion to its
    number of micro-batches, and its keys are random within that interval. With five equal pools, the first four get
    keys below 0.8 and the fifth gets the keys from 0.8 on, so it is opened only when the others are finished.
    """
    total = batches_in_pool.sum()
    pool_starts = np.cumsum([0, *batches_in_pool])
    group_edges = np.unique(np.append(pool_starts[::_MAX_OPEN_SHARD_POOLS], total))
    group_sizes = np.diff(group_edges)
    interval_starts = np.repeat(group_edges[:-1], group_sizes)
    interval_lengths = np.repeat(group_sizes, group_sizes)
    return (interval_starts + random.random(total) * interval_lengths) / max(total, 1)


def _random_permutation(random: np.random.Generator, count: int) -> NDArray[np.intp]:
    """Returns the numbers below `count` in random order.

    It avoids NumPy's `permutation`, whose result may change between releases. A resume needs the same order again.
    """
    return np.argsort(random.random(count), kind="stable")
