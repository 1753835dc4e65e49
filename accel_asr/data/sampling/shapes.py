"""Pads micro-batches to a small set of tensor shapes, for training on a GPU.

cuDNN and cuFFT choose their algorithms anew for each shape, and a CUDA graph is valid for one shape only, so few shapes
are faster than many. The shapes are derived from the batch plan. They do not change which rows a micro-batch has.

A micro-batch is the rows (utterances) of one forward pass, and the batch plan says which rows each one has. The plan
groups rows into buckets, which are narrow ranges of lengths.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from accel_asr.data.sampling.plan import BatchPlan, slowest_speed

_SPARE_SAMPLES = 160  # a margin of 10 ms at 16 kHz on each shape, since resampling may round a length up
_GROWTH_STEP = 1.01  # each attempt at merging shapes allows this much more padding than the last


class Shape(NamedTuple):
    """The size of a micro-batch's padded audio. Shapes sort by `samples`."""

    samples: int  # the number of audio samples in each row
    rows: int

    @property
    def size(self) -> int:
        return self.samples * self.rows


class Padder(Protocol):
    """The methods that pad collated inputs. They belong to the model family, the code that adapts one type of model."""

    def widen(self, inputs: dict[str, Any], samples: int) -> dict[str, Any]:
        """Returns the inputs with the audio of each row padded to `samples`."""

    def add_rows(self, inputs: dict[str, Any], count: int) -> dict[str, Any]:
        """Returns the inputs with `count` more rows, which do not add to the loss."""


@dataclass(frozen=True)
class PaddedShapes:
    """The shapes that a run pads its micro-batches to."""

    shapes: Sequence[Shape]  # the shortest first
    adds_rows: bool  # whether the number of rows is padded too, and not only the length of the audio

    @classmethod
    def of(
        cls, plan: BatchPlan, speeds: Sequence[float], sample_rate: int, max_shapes: int | None = None
    ) -> "PaddedShapes":
        """Returns one shape for each combination of a length bucket of the plan and a speed.

        `speeds` are the factors of speed perturbation. `max_shapes` is for CUDA graphs, since each shape needs a graph
        of its own. Similar shapes are then merged until at most that many are left, and the number of rows is padded
        too.
        """
        shapes = set()
        for bucket in np.flatnonzero(plan.max_rows):  # the buckets that hold the longest row of some micro-batch
            # A row that does not suit the model at its drawn speed is played at speed 1. If all of `speeds` are faster,
            # such a row needs a longer shape, and `slowest_speed` adds the speed 1 for it.
            for speed in {*speeds, slowest_speed(speeds)}:
                samples = math.ceil(plan.longest_seconds[bucket] / speed * sample_rate)
                shapes.add(Shape(samples + _SPARE_SAMPLES, int(plan.max_rows[bucket])))
        if max_shapes is None:
            return cls(sorted(shapes), adds_rows=False)
        return cls(_merge_shapes(sorted(shapes), max_shapes), adds_rows=True)

    def fit(self, samples: int, rows: int) -> Shape:
        """Returns the shape that a micro-batch of this size is padded to.

        Audio that is longer than its manifest said may fit no shape. Such a micro-batch keeps its own size.
        """
        for shape in self.shapes:
            if shape.samples >= samples and shape.rows >= rows:
                return shape if self.adds_rows else Shape(shape.samples, rows)
        return Shape(samples, rows)

    def pad(self, family: Padder, inputs: dict[str, Any], samples: int, rows: int) -> dict[str, Any]:
        """Returns the inputs padded to their shape. They have `rows` rows, of which the longest has `samples`."""
        shape = self.fit(samples, rows)
        inputs = family.widen(inputs, shape.samples)
        return family.add_rows(inputs, shape.rows - rows) if self.adds_rows else inputs


def _merge_shapes(shapes: Sequence[Shape], max_shapes: int) -> list[Shape]:
    """Merges neighbours among sorted shapes until at most `max_shapes` are left, keeping the worst padding small.

    It allows no extra padding at first, and a little more in each attempt, until few enough shapes are left.
    """
    max_growth = 1.0
    while True:
        merged = _merge_neighbours(shapes, max_growth)
        if len(merged) <= max_shapes:
            return merged
        max_growth *= _GROWTH_STEP


def _merge_neighbours(shapes: Sequence[Shape], max_growth: float) -> list[Shape]:
    """Merges neighbours as long as the result is at most `max_growth` times as large as any shape that it replaces."""
    merged: list[Shape] = []
    smallest_size = 0  # the minimum size among the shapes that `merged[-1]` replaces
    for shape in shapes:
        if merged:
            joined = Shape(shape.samples, max(shape.rows, merged[-1].rows))
            smallest_size = min(smallest_size, shape.size)
            if joined.size <= max_growth * smallest_size:
                merged[-1] = joined
                continue
        merged.append(shape)
        smallest_size = shape.size
    return merged
