"""Pools: the fixed sets of utterances that are bucketed and shuffled together. Slices and shards decide them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from accel_asr.data.index.corpus import Rows
from accel_asr.data.index.manifest_index import Flag

WINDOW = 2000  # the most utterances of a shard in one pool

_BLOCKS_IN_A_SLICE, _LARGEST_BLOCK = 64, 8192


@dataclass(frozen=True)
class RowRange:
    """Neighbouring rows of one corpus: all that are not in shards, or those of one shard."""

    start: int
    stop: int
    weight: float = 1.0
    is_shard: bool = False


@dataclass(frozen=True)
class Pool:
    stretches: tuple[RowRange, ...]
    part: int = 0  # it takes one block in every `parts` from each stretch, so that each slice is a fair sample
    parts: int = 1

    @property
    def is_window(self) -> bool:
        return self.stretches[0].is_shard

    def members(self) -> Iterator[tuple[NDArray[np.uint32], float]]:
        """Rows, and their weight."""
        for one in self.stretches:
            if self.parts == 1:
                yield np.arange(one.start, one.stop, dtype=np.uint32), one.weight
                continue
            block = min(max((one.stop - one.start) // (self.parts * _BLOCKS_IN_A_SLICE), 1), _LARGEST_BLOCK)
            starts = np.arange(one.start + self.part * block, one.stop, self.parts * block, dtype=np.uint32)
            rows = np.add.outer(starts, np.arange(block, dtype=np.uint32)).ravel()
            if len(rows):
                yield rows[rows < one.stop], one.weight


def row_ranges(rows: Rows, weights: Sequence[float]) -> list[RowRange]:
    """A manifest whose rows jump between shards cannot be read in order, so it counts as not packed."""
    stretches, in_shard = [], rows.column("flags") & Flag.IN_SHARD > 0
    shards = np.where(in_shard, rows.column("recording"), 0) if in_shard.any() else None
    for (start, stop), weight in zip(itertools.pairwise(rows.bounds), weights, strict=True):
        edges, is_packed = [start, stop], False
        if shards is not None and in_shard[start:stop].any():
            changes = start + 1 + np.flatnonzero(shards[start + 1 : stop] != shards[start : stop - 1])
            if is_packed := len(changes) < 2 * len(np.unique(shards[[start, *changes]])):
                edges = [start, *changes.tolist(), stop]
        stretches += [
            RowRange(first, end, weight, is_packed and bool(in_shard[first]))
            for first, end in itertools.pairwise(edges)
            if end > first
        ]
    return stretches


def slices_of(stretches: Sequence[RowRange], count: int) -> list[list[Pool]]:
    """Each slice's pools: one of the rows that are not packed, and its turn of the shards' windows."""
    loose = tuple(one for one in stretches if not one.is_shard)
    windows = [Pool((window,)) for one in stretches if one.is_shard for window in _windows(one)]
    largest = max((one.stop - one.start for one in loose), default=0)
    slices = [[Pool(loose, part, count)] * (part < largest) + windows[part::count] for part in range(count)]
    return [pools for pools in slices if pools]


def _windows(shard: RowRange) -> Iterator[RowRange]:
    """A weight of 2.5 visits each window three times, the last time for a half."""
    size = shard.stop - shard.start
    count, (whole, rest) = math.ceil(size / WINDOW), divmod(shard.weight, 1)
    for weight in [1.0] * int(whole) + [rest] * (rest > 0):
        for number in range(count):
            start, stop = (shard.start + size * edge // count for edge in (number, number + 1))
            yield replace(shard, start=start, stop=stop, weight=weight)
