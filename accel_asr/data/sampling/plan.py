"""The batch plan: which rows of the corpus form each micro-batch of an epoch, and how optimizer steps take them.

A micro-batch is the rows of one forward pass on one rank. An epoch is built in three levels:

1. It visits the slices, which are fixed parts of the corpus, in a random order.
2. A slice consists of pools, which are fixed sets of rows (see `pools.py`). Their micro-batches are interleaved.
3. The rows of a pool are sorted into buckets of similar length, shuffled within each bucket, and cut into
   micro-batches. The micro-batches are then shuffled too.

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

_MAX_OPEN_SHARD_POOLS = 4  # pools of rows in a shard (a tar file of audio) that are read from at the same time


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward pass on one rank, before their audio is loaded."""

    epoch: int
    index: int  # its position in the epoch, from 0
    rows: list[int]
    speed: float = 1.0  # the factor of speed perturbation
    filler: bool = False  # a copy that runs forward and backward with zero weight, so that no rank waits for this one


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

    max_seconds: float | None = None  # of audio, padding included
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
    end: int  # the position in the epoch at which this slice ends


class BatchPlan:
    """The micro-batches of every epoch. Its `len` is their number in one epoch.

    Each epoch shuffles the rows of a pool within their buckets, and cuts them at the same places. So all epochs have
    the same number of micro-batches, and the length of a run in steps is known at its start.

    `seconds` has the length of every row. `row_ranges` gives their weights and shards; by default all rows have the
    weight 1 and none is in a shard. `slices` is the number of parts that an epoch visits one after another.
    """

    utterances: int  # in one epoch. A row of weight 2 counts twice.
    longest_seconds: NDArray[np.float64]  # for each bucket, the length of its longest utterance
    max_rows: NDArray[np.int64]  # for each bucket, the size of the largest micro-batch whose highest bucket it is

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
        np.maximum(self.longest_seconds, sample.longest_seconds, out=self.longest_seconds)
        bucket_ends = np.cumsum(np.bincount(sample.buckets))
        highest_bucket_of_each_batch = np.searchsorted(bucket_ends, cuts[1:])
        np.maximum.at(self.max_rows, highest_bucket_of_each_batch, np.diff(cuts))

    def __len__(self) -> int:
        return int(self._batches_in_slice.sum())

    @property
    def max_padded_seconds(self) -> float:
        """The most audio that any micro-batch holds, with padding and before speed perturbation."""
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
                # A copy from the same step cannot make the gradient non-finite unless the original does so too.
                filler = replace(step[0], filler=True)
                yield from itertools.repeat(filler, shape.slots - len(step))
            start = 0

    def epoch(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        """Yields the micro-batches of one epoch, from position `start` on.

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
        batches_taken = np.bincount(pool_order[:skipped], minlength=len(self._pools))  # from each pool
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

        Each micro-batch gets a random time between 0 and 1, and they are sorted by it. Those of the pool that is not
        in shards are spread over the whole range. The shard pools are shuffled, and then read a few at a time.
        """
        random = generator(self._seed, Stream.ORDER, epoch, slice_number + 1)
        pools = self._pools_of_slice[slice_number]
        is_shard = np.array([self._pools[number].is_shard for number in pools])
        unpacked_pools = pools[~is_shard]  # one at most
        shard_pools = pools[is_shard]
        shard_pools = shard_pools[_random_permutation(random, len(shard_pools))]

        shard_times = _draw_shard_times(random, self._batches_in_pool[shard_pools])
        unpacked_times = random.random(self._batches_in_pool[unpacked_pools].sum())
        times = np.concatenate([shard_times, unpacked_times])
        pools = np.concatenate([shard_pools, unpacked_pools])
        pool_of_each_batch = np.repeat(pools, self._batches_in_pool[pools])
        return pool_of_each_batch[np.argsort(times, kind="stable")]

    def _iterate_pool(self, pool_number: int, epoch: int, skipped: int) -> Iterator[tuple[list[int], float]]:
        """Yields the rows and the speed of each micro-batch of a pool, after the first `skipped`."""
        pool = self._pools[pool_number]
        random = generator(self._seed, Stream.PLAN, epoch, pool_number)
        sample = sample_pool(pool, self._seconds, self._seed, epoch)
        # By bucket, and at random within a bucket.
        rows = sample.rows[np.lexsort((random.random(len(sample.rows)), sample.buckets))]
        cuts = self._find_cuts(sample)
        del sample  # this generator lives as long as the pool is in use, and would keep the arrays in memory
        batch_order = _random_permutation(random, len(cuts) - 1)
        speeds = self._budget.speeds
        speed_choices = (random.random(len(batch_order)) * len(speeds)).astype(int)
        for turn in range(skipped, len(batch_order)):
            batch_number = batch_order[turn]
            batch_rows = rows[cuts[batch_number] : cuts[batch_number + 1]].tolist()
            if pool.is_shard:
                batch_rows.sort()  # so that the shard is read forwards
            yield batch_rows, speeds[speed_choices[turn]]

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


def _draw_shard_times(random: np.random.Generator, batches_in_pool: NDArray[np.int64]) -> NDArray[np.float64]:
    """Returns a time between 0 and 1 for each micro-batch of some shard pools, pool after pool.

    The pools form groups of `_MAX_OPEN_SHARD_POOLS`. Each group gets an interval of its own, in proportion to its
    number of micro-batches, and their times are random within that interval.
    """
    total = batches_in_pool.sum()
    pool_starts = np.cumsum([0, *batches_in_pool])
    group_edges = np.unique(np.append(pool_starts[::_MAX_OPEN_SHARD_POOLS], total))
    group_sizes = np.diff(group_edges)
    interval_starts = np.repeat(group_edges[:-1], group_sizes)
    interval_lengths = np.repeat(group_sizes, group_sizes)
    return (interval_starts + random.random(total) * interval_lengths) / max(total, 1)


def _random_permutation(random: np.random.Generator, count: int) -> NDArray[np.intp]:
    """Returns the numbers below `count` in random order. NumPy may change its own `permutation` between releases."""
    return np.argsort(random.random(count), kind="stable")
