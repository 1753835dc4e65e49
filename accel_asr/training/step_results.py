"""The losses and gradient norms of recent steps, which the host reads only once the device has delivered them.

So a GPU's queue never runs empty between two log lines. The GPU has already skipped any step that was not finite.
"""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from accel_asr.checkpoint.state import State
from accel_asr.data.sampling.batches import Batch
from accel_asr.engine.transfer import PendingScalars
from accel_asr.training.fault_monitor import FaultMonitor, SkippedStep
from accel_asr.training.metric_accumulator import MetricAccumulator


@dataclass(frozen=True)
class _PendingStep:
    step: int
    rows: list[list[int]]  # of each micro-batch
    has_targets: list[bool]  # false for a filler
    names: list[list[str]]  # of each micro-batch's sums
    numbers: PendingScalars  # the gradient's norm, the loss scale, and then the sums

    def read(self) -> tuple[float, float, list[dict[str, float]]]:
        norm, loss_scale, *rest = self.numbers.read()
        values = iter(rest)
        return norm, loss_scale, [{name: next(values) for name in names} for names in self.names]


class StepResults:
    """Counts each step into the totals, or into the faults if it was skipped, in the order of the steps."""

    def __init__(self, state: State, totals: MetricAccumulator, faults: FaultMonitor) -> None:
        self._state, self._totals, self._faults = state, totals, faults
        self._pending: deque[_PendingStep] = deque()
        self.has_skipped_step = False  # among those that are not counted yet

    def add(
        self,
        micro_batches: Sequence[Batch],
        sums: Sequence[Mapping[str, Any]],
        norm: Tensor | float,
        loss_scale: Tensor | float,
    ) -> None:
        """For the step that was just taken. `loss_scale` is the next step's, and 0 where the loss is not scaled."""
        numbers = PendingScalars([norm, loss_scale, *(value for part in sums for value in part.values())])
        rows = [batch.rows for batch in micro_batches]
        has_targets = [batch.count > 0 for batch in micro_batches]
        self._pending.append(_PendingStep(self._state.step, rows, has_targets, [list(part) for part in sums], numbers))

    def count_arrived(self) -> None:
        """Neither waits nor talks to other ranks. So it stops at a skipped step, which only `count_all` can take."""
        while self._pending and self._pending[0].numbers.have_arrived:
            norm, _, sums = self._pending[0].read()
            if not math.isfinite(norm):
                self.has_skipped_step = True
                return
            self._count_taken(self._pending.popleft(), norm, sums)

    def count_all(self) -> None:
        """Waits for the device. All ranks call this together, since they name a skipped step's utterances together."""
        started = time.perf_counter()
        self.has_skipped_step = False
        while self._pending:
            pending = self._pending.popleft()
            norm, loss_scale, sums = pending.read()
            if math.isfinite(norm):
                self._count_taken(pending, norm, sums)
            else:
                self._totals.add_outcome(norm)
                losses = [part["loss"] for part in sums]
                self._faults.skipped(SkippedStep(pending.step, pending.rows, losses, loss_scale), self._state)
        self._totals.add_time(time.perf_counter() - started)  # the device was still working on those steps

    def _count_taken(self, pending: _PendingStep, norm: float, sums: Sequence[Mapping[str, float]]) -> None:
        self._state.skipped_in_a_row = 0
        self._totals.add_outcome(norm)
        for part, has_targets in zip(sums, pending.has_targets, strict=True):
            if has_targets:
                self._totals.add(part)
