"""The batch plan: which utterances form each micro-batch of an epoch, and how steps take them.

The plan depends on the lengths, the budget, the seed and the epoch, never on ranks or workers. A checkpoint holds
only a position in it, so changing this algorithm changes the checkpoint format.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from accel_asr.job import DataSection
from accel_asr.seeding import Stream, generator

# Utterances within a tenth of each other's length share a bucket, so padding averages about 5%.
_BUCKET_EDGES = np.cumprod([0.1] + [1.1] * 150)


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


class Plan:
    """Each epoch shuffles the utterances inside their buckets and cuts at the same places.

    So every epoch has the same number of micro-batches, and a run's length in steps is known at its start.
    """

    def __init__(
        self,
        seconds: NDArray[np.float64],
        budget: DataSection,
        speeds: Sequence[float] = (1.0,),
        seed: int = 0,
        least_seconds: float = 0.0,
    ) -> None:
        """A shorter utterance takes up `least_seconds` of the budget all the same."""
        self._seed, self._speeds = seed, list(speeds)
        self._buckets = np.searchsorted(_BUCKET_EDGES, seconds).astype(np.uint8)
        # The budget holds at the slowest speed, and for an utterance that has to keep its own.
        self._cuts = _cuts(np.maximum(seconds / min(1.0, *speeds), least_seconds), self._buckets, budget)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def epoch(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        random = generator(self._seed, Stream.PLAN, epoch)
        rows = np.lexsort((random.random(len(self._buckets)), self._buckets))
        order = np.argsort(random.random(len(self)), kind="stable")
        speeds = (random.random(len(self)) * len(self._speeds)).astype(int)
        for index in range(start, len(self)):
            first, end = self._cuts[order[index] : order[index] + 2]
            yield MicroBatch(epoch, index, rows[first:end].tolist(), self._speeds[speeds[index]])

    def deal(self, shape: StepShape, epoch: int, position: int) -> Iterator[MicroBatch]:
        """All micro-batches from a position on, through later epochs, with each step filled up to `shape.slots`."""
        for number in itertools.count(epoch):
            batches = self.epoch(number, position if number == epoch else 0)
            while step := list(itertools.islice(batches, shape.batches)):
                yield from step
                # A copy from the same step cannot turn the gradient non-finite unless the original does.
                yield from [replace(step[0], filler=True)] * (shape.slots - len(step))


def _cuts(seconds: NDArray[np.float64], buckets: NDArray[np.uint8], budget: DataSection) -> NDArray[np.int64]:
    """Where micro-batches start in the corpus sorted by bucket. A bucket's leftovers join the next."""
    if budget.batch_size is not None:
        return np.append(np.arange(0, len(seconds), budget.batch_size), len(seconds))
    assert budget.batch_seconds is not None
    longest = np.zeros(len(_BUCKET_EDGES) + 1)
    np.maximum.at(longest, buckets, seconds)
    cuts, end = [0], 0
    for bucket, count in zip(*np.unique(buckets, return_counts=True), strict=True):
        size = max(1, int(budget.batch_seconds / max(longest[bucket], _BUCKET_EDGES[0])))
        if end - cuts[-1] >= size:
            cuts.append(end)
        end += int(count)
        cuts.extend(range(cuts[-1] + size, end + 1, size))
    return np.array(cuts if cuts[-1] == end else [*cuts, end])
