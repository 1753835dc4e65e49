"""The batch plan: which utterances form each micro-batch of an epoch, and how steps take them.

The plan depends on the lengths, the pools, the budget, the seed and the epoch, never on ranks or workers. A
checkpoint holds only a position in it, so changing this algorithm changes the checkpoint format.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.sampling.pools import Pool, RowRange, slices_of
from accel_asr.job import DataSection
from accel_asr.utils.seeding import Stream, generator

# Utterances within a tenth of each other's length share a bucket, so padding averages about 5%.
_BUCKET_EDGES = np.cumprod([0.1] + [1.1] * 150)
BUCKETS = len(_BUCKET_EDGES) + 1
_OPEN_WINDOWS = 4
AT_ONCE = 1 << 20  # rows, which bounds the temporary arrays


@dataclass(frozen=True)
class MicroBatch:
    epoch: int
    index: int
    rows: list[int]
    speed: float = 1.0
    filler: bool = False  # run forward and backward with zero weight, so that no rank waits


@dataclass(frozen=True)
class StepShape:
    batches: int  # real micro-batches in a step, over all ranks
    world_size: int

    @property
    def accumulate(self) -> int:
        return math.ceil(self.batches / self.world_size)

    @property
    def slots(self) -> int:
        return self.accumulate * self.world_size


@dataclass(frozen=True)
class BatchBudget:
    """How much one micro-batch may hold, and how much of that an utterance takes up."""

    max_seconds: float | None = None  # of audio, padding included
    max_rows: int | None = None  # a fixed batch size, which takes the place of `max_seconds`
    speeds: Sequence[float] = (1.0,)  # of speed perturbation. Each micro-batch is played at one of them.
    min_row_seconds: float = 0.0  # the model pads shorter audio to this length, so no row takes up less

    @classmethod
    def of(cls, settings: DataSection, speeds: Sequence[float] = (1.0,), min_row_seconds: float = 0.0) -> "BatchBudget":
        """Returns the budget that `data.batch_seconds` or `data.batch_size` sets."""
        return cls(settings.budget_seconds, settings.batch_size, speeds, min_row_seconds)


@dataclass(frozen=True)
class _Draw:
    """What a pool gives to an epoch. The rows may change with the epoch; their buckets do not."""

    rows: NDArray[np.uint32]
    buckets: NDArray[np.uint8]
    longest: NDArray[np.float64]  # of each bucket


class BatchPlan:
    """Each epoch shuffles a pool's utterances inside their buckets and cuts at the same places.

    So every epoch has the same number of micro-batches, and a run's length in steps is known at its start.
    """

    def __init__(self, seconds: NDArray[np.float64], budget: BatchBudget | DataSection, *args: Any, **kwargs: Any):
        if isinstance(budget, DataSection):
            self._init_from_section(seconds, budget, *args, **kwargs)
        else:
            self._init(seconds, budget, *args, **kwargs)

    def _init_from_section(
        self,
        seconds: NDArray[np.float64],
        settings: DataSection,
        speeds: Sequence[float] = (1.0,),
        seed: int = 0,
        least_seconds: float = 0.0,
        stretches: Sequence[RowRange] | None = None,
        slices: int = 1,
    ) -> None:
        self._init(seconds, BatchBudget.of(settings, speeds, least_seconds), seed, stretches, slices)

    def _init(
        self,
        seconds: NDArray[np.float64],
        budget: BatchBudget,
        seed: int = 0,
        row_ranges: Sequence[RowRange] | None = None,
        slices: int = 1,
    ) -> None:
        self._seconds, self._budget, self._least_seconds = seconds, budget, budget.min_row_seconds
        self._seed, self._speeds = seed, list(budget.speeds)
        sliced = slices_of([RowRange(0, len(seconds))] if row_ranges is None else row_ranges, slices)
        self._pools = [pool for pools in sliced for pool in pools]
        self._slices = [np.arange(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(map(len, sliced))])]
        # Of each bucket: its longest utterance, and the most rows in a micro-batch that reaches into it.
        self.longest, self.most_rows = np.zeros(BUCKETS), np.zeros(BUCKETS, np.int64)
        self._sizes, rows = np.array([self._survey(pool) for pool in self._pools], np.int64).reshape(-1, 2).T
        self._slice_sizes = np.array([self._sizes[pools].sum() for pools in self._slices], np.int64)
        self.utterances = int(rows.sum())  # in an epoch

    def _survey(self, pool: Pool) -> tuple[int, int]:
        """Its micro-batches and its utterances."""
        cuts = self._cuts(draw := self._draw(pool, 1))
        np.maximum(self.longest, draw.longest, out=self.longest)
        last_buckets = np.searchsorted(np.cumsum(np.bincount(draw.buckets)), cuts[1:])
        np.maximum.at(self.most_rows, last_buckets, np.diff(cuts))
        return len(cuts) - 1, int(cuts[-1])

    def __len__(self) -> int:
        return int(self._slice_sizes.sum())

    @property
    def most_padded_seconds(self) -> float:
        """Of any micro-batch, at its own speed."""
        return float((self.most_rows * self.longest.clip(self._least_seconds)).max())

    def _slice_order(self, epoch: int) -> NDArray[np.intp]:
        return _shuffled(generator(self._seed, Stream.ORDER, epoch), len(self._slices))

    def slice_at(self, epoch: int, position: int) -> tuple[int, int, int]:
        """For the last micro-batch before a position: its slice's turn from 1, the slices, and where that one ends."""
        ends = np.cumsum(self._slice_sizes[self._slice_order(epoch)])
        turn = int(np.searchsorted(ends, position))
        return turn + 1, len(ends), int(ends[turn])

    def epoch(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        """Only the pools in use are in memory, and none before `start` is drawn."""
        first = 0
        for number in self._slice_order(epoch).tolist():
            if start < (end := first + int(self._slice_sizes[number])):
                turns, skipped = self._turns(number, epoch), max(start - first, 0)
                done = np.bincount(turns[:skipped], minlength=len(self._pools))
                in_use: dict[int, Iterator[tuple[list[int], float]]] = {}
                for index, pool in enumerate(map(int, turns[skipped:]), first + skipped):
                    if pool not in in_use:
                        in_use[pool] = self._batches(pool, epoch, done[pool])
                    rows, speed = next(in_use[pool])
                    done[pool] += 1
                    if done[pool] == self._sizes[pool]:
                        del in_use[pool]
                    yield MicroBatch(epoch, index, rows, speed)
            first = end

    def _turns(self, number: int, epoch: int) -> NDArray[np.intp]:
        """The pool of each micro-batch of a slice. A few windows are open at a time; the other pool is throughout."""
        random, pools = generator(self._seed, Stream.ORDER, epoch, number + 1), self._slices[number]
        loose = pools[: int(not self._pools[pools[0]].is_window)]
        windows = pools[len(loose) :][_shuffled(random, len(pools) - len(loose))]
        sizes = self._sizes[windows]
        edges = np.unique(np.append(np.cumsum([0, *sizes])[::_OPEN_WINDOWS], sizes.sum()))
        starts, spans = (np.repeat(values, np.diff(edges)) for values in (edges[:-1], np.diff(edges)))
        times = [
            (starts + random.random(len(starts)) * spans) / max(len(starts), 1),
            random.random(self._sizes[loose].sum()),
        ]
        turns = np.concatenate([np.repeat(windows, sizes), np.repeat(loose, self._sizes[loose])])
        return turns[np.argsort(np.concatenate(times), kind="stable")]

    def _batches(self, number: int, epoch: int, start: int) -> Iterator[tuple[list[int], float]]:
        random, draw = generator(self._seed, Stream.PLAN, epoch, number), self._draw(self._pools[number], epoch)
        rows, cuts = draw.rows[np.lexsort((random.random(len(draw.rows)), draw.buckets))], self._cuts(draw)
        del draw
        order = _shuffled(random, len(cuts) - 1)
        speeds = (random.random(len(order)) * len(self._speeds)).astype(int)
        for index in range(start, len(order)):
            batch = rows[cuts[order[index]] : cuts[order[index] + 1]].tolist()
            yield sorted(batch) if self._pools[number].is_window else batch, self._speeds[speeds[index]]

    def _draw(self, pool: Pool, epoch: int) -> _Draw:
        shares, longest = [], np.zeros(BUCKETS)
        for rows, weight in pool.members():
            buckets = np.empty(len(rows), np.uint8)
            for start in range(0, len(rows), AT_ONCE):
                seconds = self._seconds[rows[start : start + AT_ONCE]]
                buckets[start : start + AT_ONCE] = found = buckets_of(seconds)
                np.maximum.at(longest, found, seconds)
            shares += [(rows, buckets)] * int(weight)
            if weight % 1:
                shares.append(self._fraction(rows, buckets, weight % 1, epoch))
        return _Draw(np.concatenate([one[0] for one in shares]), np.concatenate([one[1] for one in shares]), longest)

    def _fraction(
        self, rows: NDArray[np.uint32], buckets: NDArray[np.uint8], share: float, epoch: int
    ) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
        """Rows of like length share a place and take turns in it, so a half shows the other half next."""
        places = max(round(len(rows) * share), 1)
        edges = np.arange(places + 1) * len(rows) // places
        cycle, turn = divmod(epoch - 1, math.ceil(len(rows) / places))
        order = np.lexsort((generator(self._seed, Stream.MIX, cycle, int(rows[0])).random(len(rows)), buckets))
        return rows[order[edges[:-1] + turn % np.diff(edges)]], buckets[order[edges[1:] - 1]]

    def _cuts(self, draw: _Draw) -> NDArray[np.int64]:
        # The budget holds at the slowest speed, and for an utterance that has to keep its own.
        longest = np.maximum(draw.longest / slowest_speed(self._speeds), self._least_seconds)
        return _cuts(np.bincount(draw.buckets), longest, self._budget)

    def batches_for_rank(self, shape: StepShape, epoch: int, position: int) -> Iterator[MicroBatch]:
        """All micro-batches from a position on, through later epochs, with each step filled up to `shape.slots`."""
        for number in itertools.count(epoch):
            batches = self.epoch(number, position if number == epoch else 0)
            while step := list(itertools.islice(batches, shape.batches)):
                yield from step
                # A copy from the same step cannot turn the gradient non-finite unless the original does.
                yield from [replace(step[0], filler=True)] * (shape.slots - len(step))


def slowest_speed(speeds: Sequence[float]) -> float:
    """A clip that does not fit its text at another speed keeps its own, so that is always among them."""
    return min(1.0, *speeds)


def buckets_of(seconds: NDArray[np.float64]) -> NDArray[np.intp]:
    return np.searchsorted(_BUCKET_EDGES, seconds)


def _shuffled(random: np.random.Generator, count: int) -> NDArray[np.intp]:
    """NumPy may change `permutation` between releases."""
    return np.argsort(random.random(count), kind="stable")


def _cuts(counts: NDArray[np.intp], longest: NDArray[np.float64], budget: BatchBudget) -> NDArray[np.int64]:
    """Where micro-batches start among utterances sorted by bucket. A bucket's leftovers join the next."""
    if budget.max_rows is not None:
        return np.append(np.arange(0, counts.sum(), budget.max_rows), counts.sum())
    assert budget.max_seconds is not None
    cuts, end = [0], 0
    for count, seconds in zip(counts[counts > 0].tolist(), longest[np.flatnonzero(counts)].tolist(), strict=True):
        size = max(1, int(budget.max_seconds / max(seconds, _BUCKET_EDGES[0])))
        if end - cuts[-1] >= size:
            cuts.append(end)
        end += count
        cuts.extend(range(cuts[-1] + size, end + 1, size))
    return np.array(cuts if cuts[-1] == end else [*cuts, end])
