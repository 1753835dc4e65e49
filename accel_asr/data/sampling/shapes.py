"""The few shapes that micro-batches are padded to on a GPU. They follow from the plan, and do not change it.

cuDNN and cuFFT make a plan for each new shape, and a CUDA graph holds for one shape only.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from accel_asr.data.sampling.plan import BatchPlan, slowest_speed

_SPARE_SAMPLES = 160  # take up the rounding of resampled lengths
_GROWTH_STEP = 1.01


class Shape(NamedTuple):
    samples: int
    rows: int

    @property
    def size(self) -> int:
        return self.samples * self.rows


class Padder(Protocol):
    """What padding needs from a model family."""

    def widen(self, inputs: dict[str, Any], samples: int) -> dict[str, Any]: ...

    def add_rows(self, inputs: dict[str, Any], count: int) -> dict[str, Any]: ...


@dataclass(frozen=True)
class PaddedShapes:
    shapes: Sequence[Shape]  # the shortest first
    adds_rows: bool

    @classmethod
    def of(cls, plan: BatchPlan, speeds: Sequence[float], sample_rate: int, most: int | None = None) -> "PaddedShapes":
        """One shape for each bucket and speed. With `most`, neighbours share a shape, and rows are padded too."""
        shapes = {
            Shape(math.ceil(plan.longest[bucket] / speed * sample_rate) + _SPARE_SAMPLES, int(plan.most_rows[bucket]))
            for bucket in np.flatnonzero(plan.most_rows)
            for speed in {*speeds, slowest_speed(speeds)}
        }
        return cls(sorted(shapes), False) if most is None else cls(merge(sorted(shapes), most), True)

    def fit(self, samples: int, rows: int) -> Shape:
        """What a micro-batch is padded to. One that is longer than its manifest said may fit no shape."""
        for shape in self.shapes:
            if shape.samples >= samples and shape.rows >= rows:
                return shape if self.adds_rows else Shape(shape.samples, rows)
        return Shape(samples, rows)

    def pad(self, family: Padder, inputs: dict[str, Any], samples: int, rows: int) -> dict[str, Any]:
        shape = self.fit(samples, rows)
        inputs = family.widen(inputs, shape.samples)
        return family.add_rows(inputs, shape.rows - rows) if self.adds_rows else inputs


def merge(shapes: Sequence[Shape], most: int) -> list[Shape]:
    """Joins neighbours among the sorted `shapes` until `most` are left. It keeps the worst padding small."""
    growth = 1.0
    while len(merged := _merge_within(shapes, growth)) > most:
        growth *= _GROWTH_STEP
    return merged


def _merge_within(shapes: Sequence[Shape], growth: float) -> list[Shape]:
    merged: list[Shape] = []
    smallest = 0  # the size of the smallest shape that the last merged one covers
    for shape in shapes:
        joined = Shape(shape.samples, max(shape.rows, merged[-1].rows)) if merged else shape
        if merged and joined.size <= growth * min(smallest, shape.size):
            merged[-1] = joined
            smallest = min(smallest, shape.size)
        else:
            merged.append(shape)
            smallest = shape.size
    return merged
